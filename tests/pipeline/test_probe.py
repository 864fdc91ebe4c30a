"""The start-up check passes honest rounding, and fails a tap or a norm that is one off."""

import shutil

import pytest
import torch
from torch.testing import assert_close

from actors.engines.protocol import EngineSetup
from actors.runtime.placement import Hardware
from actors.target_worker import TargetWorker
from pipeline.attention import cache
from pipeline.decoding.requests import DecodeOptions, Request
from pipeline.errors import UserError
from pipeline.target.first_layers import first_layer_states
from pipeline.target.probe import probe_tokens, typical_error
from tests import runs, tiny

TAPS = (1, 2, 4)


def check(spoil, dtype):
    """Run the check on an engine whose captures pass through `spoil`."""
    capturer = TargetWorker(Hardware("cpu", dtype, 1), EngineSetup(tiny.spec(), "transformers", TAPS))
    model = capturer._engine("capture")._model
    capturer._engine("capture").capture = lambda samples, buffer: buffer.write(
        0, *spoil(model, samples[0], *model.capture(samples[0], TAPS))
    )
    capturer.check_capture()


def with_tap(features, index, states):
    features[:, index] = states
    return features


FAULTS = {
    "a layer early": (lambda model, ids, taps, final: (model.capture(ids, (0, 1, 3))[0], final), "tap of layer 1"),
    "a layer late": (lambda model, ids, taps, final: (model.capture(ids, (2, 3, 4))[0], final), "tap of layer 1"),
    "a token late": (lambda model, ids, taps, final: (taps.roll(1, 0), final), "tap of layer 1"),
    "garbage": (lambda model, ids, taps, final: (torch.randn_like(taps), final), "tap of layer 1"),
    "an empty tap": (lambda model, ids, taps, final: (with_tap(taps, 2, 0), final), "layer 4 is empty"),
    "one tap twice": (lambda model, ids, taps, final: (with_tap(taps, 1, taps[:, 2]), final), "layers 2 and 4"),
    "a norm too many": (lambda model, ids, taps, final: (taps, model.decoder.norm(final)), "teacher"),
    "a norm too few": (lambda model, ids, taps, final: (taps, model.capture(ids, (5,))[0][:, 0]), "teacher"),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_honest_engine_passes(dtype):
    check(lambda model, ids, taps, final: (taps, final), dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_engine_is_refused(fault, dtype):
    spoil, message = FAULTS[fault]
    with pytest.raises(UserError, match=message):
        check(spoil, dtype)


def test_one_huge_token_neither_hides_a_wrong_layer_nor_fails_a_right_one():
    right = torch.randn(40, 32)
    right[0] *= 1000
    assert typical_error(torch.cat([right[:1] * 1.3, right[1:]]), right) == 0
    assert typical_error(right + 0.4 * torch.randn(40, 32), right) > 0.3


def test_the_reference_needs_only_the_first_layers(tmp_path):
    from safetensors.torch import save_file

    from pipeline.target.spec import read_target

    folder = shutil.copytree(tiny.TARGET, tmp_path / "target")
    weights = runs.load_file(tiny.TARGET / "model.safetensors")
    # Loading any of these would fail on its shape.
    weights |= {name: torch.zeros(1) for name in weights if ".layers." in name and int(name.split(".")[2]) >= 3}
    save_file(weights, folder / "model.safetensors")
    ids = probe_tokens(tiny.spec())
    states = first_layer_states(read_target(str(folder)), ids, 3, torch.float32)
    assert_close(states[1:].transpose(0, 1), tiny.target().capture(ids, (0, 1, 2))[0], atol=1e-4, rtol=1e-4)


def test_decoding_and_capture_never_offer_cudnn(monkeypatch):
    offered = []
    attend = cache.F.scaled_dot_product_attention

    def watch(*arguments, **options):
        offered.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments, **options)

    monkeypatch.setattr(cache.F, "scaled_dot_product_attention", watch)
    tiny.decoder().decode([Request(tiny.prompts()[0])], DecodeOptions(4), tiny.golden_drafter("dflash"))
    tiny.target().capture(probe_tokens(tiny.spec()), TAPS)
    assert set(offered) == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()
