"""`plan`, from a config alone."""

import json
import shutil

import pytest

from jobs.launch import cli
from jobs.training import checks
from pipeline.errors import UserError
from pipeline.target.config import read_config
from pipeline.target.spec import describe
from tests import runs, tiny
from tests.configs import save_config
from tests.families import edit_config


def plan(name, folder, *overrides):
    """Return plan.json, and the settings that `train` makes of the recipe."""
    cli.run("plan", [f"target.path={save_config(name, folder / 'target')}", f"output_dir={folder}", *overrides])
    recipe = runs.settings("--config-dir", str(folder), "--config-name", "recipe", f"output_dir={folder / 'run'}")
    return json.loads((folder / "plan.json").read_text()), recipe


def spec_of(name, folder):
    return describe(read_config(save_config(name, folder), False), str(folder))


@pytest.mark.parametrize(
    ("name", "gpus", "gpu", "ways"),
    [
        ("qwen3-32b", 8, "h100", 2),
        ("llama-70b-fp8", 8, "h100", 2),
        ("qwen3.5-27b", 8, "h100", 2),
        ("qwen3.5-35b-a3b", 16, "h200", 1),
        ("qwen3-1.7b", 1, "rtx4090", 1),
    ],
)
def test_a_job_that_fits_uses_every_gpu(name, gpus, gpu, ways, tmp_path, capsys):
    account, recipe = plan(name, tmp_path, f"plan.gpus={gpus}", f"plan.gpu={gpu}")
    cluster = recipe.cluster
    assert (account["fits"], account["gpus_used"], recipe.target.tensor_parallel) == (True, gpus, ways)
    assert cluster.capturers * ways + cluster.trainers == (2 if cluster.share_gpu else gpus)
    assert 0.8 * cluster.store_gb > account["memory_gb"]["store"] / (1 + gpus // 16)
    assert (recipe.target.engine, recipe.drafter.proposals, recipe.train.anchors) == ("sglang", 7, 512)
    assert account["hours"]["total"] > account["hours"]["train"] > 0
    said = capsys.readouterr().out
    assert "200,000 prompts" in said
    assert "GPU hours are estimates" in said


def test_a_job_that_does_not_fit_is_told_what_would(tmp_path, capsys):
    account, _ = plan("llama-405b", tmp_path, "plan.gpus=8", "plan.gpu=h100")
    assert not account["fits"]
    assert account["would_fit"][0] in capsys.readouterr().err
    assert plan("llama-405b", tmp_path, *account["would_fit"][0].split())[0]["fits"]


@pytest.mark.parametrize(
    ("name", "given", "obstacle", "cure"),
    [
        (
            "qwen3-1.7b",
            "cluster.trainers=16 plan.gpus=1",
            "16 trainers need 17 GPUs, and the plan is for 1",
            "trainers=1",
        ),
        ("llama-70b-fp8", "target.tensor_parallel=1 plan.gpus=8", "SGLang needs", "tensor_parallel=2"),
        ("qwen3-32b", "target.tensor_parallel=16 plan.gpus=32", "on one node, which has 8", "tensor_parallel=2"),
        ("qwen3-8b", "regenerate.engines=16 plan.gpus=8", "needs 16 GPUs, and the plan is for 8", "engines=null"),
        ("qwen3-8b", "plan.hours=0.01 plan.gpus=8", "at least, and plan.hours is 0.01", "plan.hours="),
    ],
)
def test_the_obstacle_is_the_true_one_and_each_cure_works_beside_the_keys_given(name, given, obstacle, cure, tmp_path):
    account, _ = plan(name, tmp_path, *given.split())
    assert obstacle in account["obstacle"]
    assert cure in account["would_fit"][0]
    for overrides in account["would_fit"][:2]:
        both = dict(one.split("=") for one in [*given.split(), *overrides.split()])
        assert plan(name, tmp_path, *map("=".join, both.items()))[0]["fits"]


def test_no_cure_is_offered_that_would_not_help(chats, tmp_path):
    assert "quantised" in plan("llama-405b", tmp_path, "plan.gpus=8")[0]["obstacle"]
    assert "quantised" not in plan("qwen3-8b", tmp_path, "plan.gpus=8", "target.tensor_parallel=3")[0]["obstacle"]
    assert plan("llama-405b", tmp_path, "cluster.device=cpu", f"data.path={chats}")[0]["would_fit"] == []
    given = ("plan.hours=12", "data.limit=200000", "train.epochs=1")
    cure = plan("qwen3-32b", tmp_path, "plan.gpus=1", *given)[0]["would_fit"][0]
    assert plan("qwen3-32b", tmp_path, *cure.split(), *given)[0]["fits"]


def test_the_command_loads_the_target_as_the_job_does_and_is_given_only_if_it_serves(tmp_path):
    account, _ = plan("qwen3-1.7b", tmp_path, "plan.gpus=8", "cluster.share_gpu=true", "target.trust_remote_code=true")
    assert (account["gpus_used"], "--trust-remote-code" in account["launch"]) == (1, True)
    edit_config(tmp_path / "target", model_type="mixtral", architectures=["MixtralForCausalLM"])
    given = (f"target.path={tmp_path / 'target'}", "plan.gpus=8", "target.engine=transformers")
    cli.run("plan", [*given, f"output_dir={tmp_path}"])
    account = json.loads((tmp_path / "plan.json").read_text())
    assert (account["fits"], account["launch"]) == (True, None)


@pytest.mark.parametrize(
    ("changes", "given", "said"),
    [
        ({"max_position_embeddings": 8}, [], "has 8 positions"),
        ({"quantization_config": {"quant_method": "gptq", "bits": "four"}}, [], "quantisation .* is damaged"),
        ({}, [f"drafter.intermediate_size={10**18}"], "cannot be built"),
    ],
)
def test_an_absurd_size_gets_an_error(changes, given, said, tmp_path):
    target = edit_config(save_config("qwen3-1.7b", tmp_path / "target"), **changes)
    with pytest.raises(UserError, match=said):
        cli.run("plan", [f"target.path={target}", f"output_dir={tmp_path}", "plan.gpus=2", *given])


def test_more_gpus_than_one_driver_can_feed_do_not_train_faster(tmp_path, capsys):
    def hours(gpus):
        return plan("qwen3-8b", tmp_path, f"plan.gpus={gpus}", "train.batch_size=512")[0]["hours"]["train"]

    few = hours(8)
    assert "The driver" not in capsys.readouterr().out
    many, more = hours(64), hours(128)
    assert "The driver passes on 115 micro-batches a second" in capsys.readouterr().out
    assert few / 8 < many == pytest.approx(more, rel=0.02)


def test_what_the_user_sets_stays_even_where_it_equals_a_default(tmp_path):
    given = ("cluster.trainers=1", "train.batch_size=4", "drafter=dflash", "schedule=lk", "decode.max_new_tokens=64")
    account, recipe = plan("qwen3-8b", tmp_path, "plan.gpus=8", *given, "target.options.a.b=1")
    assert (recipe.cluster.trainers, recipe.cluster.capturers, recipe.train.batch_size) == (1, 7, 4)
    assert (recipe.drafter.kind, list(recipe.schedule.stages)) == ("dflash", ["lk"])
    assert (recipe.regenerate.max_new_tokens, recipe.target.options) == (None, {"a": {"b": 1}})
    assert not account["chosen"].keys() & {"cluster.trainers", "train.batch_size", "drafter.kind"}

    (tmp_path / "conf" / "experiment").mkdir(parents=True)
    shutil.copy(tmp_path / "recipe.yaml", tmp_path / "conf" / "experiment" / "mine.yaml")
    assert runs.settings("--config-dir", str(tmp_path / "conf"), "experiment=mine").cluster == recipe.cluster
    assert not plan("llama-70b-fp8", tmp_path, "plan.gpus=8", "target.tensor_parallel=1")[0]["fits"]


@pytest.mark.parametrize(("engine", "kind", "captures"), [("vllm", "dflash", "vllm"), ("llamacpp", "dspark", "sglang")])
def test_the_drafter_is_one_that_the_engine_serves(engine, kind, captures, tmp_path):
    _, recipe = plan("llama-70b-fp8", tmp_path, "plan.gpus=8", f"plan.serve_with={engine}")
    assert (recipe.drafter.kind, recipe.target.engine) == (kind, captures)
    account, _ = plan("qwen3-8b", tmp_path, "plan.gpus=8", "plan.serve_with=llamacpp", "drafter=dfly")
    assert "llama.cpp would not serve" in account["obstacle"]


def test_the_hours_follow_the_data(chats, tmp_path):
    small, _ = plan("qwen3-8b", tmp_path, "plan.gpus=8", f"data.path={chats}")
    large, _ = plan("qwen3-8b", tmp_path, "plan.gpus=8", "data.limit=1000000")
    assert small["assumptions"][0].startswith("40 prompts")
    assert large["hours"]["total"] > 20 * small["hours"]["total"]


def test_train_runs_the_job_that_plan_priced(chats, tmp_path):
    cli.run("plan", [f"target.path={tiny.TARGET}", f"data.path={chats}", f"output_dir={tmp_path}"])
    account = json.loads((tmp_path / "plan.json").read_text())
    run = runs.opened_run("--config-dir", str(tmp_path), "--config-name", "recipe", f"output_dir={tmp_path / 'run'}")
    parameters = sum(parameter.numel() for parameter in run.initialisation.drafter().parameters())
    assert (account["steps"], account["drafter_parameters"]) == (run.job.identity.steps, parameters)
    assert run.job.identity.data.samples == 38  # two are held out


def test_train_says_when_it_is_sized_for_a_laptop(tmp_path, capsys):
    large = spec_of("qwen3-8b", tmp_path)
    for target, overrides in ((tiny.spec(), ()), (large, ("experiment=qwen3_8b_dfly",)), (large, ())):
        assert capsys.readouterr().err == ""
        checks.warn_of_small_settings(runs.settings(*overrides).train, tiny.make_config(), target)
    assert "a laptop's settings (2 layers, 16 anchors, batches of 4)" in capsys.readouterr().err


def test_a_smaller_vocabulary_gets_a_drafter_and_an_engine_that_can_have_it(tmp_path):
    _, recipe = plan("qwen3-8b", tmp_path, "plan.gpus=8", "export.draft_vocabulary=32000")
    assert (recipe.drafter.kind, recipe.target.engine) == ("dflash", "vllm")
    account, recipe = plan("qwen3-1.7b", tmp_path, "plan.gpus=2", "cluster.evaluator_gpus=1")
    assert (account["gpus_used"], recipe.cluster.share_gpu) == (2, True)
