import re
from dataclasses import asdict, replace

import pytest

from actors.sglang_engine import TESTED_VERSION
from jobs.overrides import GROUPS, flatten, read_settings
from pipeline.drafters.derive import derive_config
from tests import tiny

CHOICES = [f"{group}={file.stem}" for group in GROUPS for file in sorted((tiny.ROOT / "conf" / group).glob("*.yaml"))]
QWEN3_8B = {"depth": 36, "vocab_size": 151936, "hidden_size": 4096, "num_attention_heads": 32, "head_dim": 128}


@pytest.mark.parametrize("choice", CHOICES)
def test_every_shipped_config_loads_and_describes_a_drafter(choice):
    settings = read_settings([choice])
    assert settings != read_settings(["seed=1"])
    options = {name: value for name, value in settings.drafter.items() if value is not None}
    kind, defaults = options.pop("kind", "dfly"), {"layers": 1, "proposals": 3, "mask_token_id": 0}
    config = derive_config(kind, replace(tiny.spec(), **QWEN3_8B), **{**defaults, **options})
    if "=qwen3" in choice and choice.startswith("experiment"):
        train = settings.train
        assert choice.lower().endswith(f"{settings.target.path.partition('/')[2].replace('-', '_')}_{kind}".lower())
        assert (len(config.layer_types), config.proposals, config.mask_token_id) == (5, 7, 151669)
        assert (train.batch_size, train.anchors, train.learning_rate, settings.data.max_length) == (
            512,
            512,
            6e-4,
            4096,
        )
        assert config.taps == (1, 9, 17, 25, 33)


def test_the_docs_explain_every_setting():
    documented = set(re.findall(r"`([\w.]+)`", (tiny.ROOT / "docs" / "configuration.md").read_text()))
    keys = {key for kind in tiny.KINDS for key, _ in flatten(asdict(read_settings([f"drafter={kind}"])))}
    assert {key for key in keys if not key.startswith("schedule.")} - documented == set()


@pytest.mark.parametrize("file", ["docker/Dockerfile", "pyproject.toml", "constraints.txt"])
def test_one_sglang_version_is_pinned_everywhere(file):
    assert re.findall(r"sglang(?:==|:v)([\d.]+)", (tiny.ROOT / file).read_text()) == [TESTED_VERSION]
