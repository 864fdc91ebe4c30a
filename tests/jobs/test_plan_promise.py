"""What `plan` accepts, `build` does not refuse: for settings and lengths that are drawn at random."""

import json
import os
import shutil

import numpy as np
import pytest

from jobs import build
from jobs.launch import cli
from pipeline.errors import UserError
from tests import runs, tiny
from tests.families import edit_config

DRAWS = int(os.environ.get("BLOCKDRAFT_DRAWS", 16))
RUN_ONE_IN = int(os.environ.get("BLOCKDRAFT_RUN_ONE_IN", 8))
VALUES = {
    "drafter": tiny.KINDS,
    "drafter.layers": [1, 3],
    "drafter.proposals": [1, 5, 15],
    "drafter.sliding_window": [16, 64],
    "drafter.taps": ["[0]", "[1,3]", "[1,9]"],
    "drafter.max_position_embeddings": [64, 4096],
    "data.max_length": [12, 40, 100_000],
    "data.limit": [1, 3, 25],
    "data.max_skipped": [0, 0.9],
    "data.last_turn_only": [True],
    "train.batch_size": [1, 7, 100],
    "train.anchors": [1, 600],
    "train.row_tokens": [8, 4096],
    "train.row_blocks": [1, 64],
    "regenerate.max_new_tokens": [1, 3, 3072],
    "regenerate.batch_size": [8, 500],
    "decode.temperature": [0.7],
    "decode.confidence_threshold": [0.3],
    "decode.concurrency": ["[2]", "[1,4]"],
    "eval.prompts": [0, 1, 100],
    "eval.every": [0, 1],
    "export.draft_vocabulary": [12, 48],
    "plan.serve_with": ["vllm", "sglang"],  # llama.cpp needs its server and a real tokenizer, as in tests/llamacpp
    "plan.hours": [0.001, 1],
}


class Reached(Exception):
    """Every check is passed, and training would begin."""


def draw(seed, folder):
    random = np.random.default_rng(seed)
    positions = int(random.choice([48, 96, 192]))
    target = edit_config(shutil.copytree(tiny.TARGET, folder / "target"), max_position_embeddings=positions)
    usual = random.choice([0.02, 0.1, 0.3, 0.8]) * positions
    turns = int(random.choice([1, 1, 3]))

    def record():
        lengths = 1 + random.lognormal(np.log(usual), 0.5, 2 * turns - 1).astype(int) // turns
        roles = ["user", "assistant"] * turns
        return {
            "messages": [
                {"role": role, "content": tiny.words(random, n)} for role, n in zip(roles, lengths, strict=False)
            ]
        }

    data = tiny.write_lines(folder / "prompts.jsonl", [record() for _ in range(random.choice([1, 2, 9, 45]))])
    keys = random.choice(list(VALUES), random.integers(1, 5), replace=False)
    drawn = [f"{key}={VALUES[key][random.integers(len(VALUES[key]))]}" for key in keys]
    small = [f"decode.max_new_tokens={random.choice([2, 8])}", "train.steps=2", "wandb.mode=disabled"]
    return data, [f"target.path={target}", *small, *drawn]


def is_accepted(folder, data, overrides):
    try:
        cli.run("plan", runs.arguments("plan", folder, data, *overrides))
    except UserError:
        return False
    return json.loads((folder / "plan.json").read_text())["fits"]


def test_a_job_that_plan_accepts_passes_every_later_check(cluster, tmp_path, monkeypatch):
    def stop(*_):
        raise Reached

    accepted = 0
    for seed in range(DRAWS):
        folder = tmp_path / str(seed)
        data, overrides = draw(seed, folder)
        print(seed, overrides)
        if not is_accepted(folder / "plan", data, overrides):
            continue
        if accepted % RUN_ONE_IN == 0:
            assert runs.summary(runs.job("build", folder / "run", data, *overrides))["steps"] == 2
        else:
            with monkeypatch.context() as patch, pytest.raises(Reached):
                patch.setattr(build, "Driver", stop)
                runs.job("build", folder / "run", data, *overrides)
        accepted += 1
    assert accepted > DRAWS / 2
