from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.testing import assert_close

from pipeline.training.initialisation import Initialisation
from pipeline.training.quick_start import RATE_FACTORS, quick_taps, source_taps
from tests import tiny


@pytest.mark.parametrize(("depth", "taps"), [(2, (0,)), (6, (3, 4)), (24, (13, 18, 22)), (30, (17, 23, 28))])
def test_the_taps_lie_high_in_the_target_and_below_its_last_layer(depth, taps):
    assert quick_taps(depth) == taps


def test_each_layer_takes_the_nearest_of_the_users_own_taps():
    config = replace(tiny.make_config(layers=4), target_depth=30, taps=(1, 8, 14, 20, 27))
    assert source_taps(config) == [14, 20, 27, 27]


def started(kind, **options):
    config = tiny.make_config(kind, taps=(1, 3, 4), **options)
    return Initialisation(config, tiny.spec(), 0, copy_target_layers=True, quick_start=True).drafter()


@pytest.mark.parametrize(("kind", "layers"), [("dfly", 2), ("dspark", 1)])
def test_a_layer_begins_with_the_values_that_the_target_computes_above_its_tap(kind, layers):
    drafter = started(kind, layers=layers)
    features = torch.randn(9, 3, 32)
    theirs = load_file(tiny.TARGET / "model.safetensors")
    keys = drafter.context_keys(features, drafter.rotary(torch.arange(9), features))
    for (_, values), column, source in zip(keys, (1, 2), (4, 5), strict=False):
        normed = F.rms_norm(features[:, column], (32,), theirs[f"model.layers.{source}.input_layernorm.weight"])
        expected = F.linear(normed, theirs[f"model.layers.{source}.self_attn.v_proj.weight"])
        assert F.cosine_similarity(values.flatten(1), expected).min() > 0.99


def test_layers_that_share_a_context_begin_with_the_mean_of_their_taps():
    features = torch.randn(9, 3, 32)
    assert_close(started("dspark").fc(features.flatten(1)), features[:, 1:].mean(1))


def test_attention_of_another_shape_stays_random_at_the_same_size():
    ours, copied = (started("dfly", **options).layers[0].self_attn for options in ({"head_dim": 4}, {}))
    assert_close(ours.q_proj.weight.std(), copied.q_proj.weight.std())


def test_every_factor_of_the_rate_finds_a_weight():
    names = [name for kind in ("dfly", "dspark") for name, _ in started(kind).named_parameters()]
    assert all(any(name.endswith(ending) for name in names) for ending in RATE_FACTORS)
