"""Sources of single pictures: snapshot URLs, watched folders and pushes."""

import base64
import os
import signal

import pytest
import zmq

from ottad.stream import uploads
from ottad.stream.images import BadMediaError
from tests.support import PASSWORD
from tools.rig.pictures import pictures, write_images
from tools.rig.snapshots import SnapshotCamera, encoded

JPEGS = [*map(encoded, pictures(12, size=(96, 64)))]


@pytest.mark.parametrize("kind", [".jpg", ".png"])
def test_a_snapshot_url_is_polled_at_its_rate_and_lost_only_when_it_keeps_failing(daemon, monkeypatch, kind):
    monkeypatch.setenv("CAMERA_PASSWORD", PASSWORD)
    good = [encoded(frame, kind) for frame in pictures(8, size=(96, 64))]
    login = "Basic " + base64.b64encode(f"me:{PASSWORD}".encode()).decode()
    with SnapshotCamera([*good[:4], 503, *good[4:], good[0][:300]], login) as camera:
        source = {"uri": camera.url.replace("//", "//me@"), "password_env": "CAMERA_PASSWORD"}
        run = daemon({"sources": [source | {"max_fps": 10, "timeout_s": 2}]})
        run.until(lambda: len(run.predictions()) >= 18)
        assert not run.events("source_lost") and [p.frame for p in run.predictions()[:18]] == [*range(18)]
        assert (len(camera.asked) - 2) / (camera.asked[-1] - camera.asked[0]) <= 10
        camera.replies = [503]
        run.until(lambda: run.events("source_lost"))
        camera.replies = good
        run.until(lambda: run.events("source_restored"))
    assert len(run.events("source_lost")) == 1


def test_images_carry_their_names(daemon, tmp_path):
    write_images(tmp_path / "in" / "monday", pictures(3))
    (tmp_path / "in" / "monday" / "1.png").write_text("cut")
    run = daemon(
        {"sources": [{"name": "a", "uri": tmp_path / "in"}, {"name": "b", "uri": tmp_path / "in/monday/2.png"}]}
    )
    assert run.finish() == 0
    assert [(p.frame, p.file) for p in run.predictions("a")] == [(0, "monday/0.png"), (2, "monday/2.png")]
    assert [p.file for p in run.predictions("b")] == ["2.png"]


def test_each_upload_is_answered_once_and_whole_across_a_reload_and_a_restart(daemon, tmp_path):
    (folder := tmp_path / "ftp").mkdir()
    regions = [{"name": "left", "roi": [0, 0, 0.5, 1]}, {"name": "right", "roi": [0.5, 0, 0.5, 1]}]
    config = {"sources": [{"name": "door", "uri": folder, "watch": True, "regions": regions}]}

    def files(run):
        return [each.file for each in run.predictions() if each.region == "right"]

    run = daemon(config)
    (folder / "slow.jpg").write_bytes(JPEGS[0][:-200])
    (folder / "day").mkdir()
    (folder / "day" / "a.JPG").write_bytes(JPEGS[1])
    run.until(lambda: files(run))
    config["sources"][0]["timeout_s"] = 9
    run.write(config)
    run.process.send_signal(signal.SIGHUP)
    run.until(lambda: run.events("reloaded"))
    (folder / "slow.jpg").write_bytes(JPEGS[0])
    run.until(lambda: len(files(run)) >= 2)
    assert run.stop() == 0 and files(run) == ["day/a.JPG", "slow.jpg"] and not run.statuses()[-1].drops

    (folder / "slow.jpg").write_bytes(JPEGS[2])
    run = daemon(config)
    run.until(lambda: files(run))
    assert run.stop() == 0 and files(run) == ["slow.jpg"]


def test_a_touched_moved_or_unmounted_upload_is_not_new_and_a_bad_one_is_told_once(tmp_path, monkeypatch):
    monkeypatch.setattr(uploads, "_SETTLED_S", 0)
    (folder := tmp_path / "ftp").mkdir()

    def taken():
        found = [*(watched := uploads.Uploads(folder, tmp_path / "ledger")).ready()]
        for each in found:
            watched.answered(each.name)
        return {each.name: isinstance(each.pixels, BadMediaError) for each in found}

    odd = os.fsdecode(b"caf\xe9.jpg")
    for name, data in {
        "a.jpg": JPEGS[0],
        odd: JPEGS[1],
        "bad.jpg": b"x",
        ".b.jpg": JPEGS[2],
        "c.jpg.part": b"",
    }.items():
        (folder / name).write_bytes(data)
    (folder / "link.jpg").symlink_to(folder / "a.jpg")
    assert taken() == {"a.jpg": False, odd: False}
    monkeypatch.setattr(uploads, "_GIVE_UP_S", 0)
    assert taken() == {"bad.jpg": True}
    os.utime(folder / odd, (1, 1))
    (folder / "a.jpg").rename(folder / "old.jpg")
    assert taken() == {}
    folder.rename(tmp_path / "away")
    folder.mkdir()
    assert taken() == {}
    (tmp_path / "away").replace(folder)
    assert taken() == {}


def test_every_push_gets_an_answer_or_a_refusal_with_its_tag(daemon, short_path):
    run = daemon({"sources": [{"name": "crops", "uri": (endpoint := f"ipc://{short_path}/in")}]})
    bad = {"two parts": [JPEGS[0]], "cut": [b"c", JPEGS[0][:300]], "16 MB": [b"big", bytes(17_000_000)]}
    bad["UTF-8"] = [b"\xff", JPEGS[0]]
    with zmq.Context.instance().socket(zmq.PUSH) as socket:
        socket.connect(endpoint)
        for parts in [*bad.values(), *([f"car {n}/é".encode(), JPEGS[n // 20]] for n in range(200))]:
            socket.send_multipart(parts)
        run.until(lambda: len(run.predictions()) == 200)
    assert [p.tag for p in run.predictions()] == [f"car {n}/é" for n in range(200)]
    assert not any(p.reused or p.health == "frozen" for p in run.predictions())
    refusals = run.events("push_refused")
    assert [each.tag for each in refusals] == [None, "c", "big", "\\xff"]
    assert all(cause in each.reason for cause, each in zip(bad, refusals, strict=True))
