import pytest

from tests.support import toy_model, toy_net
from tools.rig.pictures import pictures


@pytest.fixture
def model():
    return toy_model(device="cpu", precision="float32")


@pytest.fixture
def net():
    return toy_net()


@pytest.fixture
def x(model):
    return model.to_images(pictures(8))
