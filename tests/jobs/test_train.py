"""Whole runs, with real Ray and DeepSpeed."""

import json
from dataclasses import replace

import numpy as np
import pytest
import ray
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from jobs.reporting import console
from jobs.reporting.segment import Segment
from pipeline.blocks import MicroBatch
from pipeline.losses.dense import dense_head
from pipeline.training.loss import MicroBatchLoss
from pipeline.training.quick_start import rate_factor
from pipeline.training.schedule import learning_rate
from tests import runs, tiny
from tests.wandb_files import wandb_endings, wandb_history
from tests.whole_job import assert_the_whole_job_works


def options(kind):
    return [f"drafter={kind}", "train.clip=0.2", *(f"drafter.{k}={v}" for k, v in tiny.SMALL.get(kind, {}).items())]


def train_plainly(arguments):
    """The same run in this process: a step's whole samples at once, the dense head, and torch's own optimizer."""
    run = runs.opened_run(*arguments, "output_dir=/nonexistent")
    run.sampler.options = replace(run.sampler.options, reach=None)
    settings = run.job.settings
    drafter = run.initialisation.drafter()
    train = settings.train
    losses = []
    model = MicroBatchLoss(drafter, tiny.vocabulary(), dense_head)
    groups = [{"params": [weight], "name": name} for name, weight in drafter.named_parameters()]
    optimizer = torch.optim.AdamW(groups, betas=train.betas, weight_decay=train.weight_decay)
    for step in range(run.job.identity.steps):
        batch = MicroBatch.join([feed.batch for feed in run.sampler.feeds(step)])
        objective = settings.schedule.span_at(step, run.job.identity.steps).stage
        states = zip(*(tiny.target().capture(sample, drafter.config.taps) for sample in batch.samples()), strict=True)
        loss, _ = model(
            batch,
            *map(torch.cat, states),
            objective,
            objective.denominators(batch.valid_counts, drafter.config.proposals),
        )
        loss.backward()
        losses.append([loss.item(), torch.nn.utils.clip_grad_norm_(drafter.parameters(), train.clip).item()])
        rate = learning_rate(step, run.job.identity.steps, train.learning_rate, train.warmup, settings.schedule)
        for group in optimizer.param_groups:
            group["lr"] = rate * (rate_factor(group["name"]) if train.quick_start else 1)
        optimizer.step()
        optimizer.zero_grad()
    return losses, drafter.state_dict()


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_two_trainers_and_two_capturers_equal_one_of_each_and_plain_pytorch(kind, cluster, chats, tmp_path):
    one = runs.job("train", tmp_path / "one", chats, *options(kind))
    two = runs.job("train", tmp_path / "two", chats, *options(kind), "cluster.trainers=2", "cluster.capturers=2")
    runs.assert_same_run(two, one, tolerance=5e-5)
    assert runs.metrics(one, "stage") == [["lk"]] * 3 + [["e2e_tv"]] * 3

    losses, weights = train_plainly(runs.arguments("train", one, chats, *options(kind)))
    assert_close(runs.metrics(one, "loss", "gradient_norm"), losses, atol=1e-4, rtol=1e-4)
    assert_close(runs.final_weights(one), weights, atol=1e-4, rtol=0)


def test_a_rank_with_nothing_to_train_on_a_window_of_one_and_fewer_prompts_than_actors(cluster, chats, tmp_path):
    more = ("train.row_tokens=500", "eval.prompts=1", "drafter=dspark", "train.activation_checkpointing=true")
    more += ("train.quick_start=true",)
    actors = ("cluster.trainers=2", "cluster.capturers=2", "cluster.window=1")
    folder = runs.job("train", tmp_path, chats, *more, *actors)
    losses, weights = train_plainly(runs.arguments("train", folder, chats, *more))
    assert_close(runs.metrics(folder, "loss", "gradient_norm"), losses, atol=1e-4, rtol=1e-4)
    assert_close(runs.final_weights(folder), weights, atol=1e-4, rtol=0)
    assert json.loads((folder / "eval" / "summary.json").read_text())["prompts"] == 1


@pytest.fixture(scope="module")
def full_run(cluster, tmp_path_factory):
    """With everything on: W&B, scoring during the run, the feature cache and the final evaluation."""
    folder = tmp_path_factory.mktemp("full")
    data = tiny.write_lines(folder / "chats.jsonl", tiny.chat_records(60))
    shared = ("train.steps=30", "eval.prompts=3", "train.keep_checkpoints=1")
    extras = ("eval.every=10", "wandb.mode=offline", "cache.budget_gb=1", f"cache.dir={folder / 'features'}")
    finish = Segment.finish

    def note_what_is_reserved(segment, status):
        states = [group["state"] for group in ray.util.placement_group_table().values()]
        (folder / "reserved.json").write_text(json.dumps(states))
        finish(segment, status)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Segment, "finish", note_what_is_reserved)
        return runs.job("train", folder / "run <b> #1?", data, *shared, *extras), data, shared


