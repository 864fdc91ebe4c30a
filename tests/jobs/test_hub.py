"""A target on the Hub is one commit, and only what is needed of it is fetched. The Hub is a stand-in on loopback."""

import json
import shutil
from unittest.mock import Mock

import pytest
import torch
from huggingface_hub import constants, hf_hub_download
from transformers import AutoModelForCausalLM

from jobs.launch import cli
from jobs.training.driver import Driver
from pipeline.data.chat.template import ChatFormat
from pipeline.data.reading.examples import Conversation
from pipeline.errors import UserError
from pipeline.hub import Commits, data_set_commit, pinned_commits, resolving_with
from pipeline.target.model import TargetModel
from pipeline.target.spec import read_target
from pipeline.target.vocabulary import load_vocabulary
from tests import runs, tiny
from tests.tiny import retrained

NAME = "someone/tiny"
ON_HUB = f"target.path={NAME}"


def sharded(folder):
    AutoModelForCausalLM.from_pretrained(tiny.TARGET).save_pretrained(folder, max_shard_size="100KB")
    (folder / "model.safetensors").unlink(missing_ok=True)
    return sorted(file.name for file in folder.glob("model-*.safetensors"))


def save_adapter(folder, **settings):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tiny.TARGET), config).save_pretrained(folder)
    file = folder / "adapter_config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "base_model_name_or_path": NAME, **settings}))
    return folder


def embedding(target):
    return load_vocabulary(target, tiny.CPU, torch.float32).embedding


@pytest.mark.parametrize("name", [NAME, "someone/adapter"])
def test_plan_and_prepare_fetch_no_weights(name, hub, model, chats, tmp_path):
    hub.publish(NAME, model)
    hub.publish("someone/adapter", save_adapter(tmp_path / "adapter"))
    cli.run("plan", [f"target.path={name}", "plan.gpus=8", f"output_dir={tmp_path / 'plan'}"])
    assert set(hub.downloaded) <= {"config.json", "adapter_config.json"}
    runs.job("plan", tmp_path / "counted", chats, f"target.path={name}")
    assert runs.summary(runs.job("prepare", tmp_path / "prepared", chats, f"target.path={name}"))["kept"] == 40
    assert [file for file in hub.downloaded if "safetensors" in file] == []


def test_the_weights_are_fetched_by_their_index_and_a_partial_cache_is_completed(hub, model):
    shards = sharded(model)
    shutil.copy(tiny.TARGET / "model.safetensors", model / "consolidated.safetensors")
    (model / "original").mkdir()
    (model / "original" / "params.json").write_text("{}")
    hub.publish(NAME, model)
    for file in ("config.json", *shards[1:]):
        hf_hub_download(NAME, file)
    hub.downloaded.clear()
    hub.requests.clear()

    with resolving_with(Commits()):
        target = read_target(NAME)
        read_target(NAME)
    assert len(shards) > 1
    assert sorted(hub.downloaded) == sorted(
        {file.name for file in tiny.TARGET.iterdir()} - {"config.json", "model.safetensors"}
        | {"model.safetensors.index.json", shards[0]}
    )
    assert sum(path.startswith("/api/") for path in hub.requests) == 1
    ids = tiny.prompts()[0]
    ours = TargetModel(target, tiny.CPU, torch.float32)
    torch.testing.assert_close(*(one.capture(torch.tensor(ids).numpy(), (1,)) for one in (ours, tiny.target())))


def test_the_template_for_tools_is_fetched_and_used(hub, model):
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates" / "tool_use.jinja").write_text(
        "w9 " + (model / "chat_template.jinja").read_text()
    )
    hub.publish(NAME, model)
    chat = ChatFormat(read_target(NAME))
    messages = [{"role": "user", "content": "w1"}, {"role": "assistant", "content": None}]
    tools = [{"type": "function", "function": {"name": "w2", "parameters": {}}}]
    assert chat.prompt(Conversation(messages, tools)) == [9, *chat.prompt(Conversation(messages))]


@pytest.mark.parametrize("is_offline", [True, False], ids=["offline", "unreachable"])
def test_a_cached_model_needs_no_network(is_offline, hub, model, monkeypatch):
    commit = hub.publish(NAME, model)
    online = read_target(NAME)
    hub.shutdown()
    hub.server_close()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    for revision in (None, commit):
        target = read_target(NAME, revision=revision)
        assert (target.files.commit, target.fingerprint) == (commit, online.fingerprint)
        assert torch.equal(embedding(target), tiny.vocabulary().embedding)
    with pytest.raises(UserError, match="someone/else is not a folder here and could not be fetched"):
        read_target("someone/else")


