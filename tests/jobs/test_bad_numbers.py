"""States and gradients that are not finite, and machines that are full."""

import json
import shutil
from dataclasses import fields
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from actors.capture import Receipt
from actors.engines.protocol import EngineSetup
from actors.runtime.hardware import Hardware
from actors.runtime.placement import reserve
from actors.runtime.pool import Call
from actors.runtime.resources import ResourceRequest
from actors.stream import _Captured, _Underway
from actors.target_worker import CacheSetup, TargetWorker
from actors.trainer_group import TrainerGroup
from pipeline.data.sampling.feeds import Excerpt, Feed
from pipeline.errors import UserError
from pipeline.training.checkpoint import Checkpoints, RunState
from tests import runs, tiny


def target_with_nan_at(token, folder):
    shutil.copytree(tiny.TARGET, folder)
    weights = load_file(tiny.TARGET / "model.safetensors")
    weights["model.embed_tokens.weight"][token] = torch.nan
    save_file(weights, folder / "model.safetensors")
    return f"target.path={folder}"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_one_bad_capture_skips_its_step_on_every_rank(dtype, cluster, tmp_path):
    rows = json.loads(json.dumps(tiny.chat_records(30)).replace("w43", "w42"))
    rows[0]["messages"][0]["content"] += " w43"
    options = (
        "cluster.trainers=2",
        f"cluster.dtype={dtype}",
        "train.steps=8",
        "train.checkpoint_every=1",
        "train.keep_checkpoints=9",
    )
    folder = runs.job(
        "train",
        tmp_path / "run",
        tiny.write_lines(tmp_path / "data.jsonl", rows),
        target_with_nan_at(43, tmp_path / "target"),
        *options,
    )

    skipped = [step for step, loss, skip in runs.metrics(folder, "step", "loss", "skipped") if skip and loss is None]
    assert 1 <= len(skipped) == json.loads((folder / "summary.json").read_text())["skipped_steps"] <= 2
    assert skipped[0] > 1
    for file in ("weights.safetensors", "optimizer.safetensors"):
        saved = {step: (folder / "checkpoints" / f"step-{step:08d}" / file).read_bytes() for step in range(1, 9)}
        assert [step for step in range(2, 9) if saved[step] == saved[step - 1]] == skipped
    assert all(weight.isfinite().all() for weight in runs.final_weights(folder).values())


@pytest.mark.parametrize("token", [44, 47], ids=["in every capture", "in the gradient only"])
def test_a_streak_stops_the_run_with_good_weights_on_disk(token, cluster, chats, tmp_path):
    with pytest.raises(UserError, match=r"3 steps in a row .* not finite.*step-00000003"):
        runs.job(
            "train",
            tmp_path / "run",
            chats,
            target_with_nan_at(token, tmp_path / "target"),
            "train.max_skipped_in_a_row=3",
        )
    assert all(weight.isfinite().all() for weight in runs.final_weights(tmp_path / "run").values())


def test_a_bad_session_counts_once_in_a_streak_unless_nothing_has_been_learnt():
    lot = {0: _Captured(Call("finish_capture"), rows=9, is_shared=True)}
    lot[0].call.result = Receipt(not_finite=frozenset({1, 2}))
    feeds = (Feed(None, 0, [], [Excerpt(0, session, slice(0, 3))]) for session in (0, 1, 1, 2))
    assert [_Underway(feed, 0, lot).meet_faults() for feed in feeds] == [[], [True], [False], [True]]

    beginning = RunState(**{field.name: 0 for field in fields(RunState)})
    for state, in_a_row in ((beginning.after_step(skipped=False), 1), (beginning, 2)):
        state = state.after_step(skipped=True).after_step(skipped=True, is_cause_known=True)
        assert (state.skipped_steps, state.skipped_in_a_row) == (2, in_a_row)


@pytest.mark.parametrize(("glitches", "finite"), [(1, True), (2, False)])
def test_a_bad_capture_is_redone_once_and_never_cached(glitches, finite, tmp_path):
    capturer = TargetWorker(
        Hardware("cpu", "float32", 1), EngineSetup(tiny.spec(), "transformers", (1,)), CacheSetup(tmp_path, 10**6)
    )
    factors = iter([torch.inf] * glitches + [1] * 9)
    capturer._engine("capture")._model.decoder.norm.register_forward_hook(
        lambda module, inputs, output: output * next(factors)
    )
    receipt, capture = capturer.capture(tiny.whole_crops(range(9)))
    assert receipt.finite == capture.tensors()[1].isfinite().all() == bool(list(tmp_path.glob("*.states"))) == finite


def test_running_out_of_memory_names_the_keys_to_lower(cluster, chats, tmp_path, monkeypatch):
    monkeypatch.setattr("jobs.training.checks._check_disk", lambda *_: None)  # which would refuse it first
    with pytest.raises(UserError, match=r"Trainer 0 ran out of memory .* Lower train\.row_blocks"):
        runs.job("train", tmp_path, chats, f"drafter.intermediate_size={10**13}")
    assert Checkpoints(tmp_path / "checkpoints").steps() == []


def test_trainers_that_see_another_output_dir_are_refused(cluster, tmp_path, monkeypatch):
    with (
        reserve([ResourceRequest("trainers", 1, 0)], Hardware("cpu", "float32", 1), 20) as placements,
        TrainerGroup(placements["trainers"], 60, None) as trainers,
    ):
        monkeypatch.chdir(tmp_path)
        with pytest.raises(UserError, match=r"Trainers \[0\] do not see"):
            trainers.join(Path("/proc/self/cwd"), None)  # one path, another folder in each process
