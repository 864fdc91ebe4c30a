"""`build` from prompts to a measured drafter, and what becomes of that drafter: its report, exports and upload."""

import json
import shutil
import signal

import pytest
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from torch.testing import assert_close

from jobs.launch import cli
from pipeline.errors import UserError
from tests import runs, tiny
from tests.wandb_files import wandb_endings, wandb_history, wandb_runs

SMALL = ("train.steps=8", "decode.max_new_tokens=12", "decode.concurrency=[1,3]", "eval.every=2")


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    records = [{"question": record["messages"][0]["content"]} for record in tiny.chat_records(44)]
    return tiny.write_lines(tmp_path_factory.mktemp("prompts") / "asked.jsonl", [*records, {"unasked": "w1"}])


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = shutil.copytree(tiny.TARGET, tmp_path_factory.mktemp("mine") / "target")
    (folder / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    return folder


@pytest.fixture(scope="module")
def built(cluster, prompts, target, tmp_path_factory):
    own = (f"target.path={target}", "data.columns.prompt=question", "drafter=dspark", "drafter.markov_rank=8")
    return runs.job("build", tmp_path_factory.mktemp("built"), prompts, *own, *SMALL)


def test_prompts_become_a_measured_drafter_and_a_report(built):
    assert len(tiny.read_lines(built / "data.jsonl")) == 44
    summary = runs.summary(built)
    assert (summary["steps"], summary["prompts_trained_on"]) == (8, 0)
    assert json.loads((built / "draft" / "config.json").read_text())["block_size"] == 3  # the plan's
    measured = runs.summary(built / "eval")
    assert measured["identical_to_plain"]
    assert [one["concurrency"] for one in measured["speed"]] == [1, 3]
    for one in measured["speed"]:
        assert one["speedup"] == one["tokens_per_second"] / one["plain_tokens_per_second"]
        assert 1 <= one["best_proposals"] <= 3
    page = (built / "report.html").read_text()
    for text in (f"Deploy: {summary['deploy']}", f"{one['speedup']:.2f}", "&#9679; lk", "&#9679; e2e_tv", "The score"):
        assert text in page
    (short,) = summary["by_context"]
    assert (short["from"], short["to"], short["accept_length"]) == (1, 256, summary["accept_length"])
    assert short["lookup_accept_length"] == summary["against"][0]["accept_length"]
    for text in (page, (built / "draft" / "README.md").read_text()):
        assert ("1 to 256" in text, "nothing longer" in text) == (True, False)
    (reason,) = summary["data"]["skipped_by_reason"]
    assert summary["data"] == {"kept": 44, "skipped": 1, "skipped_by_reason": {reason: 1}, "truncated": 0}
    assert "1 of 45 records could not be used" in page
    assert "1 skipped, where the record has nothing in the column" in page


def test_all_phases_are_in_one_wandb_run(built):
    logged = wandb_history(built)
    assert logged["phase"] == ["plan", "regenerate", "train", "export", "evaluate"]
    assert logged["plan/total_hours"][0] == json.loads((built / "plan.json").read_text())["hours"]["total"]
    assert (logged["answering/records"][-1], logged["answering/share"][-1]) == (44, 1)
    assert logged["step"] == list(range(1, 9))
    assert logged["result/accept_length"] == [runs.summary(built)["accept_length"]]
    assert [run.run_id for run in wandb_runs(built)] == [(built / ".run-id").read_text()]
    assert wandb_endings(built) == ["finished"]


@pytest.mark.parametrize("command", ["build", "train"])
@pytest.mark.parametrize("given", [f"target.path={tiny.TARGET}", "data.path=demo-corpus"])
def test_neither_the_target_nor_the_data_is_the_demos_unless_that_is_asked_for(command, given, tmp_path):
    with pytest.raises(UserError, match=f"needs your model and your data.*{command} experiment=demo"):
        cli.run(command, [given, f"output_dir={tmp_path / 'run'}"])
    assert not (tmp_path / "run").exists()


def test_eval_says_how_many_prompts_the_run_trained_on_and_how_many_are_longer(built, prompts, tmp_path, capsys):
    given = ("target.path=null", "decode.max_new_tokens=2", "decode.baseline=false")
    asked = tiny.write_lines(tmp_path / "asked.jsonl", [*tiny.read_lines(prompts), {"question": "w1 " * 60}])
    measured = runs.job("eval", tmp_path / "eval", asked, f"draft={built / 'draft'}", *given)
    assert runs.summary(measured)["prompts_trained_on"] == 42
    said = capsys.readouterr().out
    assert "was trained on 42 of these prompts" in said

    longest = json.loads((built / "draft" / "config.json").read_text())["blockdraft_longest_trained"]
    assert longest == 3 + 7 + 12  # the template's tokens, the longest question and an answer
    for text in (said, (measured / "report.html").read_text()):
        assert f"nothing longer than {longest} tokens. Longer than that: 1 of the measured prompts (up to 63)" in text


def test_a_build_on_new_traffic_starts_from_the_deployed_drafter_and_is_measured_against_it(built, target, tmp_path):
    deployed = built / "draft"
    before = {file: file.read_bytes() for file in deployed.iterdir()}
    logs = tiny.write_lines(tmp_path / "logs.jsonl", tiny.chat_records(44, seed=1))
    refresh = (f"target.path={target}", f"train.init_from={deployed}", f"eval.against=[lookup,{deployed}]")
    barely = ("train.steps=2", "train.learning_rate=1e-9", "eval.every=0", "wandb.mode=disabled")
    folder = runs.job("build", tmp_path / "next", logs, *refresh, *barely)

    weights = [load_file(draft / "model.safetensors") for draft in (folder / "draft", deployed)]
    assert_close(*weights, atol=1e-6, rtol=0)  # of a DSpark, where the plan would have chosen DFly
    summary = runs.summary(folder)
    lookup, theirs = summary["against"]
    assert (lookup["name"], theirs["name"], theirs["difference"]) == ("lookup", str(deployed), 0)
    assert [one["arm"]["kind"] for one in summary["tried"]] == ["drafter", "other", "plain"]
    assert {file: file.read_bytes() for file in deployed.iterdir()} == before


def test_the_folder_alone_goes_on_with_the_same_plan(built, tmp_path, capsys):
    folder = shutil.copytree(built, tmp_path / "moved")
    shutil.rmtree(folder / "checkpoints" / "step-00000008")
    cli.run("build", [f"output_dir={folder}"])
    said = capsys.readouterr().out
    for text in ("the plan that this build began with", "they stay as they are", "Resuming from step", "Phase 5 of 5"):
        assert text in said
    runs.assert_same_run(folder, built)
    assert len({run.run_id for run in wandb_runs(folder)}) == 1
    assert wandb_history(folder)["step"] == list(range(1, 9))

    others = tiny.write_lines(tmp_path / "others.jsonl", [{"question": "w1 w1 w1 w1 w1 w1 w1 w1 w1"}])
    changes = {
        "train.warmup=0.5": "train.warmup",
        f"data.path={others}": "other prompts",
        "data.limit=9": "other prompts",
    }
    for change, message in changes.items():
        with pytest.raises(UserError, match=message):
            cli.run("build", [f"output_dir={folder}", change])
    assert (folder / "data.jsonl").read_bytes() == (built / "data.jsonl").read_bytes()
    assert runs.settings(f"output_dir={folder}", command="build").train.warmup == 0.04  # a refusal does not stick
    cli.run("build", [f"output_dir={folder}", f"data.path={tmp_path / 'deleted.jsonl'}"])
    runs.assert_same_run(folder, built)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("drafter.taps=[9]", "drafter.taps"),
        ("eval.path=gone.jsonl", "eval.path"),
        ("drafter=dfly decode.confidence_threshold=0.5", "no confidence head"),
        ("export.draft_vocabulary=48", "48 tokens"),
    ],
)
def test_a_mistake_for_a_later_phase_is_found_before_any_answer_is_written(mistake, message, prompts, tmp_path):
    with pytest.raises(UserError, match=message):
        runs.job("build", tmp_path, prompts, *mistake.split())
    assert not (tmp_path / ".journal.jsonl").exists()


