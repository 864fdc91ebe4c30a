import os

import pytest

from jobs.launch.quiet import quieten

quieten()
os.environ.pop("RAY_ADDRESS", None)


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    """Tests read nothing from, and leave nothing in, the user's blockdraft cache."""
    import torch

    torch.set_num_threads(1)  # the models are tiny, and actors need the other cores
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def cluster(private_caches):
    """One private Ray cluster for all jobs that run in the tests' own process."""
    from actors.runtime.cluster import connected
    from tests.warm import shared_processes

    with connected("local", store_gb=1), shared_processes():
        yield


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    from tests import tiny

    return tiny.write_lines(tmp_path_factory.mktemp("data") / "chats.jsonl", tiny.chat_records(40))


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` runs where Ray and the rest are not installed, so it must not import the other tests."""
    if config.getoption("markexpr") == "gpu" and collection_path.name.startswith("test_"):
        return collection_path.parent.name != "gpu"
    return None
