"""The device and the shapes of the rehearsal: those of the Qwen3-8B recipes on a GPU, and tiny ones on a CPU.

Hydra may be absent, so the recipes are repeated here. tests/gpu_dry/test_rehearsal.py holds them against their YAML.
"""

import os
from dataclasses import dataclass, replace
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from pipeline.blocks import MicroBatch
from pipeline.drafters.derive import derive_config
from pipeline.losses.terms import Objective
from pipeline.training.schedule import Schedule, Stage
from tests import tiny

DEVICE = torch.device(os.environ.get("REHEARSAL_DEVICE", "cuda"))
ON_GPU = DEVICE.type == "cuda"
MARKS = [pytest.mark.gpu, pytest.mark.skipif(ON_GPU and not torch.cuda.is_available(), reason="needs a CUDA device")]
SCHEDULE = Schedule(
    {
        "lk": Stage(share=0.85, terms={"lk_hybrid": 1.0}),
        "e2e_tv": Stage(share=0.15, terms={"e2e_tv": 1.0}, rate=0.35, cooldown=1.0),
    }
)
BOTH_STAGES = Objective({"lk_hybrid": 1.0, "e2e_tv": 1.0})
LEARNING_RATE = 6e-4
BETAS = (0.9, 0.95)
CLIP = 1.0


@dataclass(frozen=True)
class Recipe:
    depth: int  # the target's
    sizes: dict  # the target's, by their names in config.json
    drafter: dict
    by_kind: dict
    max_length: int
    anchors: int  # in a sample
    samples: int = 2  # of that length in a micro-batch

    def config(self, kind, **changes):
        rope = {"rope_type": "default", "rope_theta": 1e6}
        target = replace(tiny.spec(), depth=self.depth, rope_parameters=rope, **self.sizes)
        return derive_config(kind, target, **{**self.drafter, **self.by_kind.get(kind, {}), **changes})

    def tokens(self):
        """Return [samples, max_length], the same each time."""
        return np.random.default_rng(0).integers(0, self.sizes["vocab_size"], (self.samples, self.max_length))

    def micro_batch(self, seed=0, full=True):
        """Draw anchors behind a prompt. Unless it is full, it has fewer, and is shorter but pads to the same size."""
        random = np.random.default_rng(seed)
        prompt = self.max_length // 20
        samples = []
        for ids in self.tokens():
            length = self.max_length if full else random.integers(self.max_length // 2 + 1, self.max_length)
            count = self.anchors if full else random.integers(self.anchors // 4, self.anchors)
            drawn = random.permutation(np.arange(prompt, length - 2))[: count - 1]
            anchors = np.append(np.sort(drawn), length - 2)  # the last block is cut short by the sample's end
            supervised = np.arange(length) >= prompt
            samples.append(MicroBatch.of_sample(ids[:length], supervised, anchors, self.drafter["proposals"]))
        return MicroBatch.join(samples)


QWEN3_8B = Recipe(
    depth=36,
    sizes={
        "vocab_size": 151_936,
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40_960,
    },
    drafter={"layers": 5, "proposals": 7, "mask_token_id": 151_669},
    by_kind={"dflash2": {"sliding_window": 2048, "is_causal": False}},
    max_length=4096,
    anchors=512,
)
TINY = Recipe(
    depth=6,
    sizes={
        "vocab_size": 301,
        "hidden_size": 80,
        "intermediate_size": 112,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 512,
    },
    drafter={"layers": 2, "proposals": 7, "mask_token_id": 300},
    by_kind={
        "dflash2": {"sliding_window": 64, "is_causal": False, "selector_rank": 24},
        "dspark": {"markov_rank": 24},
    },
    max_length=128,
    anchors=16,
)
RECIPE = QWEN3_8B if ON_GPU else TINY


def random_tensor(*size, spread=1.0):
    return torch.randn(size, device=DEVICE).mul_(spread).bfloat16()


def needs(*packages):
    missing = [package for package in packages if find_spec(package) is None]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {', '.join(missing)}")
