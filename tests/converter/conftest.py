import pytest

from tests import nets


@pytest.fixture(scope="session")
def convnet(tmp_path_factory):
    return nets.save_convnet(tmp_path_factory.mktemp("convnet") / "model")


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    return nets.save_dense(tmp_path_factory.mktemp("dense") / "model")