@pytest.mark.parametrize("name", ["plan.json", "recipe.yaml", "data.jsonl", "report.html"])
def test_a_users_file_stops_a_build_before_it_begins(name, prompts, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match="was not written by"):
        runs.job("build", tmp_path, prompts)
    assert (tmp_path / name).read_text() == "mine"
    assert not (tmp_path / ".journal.jsonl").exists()


def test_a_smaller_vocabulary_comes_from_the_runs_own_answers(built, prompts, target, tmp_path, capsys):
    small = tmp_path / "small"
    cli.run("export", [f"checkpoint={built}", "export.draft_vocabulary=12", f"output_dir={small}"])
    kept = {row + int(offset) for row, offset in enumerate(load_file(small / "model.safetensors")["d2t"])}
    written = [
        token for record in tiny.read_lines(built / "data.jsonl") for token in record["messages"][-1]["token_ids"]
    ]
    for held_out in tiny.read_lines(built / "eval" / "generations.jsonl"):
        for token in held_out["output_ids"]:
            written.remove(token)
    assert max(written.count(token) for token in set(written) - kept) <= min(map(written.count, kept - {46}))
    assert f"make up {sum(map(written.count, kept)) / len(written):.1%} of the answers" in capsys.readouterr().out
    assert "Not measured" in (small / "README.md").read_text()

    measured = runs.job("eval", tmp_path / "eval", prompts, f"draft={small}", f"target.path={target}", "data.limit=3")
    rounds = [one for row in tiny.read_lines(measured / "generations.jsonl") for one in row["rounds"]]
    assert {token for one in rounds for token in one["proposed"]} <= kept
    with pytest.raises(UserError, match="training needs the whole"):
        runs.job("train", tmp_path / "warm", built / "data.jsonl", f"train.init_from={small}")
    with pytest.raises(UserError, match="would write over"):
        cli.run("export", [f"draft={small}", f"output_dir={small}"])


