"""Scoring is tried before the first step, and cannot end a run afterwards."""

import json
import re
import shutil

import pytest

from actors.evaluator import Evaluator
from actors.runtime.actor import Actor
from jobs.folders.outputs import HELD_OUT_ANSWERS
from jobs.training import workers
from pipeline.errors import UserError
from tests import runs, tiny

SCORED = ("eval.prompts=2", "eval.every=2", "cluster.evaluator_gpus=1")


class CannotLoad(Evaluator):
    def load(self):
        raise MemoryError("the target does not fit")


class FailsLater(Evaluator):
    def score(self, checkpoint):
        if checkpoint.state.step > 2:
            raise OSError("the node is gone")
        return super().score(checkpoint)


@pytest.mark.system
def test_an_evaluator_that_cannot_load_the_target_stops_the_run_before_it_trains(cluster, chats, tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "Evaluator", CannotLoad)
    with pytest.raises(UserError, match=r"cannot be scored.* out of memory .*eval\.every=0"):
        runs.job("train", tmp_path, chats, *SCORED)
    assert runs.steps_logged(tmp_path) == 0


@pytest.mark.system
def test_a_later_failure_warns_and_training_goes_on(cluster, chats, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(workers, "Evaluator", FailsLater)
    runs.job("train", tmp_path, chats, *SCORED)
    assert capsys.readouterr().err.count("no longer scored") == 1
    assert json.loads((tmp_path / "eval" / "history.jsonl").read_text())["step"] == 2
    assert json.loads((tmp_path / "summary.json").read_text())["accept_length"] >= 1


def test_the_held_out_answers_are_written_once_and_before_any_capture(cluster, chats, tmp_path, monkeypatch):
    calls = []
    send = Actor.send
    monkeypatch.setattr(Actor, "send", lambda self, method, *rest: calls.append(method) or send(self, method, *rest))
    options = (*SCORED[:2], "train.checkpoint_every=2", "train.keep_checkpoints=3")

    def answered_before_training():
        calls.clear()
        runs.job("train", tmp_path, chats, *options)
        assert "generate" not in calls[calls.index("check_capture") : calls.index("apply")]
        return calls[: calls.index("check_capture")].count("generate")

    assert answered_before_training() == 2  # greedy and sampled
    scores = tiny.read_lines(tmp_path / "eval" / "history.jsonl")
    answers = tmp_path / HELD_OUT_ANSWERS
    for damage, expected in (("", 0), ("7", 2)):
        answers.write_text(re.sub(r"(?<=\d)(?=,)", damage, answers.read_text()))
        shutil.rmtree(tmp_path / "checkpoints" / "step-00000006")
        assert answered_before_training() == expected
        assert tiny.read_lines(tmp_path / "eval" / "history.jsonl") == scores


def test_the_trainers_give_the_evaluators_scores(cluster, chats, tmp_path):
    theirs = runs.job("train", tmp_path / "evaluator", chats, *SCORED)
    ours = runs.job("train", tmp_path / "trainers", chats, *SCORED[:2], "cluster.trainers=2")
    assert not (ours / "logs" / "evaluator-0.log").exists()
    expected = tiny.read_lines(theirs / "eval" / "history.jsonl")
    assert [score["step"] for score in expected] == [2, 4, 6]
    assert tiny.read_lines(ours / "eval" / "history.jsonl") == [pytest.approx(score, rel=1e-3) for score in expected]
