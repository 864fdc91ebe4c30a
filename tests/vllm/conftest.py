import os

import pytest

from tests import tiny
from tests.vllm.on_cpu import ENVIRONMENT


@pytest.fixture(scope="session")
def verified_blocks(tmp_path_factory):
    return tmp_path_factory.mktemp("vllm") / "blocks.jsonl"


@pytest.fixture(scope="session")
def cluster(private_caches, verified_blocks):
    """The shared cluster, with what vLLM needs on a CPU in its actors' environment."""
    from actors.runtime.cluster import connected
    from tests.warm import shared_processes

    path = f"{tiny.ROOT}:{ENVIRONMENT['PYTHONPATH']}"
    os.environ.update(ENVIRONMENT, VERIFIED_BLOCKS=str(verified_blocks), PYTHONPATH=path)
    with connected("local", store_gb=1), shared_processes():
        yield
