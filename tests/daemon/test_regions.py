"""Many views of one camera, and several models in one daemon."""

import json
import signal
import subprocess
from contextlib import ExitStack

import numpy as np
import pytest
from paho.mqtt.client import CallbackAPIVersion, Client
from playwright.sync_api import expect

from ottad.bus.messages import Change
from tests import yard
from tests.support import LABELS, cli, write_clip
from tools.rig.camera import MjpegCamera, free_port
from tools.rig.pictures import pictures, write_images

QUARTERS = [{"name": f"q{n}", "roi": [n % 2 / 2, n // 2 / 2, 0.5, 0.5]} for n in range(4)]
HALVES = [{"name": "left", "roi": [0, 0, 0.5, 1]}, {"name": "right", "roi": [0.5, 0, 0.5, 1]}]


def of_view(messages, view):
    return [message for message in messages if getattr(message, "view", None) == view]


def test_each_region_is_answered_as_the_same_crop_is_as_a_source(daemon, tmp_path):
    clip = write_clip(tmp_path / "a.avi", 30)
    alone = [region | {"uri": clip, "rotate": 90} for region in QUARTERS]
    stills = {"name": "stills", "uri": write_images(tmp_path / "stills", pictures(30, size=(64, 48))), "rotate": 90}
    sources = [{"name": "lot", "uri": clip, "rotate": 90, "regions": QUARTERS}, stills | {"regions": QUARTERS}, *alone]
    run = daemon({"sources": sources, "adapt": {"method": "source"}, "publish": {"change_frames": 2}})
    assert run.finish() == 0, run.log
    for name in (region["name"] for region in QUARTERS):
        for view in (f"lot/{name}", f"stills/{name}"):
            ours, theirs = of_view(run.messages, view), of_view(run.messages, name)
            assert [(m.topic, m.frame, m.seq) for m in ours] == [
                (f"{m.family}/{view}/", m.frame, m.seq) for m in theirs
            ]
            for one, other in zip(of_view(run.predictions(), view), of_view(run.predictions(), name), strict=True):
                assert (one.top[0].index, one.reliable, one.region) == (other.top[0].index, other.reliable, name)
                assert one.top[0].score == pytest.approx(other.top[0].score, abs=0.02)
    status = run.statuses()[-1].sources["lot"]
    assert (status.read, status.published, list(status.regions)) == (120, 120, ["q0", "q1", "q2", "q3"])


def side_by_side(left, right):
    return [np.hstack(pair) for pair in zip(left, right, strict=True)]


def test_one_connection_gives_each_region_its_own_health_sensor_and_card(daemon, yard_name, browser, program):
    vans, walkers = (yard.day(40, classes=(label,))[0] for label in (1, 2))
    port, listen, retained = free_port(), f"127.0.0.1:{free_port()}", {}
    with ExitStack() as stack:
        broker = stack.enter_context(
            subprocess.Popen([program("mosquitto"), "-p", str(port)], stderr=subprocess.DEVNULL)
        )
        stack.callback(broker.kill)
        camera = stack.enter_context(MjpegCamera(frames=side_by_side(vans, walkers)))
        sources = [{"name": "yard", "uri": camera.url, "regions": HALVES}]
        outputs = {"mqtt": {"host": "127.0.0.1", "port": port}, "http": {"listen": listen}}
        run = daemon({"model": {"name": yard_name}, "sources": sources, **outputs})
        run.until(lambda: len(changes := [m for m in run.messages if isinstance(m, Change)]) == 2 and changes)
        client = Client(CallbackAPIVersion.VERSION2)
        client.on_message = lambda _, __, message: retained.update({message.topic: message.payload.decode()})
        client.connect("127.0.0.1", port)
        client.subscribe("#")
        client.loop_start()
        stack.callback(client.loop_stop)

        def labels():
            return [
                json.loads(retained.get(f"ottad/yard/{side}/state", "{}")).get("label") for side in ("left", "right")
            ]

        run.until(lambda: labels() == ["van", "walker"])
        entity = json.loads(run.until(lambda: retained.get("homeassistant/sensor/ottad/yard_2f_left/config")))
        assert entity["state_topic"] == "ottad/yard/left/state"

        camera.show(side_by_side(vans, [frame * 0 for frame in walkers]))
        run.until(lambda: labels() == ["van", None])
        spells = run.until(lambda: run.events("unreliable"))
        assert not run.events("source_blind")
        assert [(event.source, event.region) for event in spells] == [("yard", "right")]
        assert "right unreliable: the frames show nothing" in run.ask("status").stdout

        page, complaints = browser.new_page(viewport={"width": 375, "height": 700}), []
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(json.loads(run.ask("status", "--json").stdout)["page"])
        expect(page.locator(".regions .badge")).to_have_text(["ok", "black"])
        expect(page.locator(".regions .unreliable")).to_have_text(["", "unreliable: the frames show nothing"])
        whole, right = page.locator(".overview img").bounding_box(), page.locator(".box").last.bounding_box()
        assert right["x"] - whole["x"] == pytest.approx(whole["width"] / 2, abs=1) == right["width"]
        assert page.evaluate("document.body.scrollWidth <= 375") and not complaints
        assert camera.connections == 1


def test_several_models_are_each_loaded_once_and_keep_their_own_states(daemon, toy, yard_name, tmp_path):
    frames = side_by_side(yard.day(200)[0], pictures(200))
    own = {"model": {"name": yard_name}}
    regions = [HALVES[0] | own, HALVES[1]]
    sources = [
        {"name": "a", "uri": write_images(tmp_path / "a", frames), "regions": regions},
        {"name": "b", "uri": write_images(tmp_path / "b", yard.day(200)[0])} | own,
        {"name": "waiting", "uri": "/dev/video999"},
    ]
    run = daemon({"sources": sources, "adapt": {"method": "tent"}, "watchdog": {"enabled": False}})
    run.until(lambda: len(run.predictions()) == 600)
    for view, labels in {"a/left": yard.LABELS, "a/right": LABELS, "b": yard.LABELS}.items():
        assert {top.label for each in of_view(run.predictions(), view) for top in each.top} == set(labels)
    assert run.log.count(" runs on ") == 2

    run.write(run.config | {"sources": [sources[0], sources[1] | {"model": {"name": toy}}, sources[2]]})
    run.process.send_signal(signal.SIGHUP)
    run.until(lambda: len(run.predictions()) == 800)
    assert run.predictions()[-1].top[0].label in LABELS and run.log.count(" runs on ") == 2
    assert run.stop() == 0 and len(list((run.folder / "state").glob("*.safetensors"))) == 3

    run.write(run.config | {"sources": sources})
    assert "No weights" not in cli("export", tmp_path / "out", "--config", run.file, "--source", "a/left")
    assert json.loads((tmp_path / "out" / "config.json").read_text())["label_names"] == yard.LABELS
    plan = cli("check", "--config", run.file)
    assert "2 regions" in plan and toy in plan and yard_name in plan
