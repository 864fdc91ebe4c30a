"""`plan.hours`: how a plan shares it out, and how a build keeps to it."""

import json
import shutil
import time

import pytest

from jobs import build
from jobs.launch import cli
from jobs.planning import timekeeper
from pipeline.errors import UserError
from tests import runs, tiny
from tests.configs import save_config


def plan(folder, *overrides):
    target = save_config("qwen3-8b", folder / "target")
    cli.run("plan", [f"target.path={target}", "plan.gpus=8", f"output_dir={folder}", *overrides])
    return json.loads((folder / "plan.json").read_text())


def epochs(account, prompts):
    return account["steps"] * account["chosen"]["train.batch_size"] / prompts


def end_early(*_):
    raise UserError("It ends before its first answer.")


def test_a_short_budget_answers_fewer_prompts_and_a_long_one_trains_for_longer(tmp_path, capsys):
    usual = plan(tmp_path)["hours"]["total"]
    short, long, vast = (plan(tmp_path, f"plan.hours={share * usual}") for share in (0.25, 2, 100))
    assert [one["hours"]["total"] / usual for one in (short, long)] == pytest.approx([0.25, 2], rel=0.01)
    assert 20_000 < short["chosen"]["data.limit"] < 50_000
    assert epochs(short, short["chosen"]["data.limit"]) == pytest.approx(6, rel=0.02)
    assert (long["chosen"]["data.limit"], epochs(long, 200_000) > 12) == (None, True)
    assert epochs(vast, 200_000) == pytest.approx(30, rel=0.01)
    assert capsys.readouterr().out.count("does not need all of plan.hours") == 1


@pytest.mark.parametrize("given", ["train.epochs=2", "train.steps=3000", "data.limit=30000"])
def test_the_budget_is_filled_with_what_the_user_leaves_open(given, tmp_path):
    account = plan(tmp_path, "plan.hours=1.5", given, "train.batch_size=64")
    assert account["hours"]["total"] == pytest.approx(1.5, rel=0.02)
    assert ("train.steps" in account["chosen"]) == given.startswith("data") != ("data.limit" in account["chosen"])


def test_the_users_steps_are_not_spent_on_a_handful_of_prompts(tmp_path, capsys):
    given = ("train.steps=30000", "train.batch_size=64")
    account = plan(tmp_path, *given, f"plan.hours={0.9 * plan(tmp_path, *given)['hours']['train']}")
    assert account["chosen"]["data.limit"] == 30_000 * 64 / 30  # epochs
    assert "The job is longer than plan.hours" in capsys.readouterr().out


def test_the_recipe_leaves_a_build_free_to_keep_to_the_hours(tmp_path):
    assert plan(tmp_path, "plan.hours=1")["chosen"].keys() >= {"data.limit", "train.steps"}
    recipe = runs.invocation("--config-dir", str(tmp_path), "--config-name", "recipe", command="build")
    assert (recipe.settings.plan.hours, recipe.given & {"data.limit", "train.steps", "train.epochs"}) == (1, set())


def test_faulty_records_at_the_start_are_no_obstacle_to_a_short_budget(tmp_path):
    file = tiny.write_lines(tmp_path / "prompts.jsonl", [{"prompt": f"a {n}" if n > 999 else ""} for n in range(4100)])
    given = (f"data.path={file}", "regenerate.batch_size=1")
    hours = plan(tmp_path, *given)["hours"]["total"]
    account = plan(tmp_path, *given, f"plan.hours={0.6 * hours}")
    assert (account["fits"], account["chosen"]["data.max_skipped"]) == (True, 1)


def test_slow_answers_stop_early_and_training_gets_the_rest(cluster, tmp_path, monkeypatch, capsys):
    """The clock says that the whole hour has gone, as soon as the plan is made."""
    late = type("Clock", (), {"monotonic": staticmethod(lambda: time.monotonic() - 3600)})
    monkeypatch.setattr(build, "time", late)
    monkeypatch.setattr(timekeeper, "FEWEST_PROMPTS", 10)
    files = [tiny.write_lines(tmp_path / f"{seed}.jsonl", tiny.chat_records(30, seed)) for seed in (1, 2)]
    given = ("plan.hours=1", "eval.prompts=0", "wandb.mode=disabled")
    folder = tmp_path / "run"
    with monkeypatch.context() as patch, pytest.raises(UserError, match="first answer"):
        patch.setattr(build, "Answering", end_early)
        runs.job("build", folder, f"[{files[0]},{files[1]}]", *given)
    cli.run("build", [f"output_dir={folder}"])

    asked = [record["messages"][0]["content"] for record in tiny.read_lines(folder / "data.jsonl")]
    assert asked == [record["messages"][0]["content"] for file in files for record in tiny.read_lines(file)[:10]]
    summary = runs.summary(folder)
    assert summary["steps"] == json.loads((folder / "plan.json").read_text())["steps"] == 5  # one pass
    assert summary["data"]["skipped_by_reason"] == {"comes after the first 10, for which plan.hours had time": 40}

    monkeypatch.undo()
    moved = shutil.copytree(folder, tmp_path / "moved")
    shutil.rmtree(moved / "checkpoints" / "step-00000005")
    cli.run("build", [f"output_dir={moved}"])
    assert "Resuming from step 4 of 5" in capsys.readouterr().out
    runs.assert_same_run(moved, folder)
