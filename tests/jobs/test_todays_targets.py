"""Whole runs on targets that are not plain Llamas."""

import pytest

from tests import runs, tiny
from tests.families import save_family, save_fp8, save_lora

OTHERS = {"lora": save_lora, "fp8": save_fp8}


@pytest.mark.parametrize("kind", ["qwen3_5_text", "gpt_oss", "deepseek_v3", "nemotron_h", "gemma3", *OTHERS])
def test_it_trains_and_then_decodes_as_the_target_does(kind, cluster, tmp_path):
    folder = tmp_path / "target"
    if kind in OTHERS:
        OTHERS[kind](folder)
    else:
        save_family(folder, kind)
    prompts = tiny.write_lines(tmp_path / "prompts.jsonl", [{"input_ids": prompt} for prompt in tiny.prompts()])
    common = (f"target.path={folder}", "decode.max_new_tokens=12")
    answers = runs.job("regenerate", tmp_path / "answers", prompts, *common) / "data.jsonl"
    options = ("train.steps=12", "train.batch_size=3", "train.row_tokens=200", "train.learning_rate=0.02")
    options += ("eval.prompts=3", "decode.timed_prompts=0", "data.max_skipped=0.5")  # one may stop at once
    run = runs.job("train", tmp_path / "run", answers, *common, *options)
    assert runs.summary(run / "eval")["identical_to_plain"]
    rounds = [one for line in tiny.read_lines(run / "eval" / "generations.jsonl") for one in line["rounds"]]
    assert any(one["accepted"] for one in rounds)
    assert any(one["accepted"] < len(one["proposed"]) for one in rounds)
