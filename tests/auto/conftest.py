import pytest

from ottad.backends.backbone import Backbone
from ottad.config.schema import ModelConfig
from tests import yard
from tests.support import cli, write_images


@pytest.fixture(scope="session")
def yard_name(tmp_path_factory):
    return yard.save_model(tmp_path_factory.mktemp("yard"))


@pytest.fixture(scope="session")
def model(yard_name):
    return Backbone.load(ModelConfig(name=yard_name))


@pytest.fixture(scope="session")
def calibrated(yard_name, tmp_path_factory):
    """Runs `ottad calibrate` on days that show these classes, once. Gives the file and what the command said."""
    done = {}

    def run(classes=(0, 1, 2)):
        if classes not in done:
            folder = write_images(tmp_path_factory.mktemp("days"), yard.day(192, seed=1, classes=classes)[0])
            out = folder / "site.safetensors"
            done[classes] = out, cli("calibrate", folder, "--model", yard_name, "--out", out)
        return done[classes]

    return run
