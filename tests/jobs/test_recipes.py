import re
from dataclasses import replace

import pytest
from omegaconf import OmegaConf

from actors.engines.registry import ENGINES
from jobs.config.reference import group_choices
from jobs.config.values import flatten, values_of
from pipeline.drafters.derive import derive_config
from tests import runs, tiny

CHOICES = [(group, name) for group, names in group_choices().items() for name in names]
QWEN3_8B = {"depth": 36, "vocab_size": 151936, "hidden_size": 4096, "num_attention_heads": 32, "head_dim": 128}


@pytest.mark.parametrize(("group", "name"), CHOICES)
def test_every_shipped_config_takes_effect_and_describes_a_drafter(group, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = runs.settings(f"{group}={name}")
    written = OmegaConf.to_container(OmegaConf.load(tiny.ROOT / "conf" / group / f"{name}.yaml"))
    written.pop("defaults", None)
    expected = dict(flatten(written, "" if group == "experiment" else f"{group}."))
    values = dict(flatten(values_of(settings)))
    assert {key: values[key] for key in expected} == expected

    options = settings.drafter.given()
    kind = options.pop("kind", "dfly")
    defaults = {"layers": 1, "proposals": 3, "mask_token_id": 0}
    config = derive_config(kind, replace(tiny.spec(), **QWEN3_8B), **{**defaults, **options})
    if group == "experiment" and name.startswith("qwen3"):
        train = settings.train
        assert name == f"{settings.target.path.partition('/')[2].replace('-', '_')}_{kind}".lower()
        assert (len(config.layer_types), config.proposals, config.mask_token_id) == (5, 7, 151669)
        assert (train.batch_size, train.anchors, train.learning_rate) == (512, 512, 6e-4)
        assert (train.rate_schedule, train.head_coverage, train.narrow_correction) == ("cosine", None, False)
        assert (settings.data.max_length, config.taps) == (4096, (1, 9, 17, 25, 33))
    else:
        assert expected


def test_every_key_of_the_first_release_is_still_there_with_its_default():
    released = OmegaConf.to_container(OmegaConf.load(tiny.ROOT / "tests" / "formats" / "1" / "defaults.yaml"))
    values = dict(flatten(values_of(runs.settings("output_dir=null", command="prepare"))))
    in_the_changelog = {
        "data.max_length": 32768,
        "wandb.mode": None,
        "wandb.project": None,
        "cluster.wait_seconds": None,
        "decode.timed_prompts": None,
    }
    assert {key: values[key] for key, _ in flatten(released)} == dict(flatten(released)) | in_the_changelog


@pytest.mark.parametrize("file", ["docker/Dockerfile", "pyproject.toml", "constraints.txt"])
def test_one_sglang_version_is_pinned_everywhere(file):
    assert re.findall(r"sglang(?:==|:v)([\d.]+)", (tiny.ROOT / file).read_text()) == [ENGINES["sglang"].tested_version]


def test_a_recipes_answers_have_a_length_of_their_own_unless_one_is_given():
    def limits(*overrides):
        settings = runs.settings("experiment=qwen3_8b_dfly", *overrides, command="regenerate")
        return settings.decode.max_new_tokens, settings.regenerate.max_new_tokens

    assert limits() == (512, 4096)
    assert limits("decode.max_new_tokens=9") == (9, None)