def test_the_time_left_is_only_a_bound_while_the_cache_fills(cluster, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(console, "LOG_SECONDS", 0)
    data = tiny.write_lines(tmp_path / "chats.jsonl", tiny.chat_records(10))
    runs.job("train", tmp_path / "run", data, "train.steps=12", "cache.budget_gb=1", f"cache.dir={tmp_path / 'states'}")
    lines = [line for line in capsys.readouterr().out.splitlines() if line.endswith(" left")]
    assert ["up to" in line for line in (lines[0], lines[-1])] == [True, False]


def test_a_run_leaves_metrics_a_servable_draft_and_its_measurement(full_run):
    folder = full_run[0]
    rows = tiny.read_lines(folder / "metrics.jsonl")
    assert [row["step"] for row in rows] == list(range(1, 31))
    assert all(1 < row["expected_accept_length"] < 4 and len(row["acceptance_by_position"]) == 3 for row in rows)
    assert np.mean([row["loss"] for row in rows[10:15]]) < np.mean([row["loss"] for row in rows[:5]])
    assert (rows[0]["cached_share"], rows[-1]["cached_share"]) == (0, 1)

    summary = json.loads((folder / "eval" / "summary.json").read_text())
    assert (summary["prompts"], summary["identical_to_plain"]) == (3, True)
    card = (folder / "draft" / "README.md").read_text()
    assert f"{summary['accept_length']:.2f}" in card
    assert f"--speculative-algorithm DSPARK --speculative-draft-model-path '{folder / 'draft'}'" in card
    spent = runs.summary(folder)
    assert spent["start_up_check"] is None
    seconds, trainers, capturers = np.sum(runs.metrics(folder, "seconds", "trainer_wait", "capturer_wait"), 0)
    assert 0 <= trainers < seconds  # capture may be ahead all the time
    assert trainers + capturers > 0
    assert spent["seconds"] == pytest.approx(seconds)
    assert spent["trainer_wait_share"] == pytest.approx(trainers / seconds)
    assert spent["capturer_wait_share"] == pytest.approx(capturers / seconds)
    assert (spent["train_samples"], spent["prompts_trained_on"], summary["batched"]["batch_size"]) == (57, 0, 3)


def test_wandb_gets_the_same_figures(full_run):
    logged = wandb_history(full_run[0])
    for panel, key in (("loss/total", "loss"), ("optimizer/learning_rate", "learning_rate")):
        assert [[value] for value in logged[panel]] == runs.metrics(full_run[0], key)
    assert len(logged["acceptance/position_03"]) == len(logged["speed/tokens_per_second"]) == 30
    assert logged["held_out/step"] == [10, 20, 30]
    assert len(logged["result/accept_length"]) == 1


def test_wandb_is_finished_once_the_actors_places_are_released(full_run):
    assert set(json.loads((full_run[0].parent / "reserved.json").read_text())) == {"REMOVED"}
    assert wandb_endings(full_run[0]) == ["finished"]


def test_scoring_and_the_cache_do_not_change_the_result_and_the_best_checkpoint_is_kept(full_run, tmp_path):
    folder, data, shared = full_run
    runs.assert_same_run(folder, runs.job("train", tmp_path / "plain", data, *shared))
    history = tiny.read_lines(folder / "eval" / "history.jsonl")
    assert [row["step"] for row in history] == [10, 20, 30]
    assert history[-1]["accept_length"] == pytest.approx(runs.summary(folder)["accept_length"])  # as decoding gives
    best = max(history, key=lambda row: row["accept_length"])["step"]
    assert {path.name for path in (folder / "checkpoints").iterdir()} == {"best", f"step-{best:08d}", "step-00000030"}
    assert (folder / "checkpoints" / "best").resolve().name == f"step-{best:08d}"


def test_each_actor_has_a_log(full_run):
    assert {file.name for file in (full_run[0] / "logs").iterdir()} == {
        "capturer-0.log",
        "trainer-0.log",
    }


def test_a_short_bf16_job_learns_the_targets_answers(cluster, tmp_path):
    assert_the_whole_job_works(tmp_path)


def test_export_gives_the_runs_own_draft(full_run, tmp_path):
    runs.job("export", tmp_path, None, f"checkpoint={full_run[0]}")
    assert_close(
        *(load_file(folder / "model.safetensors") for folder in (tmp_path, full_run[0] / "draft")), atol=0, rtol=0
    )
    assert (tmp_path / "config.json").read_text() == (full_run[0] / "draft" / "config.json").read_text()


def test_the_report_is_self_contained_and_keeps_text_as_text(full_run):
    page = (full_run[0] / "report.html").read_text()
    assert page.count('class="switch"') == page.count("<svg") == 5
    assert "run &lt;b&gt;" in page
    assert "&lt;user&gt;" in page
    assert not any(markup in page for markup in ("run <b>", "<user>", "<script", "src=", "href="))
