import pytest


@pytest.fixture(scope="session")
def held(cluster, tmp_path_factory):
    from tests.gpu_dry.held import bytes_per_parameter  # `pytest -m gpu` reads this file without Ray

    return bytes_per_parameter(tmp_path_factory.mktemp("held"))
