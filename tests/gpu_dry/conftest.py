import pytest

from tests.gpu_dry.held import bytes_per_parameter


@pytest.fixture(scope="session")
def held(cluster, tmp_path_factory):
    return bytes_per_parameter(tmp_path_factory.mktemp("held"))
