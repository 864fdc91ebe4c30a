"""What would stop a later phase is found before `build` writes an answer, and before `train` tokenises."""

import json
import shutil
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

import jobs.build
import jobs.planning.memory
import jobs.training.run
from actors.runtime.nodes import Nodes, nodes_at_hand
from jobs.cluster.fitness import check_nodes
from jobs.launch import cli
from jobs.resolving.job import DataSize, resolve
from jobs.training.checks import check_job
from pipeline.errors import UserError
from tests import runs, tiny

each_command = pytest.mark.parametrize("command", ["build", "train"])
PUSH = "export.push_to=me/drafter"


class LongWork(BaseException):
    """Every early check has passed."""


@pytest.fixture(autouse=True)
def no_long_work(monkeypatch):
    def begin(*_):
        raise LongWork

    monkeypatch.setattr(jobs.build, "connected", begin)
    monkeypatch.setattr(jobs.training.run, "prepare_sources", begin)


@pytest.fixture
def start(chats, tmp_path):
    return lambda command, *overrides: runs.job(command, tmp_path / "run", chats, *overrides)


def job_of(*overrides, gpus=0, longest=100, **of_target):
    settings = runs.settings("drafter.head_dim=16", *overrides)
    return resolve(settings, replace(tiny.spec(), **of_target), DataSize(10_000, longest), gpus)


@each_command
@pytest.mark.parametrize(
    ("mistakes", "message"),
    [
        (["eval.path={unusable}", "eval.prompts=4"], "No record of unusable"),
        (["cluster.trainer_resource=fast"], "trainers ask for the resource 'fast', which no node has"),
        (["data.cache_dir={unusable}/below"], "tokenised data cannot be written"),
        (["cluster.window=1000000", "cluster.store_gb=0.1"], "object store has 0.10 GB"),
        (["drafter.proposals=504", "eval.prompts=4"], "leaves no room for a prompt"),
    ],
)
def test_a_mistake_comes_first(command, mistakes, message, start, tmp_path, monkeypatch):
    monkeypatch.setattr(jobs.planning.memory.Footprint, "obstacle", None)  # a plan may have its own word for it
    unusable = tiny.write_lines(tmp_path / "unusable.jsonl", [{"nothing": 1}])
    with pytest.raises(UserError, match=message):
        start(command, *(one.format(unusable=unusable) for one in mistakes))


@each_command
def test_a_disk_that_cannot_hold_the_checkpoints(command, start, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**9, free=10**5))
    with pytest.raises(UserError, match="needs room for 4 checkpoints"):
        start(command, "train.steps=9", "train.checkpoint_every=2")


def test_a_build_whose_prompts_are_all_measured(start, chats):
    with pytest.raises(UserError, match="all the conversations"):
        start("build", f"eval.path={chats}", "eval.prompts=40")
    with pytest.raises(LongWork):
        start("build", f"eval.path={chats}", "eval.prompts=20")


@pytest.mark.parametrize(
    ("overrides", "of_target", "message"),
    [
        (["target.options.a=1"], {}, "for a serving engine"),
        (["target.engine=vllm", "target.tensor_parallel=3"], {}, "4 attention heads cannot be shared"),
        (["target.engine=vllm", "drafter.max_position_embeddings=64"], {}, "a sample may have 504"),
        (["target.engine=vllm", "cluster.evaluator_gpus=1"], {"unknown_because": "new"}, "scores in Transformers"),
    ],
)
def test_what_the_settings_and_the_config_show(overrides, of_target, message):
    with pytest.raises(UserError, match=message):
        check_job(job_of(*overrides, **of_target))


def test_the_training_layout_is_held_against_the_cluster_at_its_largest():
    node = {"CPU": 8, "GPU": 4}
    job = job_of("cluster.trainers=4", "cluster.capturers=4", gpus=4)
    with pytest.raises(UserError, match=r"needs 8 GPUs .* have \[4\]"):
        check_job(job, Nodes({"a": node}, is_private=False))
    check_job(job, Nodes({"a": node}, [node, node], is_private=False))


