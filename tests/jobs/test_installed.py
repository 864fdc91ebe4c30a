"""The product as a user gets it: installed, run from an empty folder, and talking to nobody."""

import ipaddress
import re
import shutil
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests import runs, tiny

pytestmark = pytest.mark.system


def call(*command, **options):
    result = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """What git would hand out, including changes that are not committed yet."""
    folder = tmp_path_factory.mktemp("repository")
    for name in call("git", "ls-files", "-co", "--exclude-standard", cwd=tiny.ROOT).stdout.splitlines():
        if (tiny.ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(tiny.ROOT / name, folder / name)
    git = ("git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for step in (("init",), ("add", "."), ("commit", "-m", "Test")):
        call(*git, *step)
    return folder


def install(folder, source):
    """A new environment that borrows our dependencies, which take minutes to install, but not our own code."""
    call(sys.executable, "-m", "venv", "--without-pip", folder)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    (packages / "dependencies.pth").write_text(site.getsitepackages()[0])  # its own .pth files are not followed
    call(
        folder / "bin/python", "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed", source
    )
    assert call(folder / "bin/python", "-c", "import jobs; print(jobs.__file__)", cwd=folder).stdout.startswith(
        str(packages)
    )
    return folder / "bin/blockdraft"


def build_from_an_empty_folder(tmp_path, *command):
    (empty := tmp_path / "empty").mkdir()
    arguments = (
        f"target.path={tiny.TARGET}",
        "data.path=demo-corpus",
        "train.steps=2",
        "data.limit=8",
        "decode.max_new_tokens=8",
        "eval.prompts=2",
        "cluster.threads=1",
    )
    result = call(*command, *arguments, cwd=empty, env=runs.user_environment(PYTHONPATH=""))
    assert (empty / "outputs/build/draft/model.safetensors").exists()
    assert "Accepted length: " in result.stdout
    assert "sglang.launch_server" in result.stdout
    (warning,) = result.stderr.splitlines()
    assert "too few conversations to hold any out" in warning
    return empty


def test_from_a_git_url(repository, tmp_path):
    """The wheel's test has a whole build. This one needs a recipe and the corpus."""
    blockdraft = install(tmp_path / "venv", f"git+file://{repository}")
    given = ("experiment=demo", f"target.path={tiny.TARGET}", "data.limit=8")
    call(blockdraft, "prepare", *given, cwd=tmp_path, env=runs.user_environment(PYTHONPATH=""))
    assert runs.summary(tmp_path / "outputs" / "demo")["kept"] == 8


def test_from_a_wheel_with_no_connection_beyond_loopback(repository, tmp_path):
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", repository)
    blockdraft = install(tmp_path / "venv", *(tmp_path / "dist").glob("*.whl"))
    trace = tmp_path / "trace"
    strace = (
        "strace",
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-e",
        "trace=connect,sendto,sendmsg,sendmmsg,bind",
        "-s",
        "0",
        "-o",
        trace,
    )
    folder = build_from_an_empty_folder(tmp_path, *strace, blockdraft, "build", "cluster.trainers=2")
    assert list(folder.glob("outputs/build/wandb/offline-run-*"))

    pattern = r'(\w+)\(.*?port=htons\((\d+)\).*?(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"'
    calls = {
        (name, int(port), ipaddress.ip_address(host)) for name, port, host in re.findall(pattern, trace.read_text())
    }
    reached = {(port, getattr(host, "ipv4_mapped", None) or host) for name, port, host in calls if name != "bind"}
    assert len(reached) > 5
    assert [(port, host) for port, host in reached if not host.is_loopback or port == 53] == []