def test_a_look_at_a_newer_commit_leaves_the_cached_model_usable(hub, model, tmp_path, monkeypatch):
    commit = hub.publish(NAME, model)
    read_target(NAME)
    hub.publish(NAME, retrained(model))
    cli.run("plan", [ON_HUB, f"output_dir={tmp_path / 'plan'}"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_target(NAME).files.commit == commit


def test_the_hubs_error_is_told_when_the_cache_has_to_do(hub, model, chats, tmp_path, monkeypatch, capsys):
    hub.publish(NAME, model)
    runs.job("prepare", tmp_path / "first", chats, ON_HUB)
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    runs.job("prepare", tmp_path / "second", chats, ON_HUB)
    assert "so only its cached files are used" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"could not be asked .*401.* has no safetensors weights\. Check the network"):
        read_target(NAME)


def test_a_journal_from_before_named_templates_were_fetched_goes_on(hub, model, cluster, tmp_path, capsys):
    (model / "additional_chat_templates").mkdir()
    shutil.copy(model / "chat_template.jinja", model / "additional_chat_templates" / "tool_use.jinja")
    hub.publish(NAME, model)
    shutil.copy(tiny.ROOT / "tests/formats/2/journal.jsonl", tmp_path / ".journal.jsonl")
    runs.job("regenerate", tmp_path, tiny.ROOT / "tests/formats/1/chats.jsonl", "data.limit=3", ON_HUB)
    assert "Resuming: 3 of 3" in capsys.readouterr().out


@pytest.mark.parametrize("revision", ["12e4567", "1.10", "0123456"])
def test_a_revision_that_looks_like_a_number_stays_text(revision, tmp_path):
    assert runs.settings(f"target.revision={revision}").target.revision == revision
    (tmp_path / "mine.yaml").write_text(f"defaults: [config, _self_]\ntarget: {{revision: {revision}}}")
    with pytest.raises(UserError, match="Put it in quotes"):
        runs.settings("--config-dir", str(tmp_path), "--config-name", "mine")


def test_a_node_with_an_empty_cache_loads_the_jobs_commit_after_main_has_moved(hub, model, tmp_path, monkeypatch):
    hub.publish(NAME, model)
    target = read_target(NAME)
    hub.publish(NAME, retrained(model))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "another node"))
    assert torch.equal(embedding(target), tiny.vocabulary().embedding)
    assert not torch.equal(embedding(read_target(NAME)), tiny.vocabulary().embedding)


def test_a_revision_is_a_commit_a_tag_or_a_branch(hub, model):
    first = hub.publish(NAME, model, "v1")
    hub.publish(NAME, retrained(model))
    for revision in ("v1", first):
        assert read_target(NAME, revision=revision).fingerprint == tiny.spec().fingerprint
    with pytest.raises(UserError, match="someone/tiny at v2 is not a folder here"):
        read_target(NAME, revision="v2")
    with pytest.raises(UserError, match=r"is a folder\. Set target\.revision=null"):
        read_target(str(model), revision="v1")


def test_an_adapters_base_is_at_the_revision_that_the_adapter_names(hub, model, tmp_path):
    hub.publish(NAME, model, "v1")
    hub.publish(NAME, retrained(model))
    named = read_target(str(save_adapter(tmp_path / "named", revision="v1")))
    unnamed = read_target(str(save_adapter(tmp_path / "unnamed")))
    assert torch.equal(embedding(named), tiny.vocabulary().embedding)
    assert torch.equal(embedding(unnamed), 1.5 * tiny.vocabulary().embedding)


def test_a_data_set_keeps_the_commit_that_was_stored(hub, model):
    first = hub.publish("someone/data", model)
    with resolving_with(Commits()):
        assert data_set_commit("someone/data", None) == first
        stored = pinned_commits()
    second = hub.publish("someone/data", retrained(model))
    with resolving_with(Commits(stored)):
        assert data_set_commit("someone/data", None) == first
    assert data_set_commit("someone/data", None) == second


@pytest.mark.system
def test_a_run_keeps_its_commit_through_a_restart_and_a_resume(
    hub, model, cluster, chats, tmp_path, monkeypatch, capsys
):
    commit = hub.publish(NAME, model)
    options = ("train.steps=20",)
    folder = tmp_path / "run"
    log = tmp_path / "log"
    command = runs.command_line("train", folder, chats, *options, ON_HUB, runs.RESTARTS)
    with runs.background(command, log, **hub.environment(tmp_path / "first")) as job:
        runs.wait_until(lambda: runs.steps_logged(folder) >= 2, pause=0.002, process=job)
        job.suspend()
        hub.publish(NAME, retrained(model))
        shutil.rmtree(tmp_path / "first" / "hub")
        runs.actors_of(job, "TargetWorker")[0].kill()
        job.resume()
        assert job.wait(240) == 0, log.read_text()
    assert "Restarting an actor" in log.read_text()
    runs.assert_same_run(folder, runs.job("train", tmp_path / "unbroken", chats, *options))
    assert f"--revision {commit}" in (folder / "draft" / "README.md").read_text()

    # A resume gets as far as its actors, which have no stand-in here, only with the weights that it began with.
    monkeypatch.setattr(Driver, "__enter__", Mock(side_effect=SystemExit))
    with pytest.raises(SystemExit):
        runs.job("train", folder, chats, *options, ON_HUB)
    assert f"is at commit {commit}" in capsys.readouterr().out