def test_a_runs_drafter_is_exported_for_as_many_gpus_as_its_target_had(built, tmp_path):
    run = shutil.copytree(built, tmp_path / "run")
    for file in run.glob("config*.yaml"):
        file.write_text(file.read_text().replace("tensor_parallel: 1", "tensor_parallel: 4"))
    cli.run("export", [f"draft={run / 'draft'}", f"output_dir={tmp_path / 'again'}"])
    assert "--tensor-parallel-size 4" in (tmp_path / "again" / "README.md").read_text()


def test_an_upload_is_private_and_has_the_figures_and_no_local_path(built, hub, tmp_path, monkeypatch):
    def export(*overrides):
        cli.run("export", [f"draft={built}", f"output_dir={tmp_path}", *overrides])

    repositories = hub.repositories
    export("export.push_to=me/drafter")
    export("export.push_to=me/drafter")
    export("export.push_to=me/open", "export.private=false", "export.license=mit")
    with pytest.raises(UserError, match="me/open is public"):
        export("export.push_to=me/open")
    repositories["me/model"] = {"private": True, "files": {"config.json": b"{}"}}
    with pytest.raises(UserError, match="not a drafter of blockdraft's"):
        export("export.push_to=me/model")
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(UserError, match="set HF_TOKEN"):
        runs.job("build", tmp_path / "build", built / "data.jsonl", "export.push_to=me/drafter")

    assert [repositories[name]["private"] for name in ("me/drafter", "me/open")] == [True, False]
    files = repositories["me/drafter"]["files"]
    assert files["model.safetensors"] == (built / "draft" / "model.safetensors").read_bytes()
    card = ModelCard(files["README.md"].decode())
    assert (card.data.license, card.data.base_model) == ("apache-2.0", None)
    assert f"{runs.summary(built)['accept_length']:.2f}" in card.text
    assert all(
        text in card.text for text in ("--speculative-draft-model-path me/drafter", "vllm serve", "llama-server")
    )
    assert str(tmp_path.parent) not in card.text + files["config.json"].decode()
    assert ModelCard(repositories["me/open"]["files"]["README.md"].decode()).data.license == "mit"


@pytest.mark.system
def test_a_build_that_is_killed_in_each_phase_ends_as_an_unbroken_one(built, prompts, target, tmp_path):
    own = (f"target.path={target}", "data.columns.prompt=question", "drafter=dspark", "drafter.markov_rank=8")
    folder = tmp_path / "run"
    command = runs.command_line("build", folder, prompts, *own, *SMALL, "regenerate.batch_size=4")
    journal = folder / ".journal.jsonl"
    for reached in (
        (folder / "recipe.yaml").exists,
        lambda: journal.exists() and journal.read_bytes().count(b"\n") > 1,
        lambda: runs.steps_logged(folder) > 4,
        (folder / "draft" / "README.md").exists,
    ):
        with runs.background(command, tmp_path / "log") as process:
            runs.wait_until(reached, pause=0.002, process=process)
            everything = [process, *runs.descendants(process)]
            runs.kill_all(everything)
            assert process.wait() == -signal.SIGKILL
            runs.wait_until(lambda everything=everything: not any(map(runs.alive, everything)))
        assert not (folder / "report.html").exists()
    with runs.background(command, tmp_path / "log") as process:
        assert process.wait(300) == 0, (tmp_path / "log").read_text()
    runs.assert_same_run(folder, built)
    assert runs.summary(folder)["accept_length"] == runs.summary(built)["accept_length"]
    assert {run.run_id for run in wandb_runs(folder)} == {(folder / ".run-id").read_text()}
    assert (sorted({*wandb_history(folder)["step"]}), wandb_endings(folder)[-1]) == (list(range(1, 9)), "finished")