def test_a_joined_clusters_nodes_are_asked_for_the_folder(cluster, tmp_path):
    with (
        nodes_at_hand("auto", 0) as nodes,
        pytest.raises(UserError, match=r"does not see .*elsewhere\. Put output_dir"),
    ):
        check_nodes(job_of(), nodes, tmp_path / "elsewhere")


def token(role, scope=None, *rights):
    scoped = {"fineGrained": {"scoped": [{"entity": {"name": scope}, "permissions": rights}]}} if scope else {}
    return {"auth": {"accessToken": {"role": role, **scoped}}}


@each_command
@pytest.mark.parametrize(
    ("account", "overrides", "message"),
    [
        (token("read"), [PUSH], "may only read"),
        ({}, ["export.push_to=you/drafter"], "may not write under you. Choose a name under me"),
        ({}, [PUSH, "export.license=apache2"], "does not take 'apache2'"),
    ],
)
def test_an_upload_that_would_fail(command, account, overrides, message, hub, start):
    hub.account |= account
    with pytest.raises(UserError, match=message):
        start(command, *overrides)
    assert hub.repositories == {}


@pytest.mark.parametrize(
    ("account", "may"),
    [
        ({"orgs": [{"name": "Team", "roleInOrg": "write"}]}, True),
        ({"orgs": [{"name": "team", "roleInOrg": "read"}]}, False),
        (token("fineGrained", "team", "repo.content.read", "repo.write"), True),
        (token("fineGrained", "team", "repo.content.read", "discussion.write"), False),
        (token("fineGrained", "me", "repo.write"), False),
    ],
)
def test_who_may_upload_for_a_team(account, may, hub, start):
    hub.account |= account
    with pytest.raises(LongWork) if may else pytest.raises(UserError, match="may not write"):
        start("train", "export.push_to=team/drafter", "export.license=mit")


def test_a_repository_that_is_there_is_asked_about(hub, start):
    hub.repositories["me/drafter"] = {"private": True, "files": {}}
    hub.broken["auth-check/write"] = (403, "Not yours")
    with pytest.raises(UserError, match="HTTP 403: Not yours"):
        start("train", PUSH)


def test_a_targets_licence_that_the_hub_does_not_know_stops_no_upload(hub, model, tmp_path):
    (model / "README.md").write_text("---\nlicense: apache2\n---\n")
    draft = tiny.GOLDEN / "drafts" / "dflash"
    cli.run("export", [f"draft={draft}", f"target.path={model}", f"output_dir={tmp_path / 'out'}", PUSH])
    assert b"license:" not in hub.repositories["me/drafter"]["files"]["README.md"]


class Wandb(BaseHTTPRequestHandler):
    """A stand-in for W&B's server, which says who has a key, or that nobody does."""

    def log_message(self, *arguments):
        """Keep quiet."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        viewer = {"id": "1", "entity": "me", "username": "me", "flags": "{}", "teams": {"edges": []}}
        answer = {"data": {"viewer": viewer}} if self.server.knows_key else {"errors": [{"message": "Unknown key"}]}
        body = json.dumps(answer).encode()
        self.send_response(200 if self.server.knows_key else 401)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.mark.parametrize(("command", "knows_key"), [("build", False), ("train", False), ("build", True)])
def test_a_key_that_wandb_does_not_take(command, knows_key, start, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Wandb) as server:
        server.knows_key = knows_key
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        own = {"BASE_URL": f"http://127.0.0.1:{server.server_port}", "API_KEY": "a" * 40, "ERROR_REPORTING": "false"}
        for name, value in {**own, "CONFIG_DIR": str(tmp_path)}.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        with (
            pytest.raises(LongWork) if knows_key else pytest.raises(UserError, match=r"W&B cannot start .*Unknown key")
        ):
            start(command, "wandb.mode=online")
        server.shutdown()
