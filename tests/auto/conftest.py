import pytest

from ottad.backends.backbone import Backbone
from ottad.config.schema import ModelConfig


@pytest.fixture(scope="session")
def model(yard_name):
    return Backbone.load(ModelConfig(name=yard_name))
