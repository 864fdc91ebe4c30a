"""Regenerate, train and measure in bf16, on a random target with heads wide enough for a GPU's kernels."""

import json

from tests import runs, tiny
from tests.families import save_family

WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "vocab_size": 48, "rope_parameters": None}


def save_wide_target(folder):
    return save_family(folder, "qwen3", spread=0.02, **WIDE)


def assert_the_whole_job_works(folder, *overrides):
    """Return the accepted length."""
    target = save_wide_target(folder / "target")
    shared = (f"target.path={target}", "cluster.dtype=bfloat16", *overrides)
    prompts = tiny.write_lines(folder / "prompts.jsonl", [{"input_ids": prompt} for prompt in tiny.prompts()])
    engine_free = [override for override in shared if not override.startswith(("target.engine", "target.options"))]
    answers = runs.job("regenerate", folder / "answers", prompts, *engine_free) / "data.jsonl"

    recipe = ("train.steps=40", "train.batch_size=3", "train.anchors=16", "train.row_tokens=200", "eval.prompts=3")
    timing = ("decode.rounds=2", "decode.baseline=false")  # which starts one server
    run = runs.job("train", folder / "run", answers, *shared, *recipe, *timing)  # too few to hold any out
    assert json.loads((run / "summary.json").read_text())["skipped_steps"] == 0, "steps were skipped"
    assert runs.summary(run / "eval")["not_timed"] == []
    # In bf16, a near tie may send the engine off the answers that the drafter has learnt by heart.
    length = json.loads((run / "eval" / "summary.json").read_text())["accept_length"]
    assert length > 1.5, f"the accepted length is {length:.2f}"
    return length
