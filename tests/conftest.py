import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("OMP_NUM_THREADS", "1")  # test files run side by side

from tests import support, yard
from tests.forked import Forked
from tools.rig.daemon import Daemon
from tools.rig.pictures import Photos, write_images
from tools.rig.playing import VIT

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")
LONG_FILES = {"test_correcting", "test_every_method", "test_reference", "test_docs", "test_train", "test_commands"}


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that skips, unless it needs other hardware")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that mostly wait take turns on one worker. Other files are shared out, long ones first."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group("waiting" if waits(item) else item.path.stem))
    items.sort(key=lambda item: (not waits(item), item.path.stem not in LONG_FILES))


def waits(item):
    return item.path.parent.name in ("daemon", "bus")


def pytest_runtest_setup(item):
    """Computing gives way to the tests that have deadlines."""
    if os.environ.get("PYTEST_XDIST_WORKER") and not waits(item):
        os.nice(max(10 - os.nice(0), 0))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips") and not item.get_closest_marker("hardware"):
        report.outcome = "failed"
    if support.PASSWORD_CORE in report.capstdout + report.capstderr + report.caplog:
        report.outcome, report.longrepr = "failed", "the made-up password is in this test's output"
    return report


@pytest.fixture(autouse=True)
def _own_directories(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("CACHE_DIRECTORY", str(tmp_path / "cache"))
    for name in ("XDG_RUNTIME_DIR", "RUNTIME_DIRECTORY", "STATE_DIRECTORY", "NOTIFY_SOCKET", "JOURNAL_STREAM"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def short_path():
    """For sockets, whose paths can't be as long as pytest's."""
    with tempfile.TemporaryDirectory(prefix="ottad-") as name:
        yield Path(name)


@pytest.fixture(scope="session")
def shared():
    folder = support.ROOT.parent / "shared"
    if not folder.is_dir():
        pytest.skip("needs the reference data in ../shared")
    return folder


@pytest.fixture(scope="session")
def program():
    def find(name):
        return shutil.which(name) or shutil.which(name, path="/usr/sbin") or pytest.skip(f"needs the program {name}")

    return find


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """The name of a small random ViT with three labels."""
    return support.save_toy(tmp_path_factory.mktemp("toy"))


@pytest.fixture
def daemon(short_path, toy):
    """Starts `ottad run` with the given config, on the toy model unless it names another."""
    started = []

    def start(config, **how):
        started.append(Daemon(short_path, {"model": {"name": toy}} | config, **{"launch": Forked} | how))
        return started[-1]

    yield start
    for each in started:
        each.close()
        assert support.PASSWORD_CORE not in each.log + repr(each.messages)


@pytest.fixture(scope="session")
def vit():
    from ottad.backends.backbone import Backbone
    from ottad.config.schema import ModelConfig
    from ottad.model.runtime import tune_allocator

    tune_allocator(tight_memory=False)
    return Backbone.load(ModelConfig(name=VIT))


@pytest.fixture(scope="session")
def photos(shared):
    return Photos(shared / "data" / "photos")


@pytest.fixture(scope="session")
def calibration(vit, shared, tmp_path_factory):
    from ottad.calibrate import calibrate

    path = tmp_path_factory.mktemp("calibration") / "site.safetensors"
    path.write_bytes(calibrate(vit, shared / "data" / "calibration").to_bytes(vit))
    return str(path)


@pytest.fixture(scope="session")
def browser(program):
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=quiet)


@pytest.fixture(scope="session")
def yard_name(tmp_path_factory):
    return yard.save_model(tmp_path_factory.mktemp("yard"))


@pytest.fixture(scope="session")
def calibrated(yard_name, tmp_path_factory):
    """Runs `ottad calibrate` on days that show these classes, once. Gives the file and what the command said."""
    done = {}

    def run(classes=(0, 1, 2)):
        if classes not in done:
            folder = write_images(tmp_path_factory.mktemp("days"), yard.day(192, seed=1, classes=classes)[0])
            out = folder / "site.safetensors"
            done[classes] = out, support.cli("calibrate", folder, "--model", yard_name, "--out", out)
        return done[classes]

    return run
