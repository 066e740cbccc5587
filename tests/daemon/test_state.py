import random
import time

import pytest
import timm
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from ottad.backends.backbone import Backbone
from ottad.config.feeds import feeds_of
from ottad.config.loader import load_config
from ottad.daemon.engines import Engines
from ottad.engine.store import Store, owner
from ottad.export import saved_engine
from tests import forked
from tests.support import LABELS, cli, toy_model, write_clip
from tools.rig.camera import MjpegCamera
from tools.rig.pictures import pictures
from tools.rig.playing import configured, play

TENT = {"adapt": {"method": "tent", "lr": 0.003}}


def engines_in(folder, model=None, **settings):
    """They have opened the source `cam`. Also gives its engine, and the events so far."""
    events = []
    config = configured(**{"state__dir": str(folder), "adapt__method": "tent", "sources": ["cam.avi"]} | settings)
    feeds = feeds_of(config)
    model, engines = model or toy_model(), Engines(lambda kind, reason, _: events.append((kind, reason)))
    for feed in feeds:
        engines.open(feed, model)
    return engines, engines.of(feeds[0]), events


@pytest.fixture
def saved(tmp_path):
    engines, engine, _ = engines_in(tmp_path)
    play(engine, pictures(160))
    engines.save()
    return tmp_path / "cam.safetensors"


def test_a_restart_resumes_and_an_export_loads_in_plain_timm(daemon, tmp_path):
    config = {"sources": [write_clip(tmp_path / "a.avi", 200)], "adapt": {"method": "tent", "lr": 0.001}}
    assert daemon(config).finish() == 0
    second = daemon(config)
    assert second.finish() == 0 and max(each.model_version for each in second.predictions()[:16]) > 4

    cli("export", tmp_path / "out", "--config", second.file)
    settings = load_config(second.file, {"model.device": "cpu"})
    model = Backbone.load(settings.model)
    x, exported = model.to_images(pictures(8)), timm.create_model(f"local-dir:{tmp_path}/out", pretrained=True).eval()
    adapted = saved_engine(settings, "a").adapter.logits(x)
    assert torch.allclose(exported(2 * x - 1), adapted, atol=1e-4) and not torch.allclose(
        model(x).logits, adapted, atol=1e-2
    )
    assert exported.pretrained_cfg["label_names"] == LABELS


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-20] ^= 1
    path.write_bytes(data)


def newer_format(path):
    with safe_open(path, "pt") as file:
        header = file.metadata() | {"version": "2"}
    save_file({}, path, header)


@pytest.mark.parametrize(
    ("harm", "how", "said"),
    [
        (flip_a_bit, {}, "checksum"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), {}, "damaged"),
        (lambda path: path.write_bytes(b""), {}, "damaged"),
        (newer_format, {}, "version 1"),
        (None, {"adapt__method": "eta"}, "different method"),
        (None, {"adapt__trainable": "all"}, "different config"),
        (None, {"model": "other"}, "different model"),
    ],
)
def test_unusable_state_is_set_aside_whole_and_not_loaded(saved, harm, how, said):
    if harm:
        harm(saved)
    content = saved.read_bytes()
    _, engine, events = engines_in(saved.parent, **({"model": toy_model("group")} if "model" in how else how))
    assert events[0][0] == "state_set_aside" and said in events[0][1]
    assert engine.adapter.student.distance() == 0
    assert [file.read_bytes() for file in saved.parent.glob("*set-aside*")] == [content]


def test_a_rollback_is_saved_too_and_unchanged_state_is_not_rewritten(saved):
    engines, engine, events = engines_in(saved.parent)
    before = saved.stat().st_ino
    engines.save()
    assert events[0][0] == "state_resumed" and saved.stat().st_ino == before
    engine.rollback()
    engines.save()
    assert engines_in(saved.parent)[1].adapter.student.distance() == 0


def test_sources_have_states_of_their_own_unless_they_share(tmp_path):
    for per_source in (True, False):
        engines, *_ = engines_in(tmp_path, adapt__per_source=per_source, sources=["cam.avi", "other.avi"])
        assert len(engines.all()) == (2 if per_source else 1)


