import os

import pytest

from tests.sglang.on_cpu import ENVIRONMENT


@pytest.fixture(scope="session")
def verified_blocks(tmp_path_factory):
    return tmp_path_factory.mktemp("sglang") / "blocks.jsonl"


@pytest.fixture(scope="session")
def cluster(private_caches, verified_blocks):
    """The shared cluster, with the CPU platform in its actors' environment."""
    from actors.runtime.cluster import connected
    from tests.warm import shared_processes

    os.environ.update(ENVIRONMENT, VERIFIED_BLOCKS=str(verified_blocks))
    with connected("local", store_gb=1), shared_processes():
        yield
