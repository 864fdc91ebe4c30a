"""The image's steps and Compose's services, replayed on loopback: one install, one head and one build."""

import json
import os
import shlex
import shutil
import subprocess
import tempfile
import tomllib
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import pytest

from actors.engines.process import free_port
from pipeline.files import digest
from tests import runs, tiny
from tests.compose import IMAGES_NCCL, NCCL, NOT_IN_THE_BASE, Image, base_image, services
from tests.environments import call, clone, package_files
from tests.tracing import assert_only_loopback, traced

pytestmark = pytest.mark.system
SECRETS = {"HF_TOKEN": "hf_" + "h" * 34, "WANDB_API_KEY": "w" * 40}
VARIABLES = {**SECRETS, "WANDB_MODE": "offline", "WANDB_PROJECT": "ours", "WANDB_NAME": "it's `a` name"}
OUTPUT = "outputs/it's $(touch x); here"
# The change that a `git pull` brings after the image is built: each process that imports this file says what it sees.
PULLED = """
import json, os, sys, huggingface_hub
with open({file!r}, "a") as seen:
    is_actor = sys.argv[0].endswith("default_worker.py")
    print(json.dumps([is_actor, huggingface_hub.get_token(), dict(os.environ)]), file=seen)
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory, chats):
    folder = tmp_path_factory.mktemp("docker")
    users = clone(folder / "clone")
    package = package_files(users)
    for place in ("my-model", "conf/my-model", "jobs/models/mine"):
        shutil.copytree(tiny.TARGET, users / place)
    (users / "data").mkdir()
    for place in ("data", "conf"):
        shutil.copy(chats, users / place)
    (users / "docker" / ".env").write_text("STORE_GB=1\n")
    base = base_image(folder / "base")
    before = base.versions()
    image = Image(folder / "root", base, users)
    copy = image.root / "opt/blockdraft"
    return SimpleNamespace(
        clone=users,
        package=package,
        image=image,
        before=before,
        after=base.versions(),
        copied=package_files(copy),
        beside={path.name for path in (*copy.iterdir(), *(copy / "docker").iterdir())},
    )


@pytest.fixture(scope="module")
def ran(built, tmp_path_factory):
    """The head starts before the user sets any variable, and before the pull. It is stopped as Compose stops it."""
    folder = tmp_path_factory.mktemp("ran")
    image = built.image
    head = services(built.clone)["head"]
    image.mount(head)
    job = services(built.clone, **VARIABLES)["job"]
    small = ("target.path=my-model", "train.steps=2", "data.limit=8", "eval.prompts=2", "cluster.trainers=2")
    with tempfile.TemporaryDirectory(dir="/tmp") as session:
        ports = (f"--port={free_port()}", f"--ray-client-server-port={free_port()}", "--dashboard-agent-listen-port=0")
        start = image.command(head, *head["command"], f"--temp-dir={session}", "--num-gpus=0", *ports)
        with runs.background([*traced(folder / "trace"), *start], folder / "head.log") as tracer:
            runs.wait_until(lambda: "Ray runtime started" in tracer.log.read_text(), pause=0.2, process=tracer)
            call(*image.command({**head, "entrypoint": head["healthcheck"]["test"][1:]}))
            with (built.clone / "actors" / "target_worker.py").open("a") as file:
                file.write(PULLED.format(file=str(folder / "seen.jsonl")))
            build = call(*image.command(job, "build", *runs.arguments("build", OUTPUT, "data/chats.jsonl", *small)))
            wrong = subprocess.run(image.command(job, "trian"), capture_output=True, text=True)
            token = {"Authorization": f"Bearer {image.token.read_text().strip()}"}
            request = urllib.request.Request(f"http://127.0.0.1:{image.port}/api/jobs/", headers=token)
            with urllib.request.urlopen(request) as reply:
                listed = reply.read()
            (ray,) = tracer.children()
            ray.terminate()
            tracer.wait(60)  # an idle head does not wait for its drain to run out
        logs = [file.read_bytes() for file in Path(session).glob("session_2*/logs/**/*") if file.is_file()]
    seen = tiny.read_lines(folder / "seen.jsonl")
    return SimpleNamespace(build=build, wrong=wrong, listed=listed, logs=logs, seen=seen, trace=folder / "trace")


def test_the_image_gains_what_it_lacks_and_keeps_what_it_has(built):
    assert built.after[NCCL] == IMAGES_NCCL
    assert built.after.items() >= built.before.items()
    assert built.after.keys() - built.before.keys() == {"blockdraft", *NOT_IN_THE_BASE}


def test_the_image_has_the_whole_package_and_no_model_data_or_secret(built):
    assert built.copied == built.package
    assert not built.beside & {"my-model", "data", ".env", "tests"}


def test_a_build_ends_with_commands_that_name_the_hosts_paths(built, ran):
    output = built.clone / OUTPUT
    assert "Accepted length: " in ran.build.stdout
    assert ("Traceback" in ran.build.stdout, ran.build.stderr) == (False, "")
    for text in (ran.build.stdout, (output / "draft" / "README.md").read_text()):
        (command,) = (shlex.split(line) for line in text.splitlines() if "sglang.launch_server" in line)
        assert {str(built.clone / "my-model"), str(output / "draft")} <= set(command)
    assert (output / "draft" / "model.safetensors").exists()
    assert (output / "report.html").exists()
    assert list(output.glob("wandb/offline-run-*"))


def test_the_pulled_code_runs_with_variables_that_were_set_after_the_head_started(ran):
    assert {(is_actor, token) for is_actor, token, _ in ran.seen} == {
        (one, SECRETS["HF_TOKEN"]) for one in (False, True)
    }
    assert all(variables.items() >= VARIABLES.items() for is_actor, _, variables in ran.seen if not is_actor)


def test_no_secret_is_listed_logged_or_left(built, ran):
    assert [job["status"] for job in json.loads(ran.listed) if job["type"] == "SUBMISSION"].count("SUCCEEDED") == 1
    assert any(b"Accepted length: " in log for log in ran.logs)
    assert not any(secret.encode() in text for secret in SECRETS.values() for text in (ran.listed, *ran.logs))
    assert b"my-model" not in ran.listed  # a setting may be a secret too
    assert list(built.image.token.parent.iterdir()) == [built.image.token]
    assert built.image.token.stat().st_mode & 0o077 == 0


def test_a_failure_is_passed_on(ran):
    assert (ran.wrong.returncode, "There is no command 'trian'" in ran.wrong.stdout) == (1, True)


def test_the_head_and_its_jobs_connect_only_to_loopback(ran):
    assert_only_loopback(ran.trace)


@pytest.mark.skipif(os.geteuid() != 0, reason="A container starts as root")
def test_the_entry_script_becomes_the_clones_owner_and_gives_them_the_folders_that_docker_made():
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder = Path(name)
        folder.chmod(0o755)
        shutil.copytree(tiny.ROOT / "docker", folder / "docker")
        os.chown(folder / "docker" / "compose.yaml", 12345, 678)
        made = [folder / name for name in ("outputs", "data", "cache", "run")]
        for one in made:
            one.mkdir()
        (folder / "who").write_text("echo $(id -u):$(id -G)")
        variables = {
            "PATH": "/usr/bin:/bin",
            "BASH_ENV": f"{folder}/who",
            "RUN_AS_OWNER_OF": f"{folder}/docker/compose.yaml",
            "XDG_CACHE_HOME": f"{folder}/cache",
            "RAY_AUTH_TOKEN_PATH": f"{folder}/run/token",
            "STORE_GB": "1000000",
        }
        command = [folder / "docker" / "entry.sh", "head"]
        result = subprocess.run(command, env=variables, cwd=folder, capture_output=True, text=True)
        assert result.stdout.splitlines()[-1] == "12345:678"
        assert (result.returncode, "Raise SHM_GB" in result.stderr) == (1, True)
        assert {(one.stat().st_uid, one.stat().st_gid) for one in (*made, folder / "cache/home")} == {(12345, 678)}


def test_one_service_builds_under_a_tag_that_follows_what_the_image_installs():
    project = tomllib.loads((tiny.ROOT / "pyproject.toml").read_text())
    installed = [project["project"][key] for key in ("dependencies", "scripts", "entry-points")]
    steps = [(tiny.ROOT / "docker" / name).read_text() for name in ("Dockerfile", "install.py")]
    image = f"blockdraft:{digest([*installed, project['tool']['setuptools']['packages'], *steps])[:8]}"
    found = services(tiny.ROOT)
    assert [name for name, service in found.items() if "build" in service] == ["head"]
    assert {(one["image"], one["pull_policy"]) for one in found.values()} == {(image, "never")}, (
        f"Write image: {image} in docker/compose.yaml."
    )


def test_the_compose_file():
    found = services(tiny.ROOT, MOUNT="/models", OUTPUTS="/big/runs", DATA="/big/logs")
    head, train = found["head"], found["train"]
    assert services(tiny.ROOT, **VARIABLES)["head"] == services(tiny.ROOT)["head"]  # or Compose would replace it
    mounts = {(volume["source"], volume["target"]) for volume in head["volumes"]}
    assert {("/models",) * 2, ("/big/runs", f"{tiny.ROOT}/outputs"), ("/big/logs", f"{tiny.ROOT}/data")} <= mounts
    assert {(str(tiny.ROOT),) * 2, ("secrets", "/run/ray"), ("cache", "/cache")} <= mounts
    assert train["volumes"] == head["volumes"]
    assert train["environment"]["RUN_AS_OWNER_OF"] == head["environment"]["RUN_AS_OWNER_OF"]
    waits = [head["environment"][f"RAY_{name}_S"] for name in ("JOB_STOP_WAIT_TIME", "GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT")]
    assert (waits, head["stop_grace_period"], head["init"]) == (["300", "300"], "6m0s", True)
    assert head["ulimits"] == {"memlock": -1, "stack": 2**26}
    assert [port["host_ip"] for port in head["ports"]] == ["127.0.0.1"]
    assert int(head["shm_size"]) > int(head["environment"]["STORE_GB"]) * 1e9
    assert head["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert (train["network_mode"], train["depends_on"]["head"]["condition"]) == ("service:head", "service_healthy")
    assert runs.settings(*train["command"], command=train["entrypoint"][-1]).target.engine == "sglang"
