import os
import shutil
import sys

import pytest

from jobs.launch.quiet import quieten

quieten()
for name in [name for name in os.environ if name == "RAY_ADDRESS" or name.startswith("WANDB_")]:
    del os.environ[name]
TEST_SECONDS = 900  # for a test with its fixtures


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    """Tests read nothing from, and leave nothing in, the user's blockdraft cache."""
    import torch

    torch.set_num_threads(1)  # the models are tiny, and actors need the other cores
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def forked_engines(tmp_path_factory):
    """While this file exists, engines on a CPU fork their processes. See tests/forking."""
    flag = tmp_path_factory.mktemp("engines") / "fork"
    flag.touch()
    os.environ["FORK_ENGINES"] = str(flag)
    return flag


@pytest.fixture
def spawned_engines(forked_engines):
    """An engine's processes start from nothing, as a user's do. For what they import, inherit and leave behind."""
    forked_engines.unlink()
    yield
    forked_engines.touch()


@pytest.fixture(scope="session")
def cluster(private_caches):
    """One private Ray cluster for all jobs that run in the tests' own process."""
    from actors.runtime.cluster import connected
    from tests.warm import shared_processes

    with connected("local", store_gb=1), shared_processes():
        yield


@pytest.fixture(autouse=True)
def no_leaks():
    yield
    if warm := sys.modules.get("tests.warm"):
        found, warm.leaks[:] = list(warm.leaks), []
        assert found == []


@pytest.fixture(autouse=True)
def no_earlier_secrets():
    """A job's process remembers them to the end, and would mask them in a later test's output."""
    if secrets := sys.modules.get("jobs.config.secrets"):
        secrets._known.clear()


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    from tests.hub import stand_in_hub

    with stand_in_hub(monkeypatch, tmp_path_factory.mktemp("hf")) as server:
        yield server


@pytest.fixture
def model(tmp_path):
    """A copy of the tiny target, for a test to change."""
    from tests import tiny

    return shutil.copytree(tiny.TARGET, tmp_path / "model")


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    from tests import tiny

    return tiny.write_lines(tmp_path_factory.mktemp("data") / "chats.jsonl", tiny.chat_records(40))


def pytest_collection_modifyitems(config, items):
    """The GPU's rehearsal runs without this plugin, and has limits of its own."""
    if config.pluginmanager.hasplugin("timeout"):
        for item in items:
            item.add_marker(pytest.mark.timeout(TEST_SECONDS))


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` runs where Ray and the rest are not installed, so it must not import the other tests."""
    if config.getoption("markexpr") == "gpu" and collection_path.name.startswith("test_"):
        return collection_path.parent.name != "gpu"
    return None
