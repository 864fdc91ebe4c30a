"""Scoring is tried before the first step, and cannot end a run afterwards."""

import json

import pytest

from actors.evaluator import Evaluator
from jobs.training import driver
from pipeline.errors import UserError
from tests import runs, tiny

SCORED = ("eval.prompts=2", "eval.every=2", "cluster.max_restarts=0", "cluster.evaluator_gpus=1")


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
    monkeypatch.setattr(driver, "Evaluator", CannotLoad)
    with pytest.raises(UserError, match=r"cannot be scored.* out of memory .*eval\.every=0"):
        runs.job("train", tmp_path, chats, *SCORED)
    assert runs.steps_logged(tmp_path) == 0


@pytest.mark.system
def test_a_later_failure_warns_and_training_goes_on(cluster, chats, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(driver, "Evaluator", FailsLater)
    runs.job("train", tmp_path, chats, *SCORED)
    assert capsys.readouterr().err.count("no longer scored") == 1
    assert json.loads((tmp_path / "eval" / "history.jsonl").read_text())["step"] == 2
    assert json.loads((tmp_path / "summary.json").read_text())["accept_length"] >= 1


def test_the_trainers_walk_gives_the_evaluators_scores(cluster, chats, tmp_path):
    theirs = runs.job("train", tmp_path / "evaluator", chats, *SCORED)
    ours = runs.job("train", tmp_path / "trainers", chats, *SCORED[:2], "cluster.trainers=2")
    assert not (ours / "logs" / "evaluator-0.log").exists()
    expected = tiny.read_lines(theirs / "eval" / "history.jsonl")
    assert [score["step"] for score in expected] == [2, 4, 6]
    assert tiny.read_lines(ours / "eval" / "history.jsonl") == [pytest.approx(score, rel=1e-3) for score in expected]
