import json
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, suppress

import pytest
from paho.mqtt.client import CallbackAPIVersion, Client

from tests import yard
from tests.support import LABELS, PASSWORD
from tools.rig.camera import MjpegCamera, free_port
from tools.rig.daemon import until
from tools.rig.pictures import pictures

STILL = [pictures(1)[0] // 2 * 2 + bit for bit in (0, 1)]


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def listen(port, stack):
    """The last payload on each topic."""
    retained = {}
    client = Client(CallbackAPIVersion.VERSION2)
    client.username_pw_set("me", PASSWORD)
    client.on_connect = lambda *_: client.subscribe("#")
    client.on_message = lambda _, __, message: retained.update({message.topic: message.payload.decode()})
    client.connect_async("127.0.0.1", port)
    client.loop_start()
    stack.callback(client.loop_stop)
    return retained


def label(retained, view="door"):
    return json.loads(retained.get(f"ottad/{view}/state") or "{}").get("label")


@pytest.fixture
def broker(program, stack):
    port = free_port()
    process = stack.enter_context(subprocess.Popen([program("mosquitto"), "-p", str(port)], stderr=subprocess.DEVNULL))
    stack.callback(process.kill)
    return port


class Link:
    """Between ottad and the broker. When it is cut, only ottad is told."""

    def __init__(self, broker, stack):
        self._listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.port, self.pairs, self.passing = self._listener.getsockname()[1], [], True
        threading.Thread(target=self._accept, args=[broker, stack], daemon=True).start()

    def _accept(self, broker, stack):
        with suppress(OSError):
            while True:
                pair = self._listener.accept()[0], socket.create_connection(("127.0.0.1", broker))
                self.pairs.append([*map(stack.enter_context, pair)])
                for ends in (pair, pair[::-1]):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                if self.passing:
                    sink.sendall(data)


def test_mqtt_with_a_late_broker(daemon, program, stack, tmp_path, short_path, monkeypatch):
    port = free_port()
    short_path.chmod(0o755)  # as root, Mosquitto changes to a user of its own
    subprocess.run([program("mosquitto_passwd"), "-c", "-b", short_path / "users", "me", PASSWORD], check=True)
    (short_path / "users").chmod(0o644)
    (conf := tmp_path / "m.conf").write_text(f"listener {port} 127.0.0.1\npassword_file {short_path}/users\n")
    monkeypatch.setenv("BROKER", PASSWORD)
    camera = stack.enter_context(MjpegCamera(frames=STILL))
    mqtt = {"host": "127.0.0.1", "port": port, "username": "me", "password_env": "BROKER"}
    run = daemon({"sources": [{"name": "door", "uri": camera.url}], "mqtt": mqtt})
    run.until(lambda: len(run.predictions()) > 10)

    broker = stack.enter_context(subprocess.Popen([program("mosquitto"), "-c", conf], stderr=subprocess.DEVNULL))
    stack.callback(broker.kill)
    retained = listen(port, stack)

    entity = json.loads(run.until(lambda: retained.get("homeassistant/sensor/ottad/door/config")))
    assert run.until(lambda: label(retained)) in LABELS

    camera.show([pictures(1)[0] * 0])
    run.until(lambda: json.loads(retained[entity["state_topic"]])["label"] is None)
    camera.show(STILL)
    run.until(lambda: json.loads(retained[entity["state_topic"]])["label"] in LABELS)

    def availability():
        return [retained.get(each["topic"]) for each in entity["availability"]]

    run.until(lambda: availability() == ["online", "online"])
    camera.show([STILL[0] * 0])
    run.until(lambda: availability() == ["online", "offline"] and "ottad/event/source_blind" in retained, 10)
    camera.show(STILL)
    run.until(lambda: availability() == ["online", "online"] and label(retained))
    camera.stop()
    run.until(lambda: availability() == ["online", "offline"] and "ottad/event/source_lost" in retained)
    assert label(retained) is None
    run.process.kill()
    until(lambda: availability() == ["offline", "offline"])


def test_after_a_half_open_link_the_broker_has_the_current_label_and_no_late_will(daemon, yard_name, broker, stack):
    retained, link = listen(broker, stack), Link(broker, stack)
    camera = stack.enter_context(MjpegCamera(frames=yard.day(16, classes=(0,))[0]))
    mqtt = {"host": "127.0.0.1", "port": link.port}
    run = daemon({"model": {"name": yard_name}, "sources": [{"name": "door", "uri": camera.url}], "mqtt": mqtt})

    def show(number):
        camera.show(yard.day(16, classes=(number,))[0])
        run.until(lambda: [each.top[0].index for each in run.predictions()[-8:]] == [number] * 8)

    run.until(lambda: label(retained) == "empty")
    link.passing = False
    show(1)
    ours, brokers = link.pairs[0]
    ours.shutdown(socket.SHUT_RDWR)
    link.passing = True
    show(2)
    run.until(lambda: len(link.pairs) > 1 and label(retained) == "walker")
    with suppress(OSError):
        brokers.shutdown(socket.SHUT_RDWR)
    time.sleep(1)
    assert (label(retained), retained["ottad/availability"]) == ("walker", "online")


def test_a_renamed_source_leaves_no_sensor_and_a_restart_no_old_label(daemon, broker, stack):
    retained = listen(broker, stack)
    camera = stack.enter_context(MjpegCamera(frames=STILL))
    mqtt = {"mqtt": {"host": "127.0.0.1", "port": broker}}
    run = daemon({"sources": [{"name": name, "uri": camera.url} for name in ("door", "yard")]} | mqtt)
    run.until(lambda: label(retained) and label(retained, "yard"))
    assert run.stop() == 0
    run = daemon({"sources": [{"name": "gate", "uri": camera.url}, {"name": "yard", "uri": "/dev/video999"}]} | mqtt)
    run.until(
        lambda: label(retained, "gate") and not any(text for topic, text in [*retained.items()] if "/door/" in topic),
        20,
    )
    assert label(retained, "yard") is None and retained["homeassistant/sensor/ottad/yard/config"]