def test_a_full_disk_does_not_stop_predictions(daemon, short_path):
    with MjpegCamera(fps=60) as camera:
        (short_path / "state").mkdir()
        (short_path / "state" / ".cam0.safetensors.partial").symlink_to("/dev/full")
        run = daemon({"sources": [camera.url], "state": {"save_every_s": 0.5}} | TENT)
        assert "No space left" in run.until(lambda: run.events("state_not_saved"))[0].reason
        seen = len(run.predictions())
        run.until(lambda: len(run.predictions()) > seen and (short_path / "state" / "cam0.safetensors").exists())


def test_state_is_whole_after_100_kills_while_saving(tmp_path):
    context, moments, caught_writing = forked.context(), random.Random(0), 0
    for _ in range(100):
        ours, theirs = context.Pipe()
        saver = context.Process(target=forked.save_for_ever, args=(tmp_path, theirs))
        saver.start()
        assert ours.poll(120)
        time.sleep(moments.uniform(0, 0.01))
        saver.kill(), saver.join()
        caught_writing += (tmp_path / ".cam.safetensors.partial").exists()
        state = Store(tmp_path, {}).load("cam")
        assert (state["weights"] == state["step"]).all()
    assert caught_writing > 0


def test_unnamed_cameras_that_swap_places_do_not_swap_states(tmp_path):
    door, yard = "rtsp://u:old@nvr.example/1", "rtsp://u:old@nvr.example/2"
    engines, engine, _ = engines_in(tmp_path, sources=[door, yard])
    play(engine, pictures(160))
    engines.save()
    assert engines_in(tmp_path, sources=[door.replace("old", "new"), yard])[1].adapter.student.distance() > 0
    assert engines_in(tmp_path, sources=[yard, door])[1].adapter.student.distance() == 0


def test_files_of_one_name_that_swap_places_do_not_swap_states(tmp_path):
    engines, engine, _ = engines_in(tmp_path, sources=["door/a.avi", "yard/a.avi"])
    play(engine, pictures(160))
    engines.save()
    assert engines_in(tmp_path, sources=["door/a.avi", "yard/a.avi"])[1].adapter.student.distance() > 0
    assert engines_in(tmp_path, sources=["yard/a.avi", "door/a.avi"])[1].adapter.student.distance() == 0


def test_new_defaults_apply_to_a_saved_state(tmp_path, monkeypatch):
    engines, engine, _ = engines_in(tmp_path, adapt__method="i-contrastive", watchdog__enabled=False)
    play(engine, pictures(96))
    engines.save()
    monkeypatch.setattr(type(engine.adapter), "queue", 24)
    _, engine, events = engines_in(tmp_path, adapt__method="i-contrastive", watchdog__enabled=False)
    assert events[0][0] == "state_resumed" and engine.adapter.queue == len(engine.adapter.keys) == 24
    play(engine, pictures(16))
    assert len(engine.adapter.keys) == 24


def test_a_rollback_outlasts_a_power_cut(daemon, short_path):
    """The saved weights turn out to be wrong, and the daemon is killed long before its next save is due."""
    _, engine, _ = engines_in(
        folder := short_path / "state", toy_model(classes=3), sources=[{"name": "cam", "uri": "0"}]
    )
    for parameter in engine.adapter.student.parameters:
        parameter.data.neg_()
    folder.mkdir()
    (store := Store(folder, owner(engine.model, engine.adapter.config))).save("cam", engine.adapter.state_dict())
    before = store.path("cam").stat().st_ino
    with MjpegCamera() as camera:
        run = daemon({"sources": [{"name": "cam", "uri": camera.url}], "adapt": {"method": "tent"}})
        run.until(lambda: run.events("state_resumed") and run.events("rollback"))
        run.until(lambda: store.path("cam").stat().st_ino != before, 5)
        run.process.kill()
    assert engines_in(folder, toy_model(classes=3))[1].adapter.student.distance() < 0.1
