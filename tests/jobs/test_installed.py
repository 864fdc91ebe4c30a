"""The package as pip installs it. test_docker.py has a whole build from an install."""

import subprocess
import sys

import pytest

from tests.environments import FOR_TRAINING, Environment, call, clone, package_files
from tests.tracing import assert_only_loopback, traced

pytestmark = pytest.mark.system
PRIVATE_CLUSTER = """
import ray
from actors.runtime.cluster import connected
with connected(None, store_gb=0.1):
    print(ray.get(ray.remote(lambda: 6 * 7).remote()))
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = clone(tmp_path_factory.mktemp("repository"))
    git = ("git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for step in (("init",), ("add", "."), ("commit", "-m", "Test")):
        call(*git, *step)
    return folder


def test_a_wheel_is_whole_and_its_private_cluster_connects_only_to_loopback(repository, tmp_path):
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", repository)
    environment = Environment(tmp_path / "venv")
    environment.call("pip", "install", "--no-deps", "--no-compile", *(tmp_path / "dist").glob("*.whl"))
    assert package_files(environment.packages) == package_files(repository)
    assert "SmolLM2" in environment.call("blockdraft", "train", "experiment=demo", "--help").stdout
    assert environment.call(*traced(tmp_path / "trace"), "python", "-c", PRIVATE_CLUSTER).stdout == "42\n"
    assert_only_loopback(tmp_path / "trace")


def test_from_a_git_url_for_serving_only_a_command_says_what_it_lacks(repository, tmp_path):
    environment = Environment(tmp_path / "venv", without=FOR_TRAINING)
    environment.call("pip", "install", "--no-deps", "--no-compile", f"git+file://{repository}")
    assert package_files(environment.packages) == package_files(repository)
    result = subprocess.run([environment.bin / "blockdraft", "train"], capture_output=True, text=True, cwd=tmp_path)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, line.endswith("Run pip install .")) == (1, True)
