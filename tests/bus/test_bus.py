import json
import stat
import subprocess
from contextlib import ExitStack

import pytest
import zmq
from hypothesis import given
from hypothesis import strategies as st
from paho.mqtt.client import CallbackAPIVersion, Client

from ottad import Event, Gap, Prediction, Subscriber
from ottad.bus import control
from ottad.bus.changes import ChangeDetector
from ottad.bus.publisher import Publisher
from ottad.config.schema import PublishConfig
from tests.support import LABELS, PASSWORD, cli
from tools.rig.camera import MjpegCamera, free_port
from tools.rig.daemon import until
from tools.rig.pictures import pictures


def prediction(index=0, source="cam", frame=0, health="ok", **more):
    top = [{"index": index, "label": str(index), "score": 1}]
    return Prediction(
        source=source, frame=frame, captured_at=0, latency_ms=0, top=top, model_version=0, health=health, **more
    )


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def test_a_topic_does_not_match_a_longer_name(stack, short_path):
    publisher = Publisher(PublishConfig(endpoint=(endpoint := f"ipc://{short_path}/out")), stack)
    subscriber = stack.enter_context(Subscriber(endpoint, "prediction/cam1", timeout_s=0.5))
    until(publisher.has_been_heard)
    for source in ("cam10", "cam1"):
        publisher.send(prediction(source=source))
    assert [message.source for message in subscriber] == ["cam1"]


def test_a_slow_subscriber_is_told_exactly_what_it_lost(stack, short_path):
    publisher = Publisher(PublishConfig(endpoint=(endpoint := f"ipc://{short_path}/out")), stack)
    subscriber = stack.enter_context(Subscriber(endpoint, timeout_s=1))
    until(publisher.has_been_heard)
    for _ in range(30_000):
        publisher.send(prediction())
    heard = list(subscriber)
    publisher.send(prediction())
    heard += subscriber
    missed = [message.missed for message in heard if isinstance(message, Gap)]
    assert missed and len(heard) - len(missed) + sum(missed) == 30_001


def test_only_a_listed_key_hears_anything(stack, tmp_path):
    for name, folder in [("server", ""), ("friend", "clients"), ("stranger", "")]:
        cli("keys", name, "--dir", tmp_path / folder)
    assert stat.S_IMODE((tmp_path / "server.key_secret").stat().st_mode) == 0o600
    curve = {"secret_key": tmp_path / "server.key_secret", "clients": tmp_path / "clients"}
    publisher = Publisher(PublishConfig(endpoint=(endpoint := f"tcp://127.0.0.1:{free_port()}"), curve=curve), stack)

    def hears(secret):
        keys = {"server_key": tmp_path / "server.key", "secret_key": tmp_path / secret} if secret else {}
        with Subscriber(endpoint, timeout_s=0.05, **keys) as subscriber:
            for _ in range(30):
                publisher.send(Event(at=0, kind="k", reason="r"))
                if list(subscriber):
                    return True
        return False

    assert [hears(secret) for secret in ("stranger.key_secret", None, "clients/friend.key_secret")] == [
        False,
        False,
        True,
    ]


def test_a_change_needs_a_class_that_stays():
    detector = ChangeDetector(frames=3)
    said = [
        prediction(int(c), frame=n) if c.isdigit() else prediction(2, reliable=False)
        for n, c in enumerate("0001100001x11111")
    ]
    changes = list(filter(None, map(detector.observe, said)))
    assert [(c.previous and c.previous.index, c.current.index, c.frame) for c in changes] == [(None, 0, 0), (0, 1, 9)]


REQUESTS = st.dictionaries(
    st.sampled_from(["command", "source", "x"]), st.sampled_from(["freeze", "halt", None, 1, []])
)


@given(
    st.lists(
        st.binary(max_size=30) | REQUESTS.map(lambda request: json.dumps(request).encode()), min_size=1, max_size=2
    )
)
def test_any_control_message_gets_a_reply_and_only_a_valid_one_is_obeyed(parts):
    obeyed = []
    reply = json.loads(control.respond(parts, lambda request: obeyed.append(request.command)))
    assert ("result" in reply, obeyed) in [(True, ["freeze"]), (False, [])]


def test_an_oversized_control_message_is_dropped_and_the_next_is_served(stack, short_path):
    control.ControlServer(endpoint := f"ipc://{short_path}/c", stack).handle = lambda request: {"did": request.command}
    with zmq.Context() as context, context.socket(zmq.REQ) as socket:
        socket.linger = 0
        socket.connect(endpoint)
        socket.send(b" " * 5000 + b'{"command": "freeze"}')
        assert not socket.poll(300)
    assert control.ask(endpoint, control.Request(command="status")) == {"did": "status"}


def test_mqtt_with_a_late_broker(daemon, program, stack, tmp_path, short_path, monkeypatch):
    port, retained = free_port(), {}
    short_path.chmod(0o755)  # as root, Mosquitto changes to a user of its own
    subprocess.run([program("mosquitto_passwd"), "-c", "-b", short_path / "users", "me", PASSWORD], check=True)
    (short_path / "users").chmod(0o644)
    (conf := tmp_path / "m.conf").write_text(f"listener {port} 127.0.0.1\npassword_file {short_path}/users\n")
    monkeypatch.setenv("BROKER", PASSWORD)
    camera = stack.enter_context(MjpegCamera(frames=pictures(1)))
    mqtt = {"host": "127.0.0.1", "port": port, "username": "me", "password_env": "BROKER"}
    run = daemon({"sources": [{"name": "door", "uri": camera.url}], "mqtt": mqtt})
    run.until(lambda: len(run.predictions()) > 10)

    broker = stack.enter_context(subprocess.Popen([program("mosquitto"), "-c", conf], stderr=subprocess.DEVNULL))
    stack.callback(broker.kill)
    client = Client(CallbackAPIVersion.VERSION2)
    client.username_pw_set("me", PASSWORD)
    client.on_connect = lambda *_: client.subscribe("#")
    client.on_message = lambda _, __, message: retained.update({message.topic: message.payload.decode()})
    client.connect_async("127.0.0.1", port)
    client.loop_start()
    stack.callback(client.loop_stop)

    entity = json.loads(run.until(lambda: retained.get("homeassistant/sensor/ottad/door/config")))
    assert json.loads(run.until(lambda: retained.get(entity["state_topic"])))["label"] in LABELS

    camera.show([pictures(1)[0] * 0])
    run.until(lambda: json.loads(retained[entity["state_topic"]])["label"] is None)
    camera.show(pictures(1))
    run.until(lambda: json.loads(retained[entity["state_topic"]])["label"] in LABELS)

    def availability():
        return [retained.get(each["topic"]) for each in entity["availability"]]

    run.until(lambda: availability() == ["online", "online"])
    camera.stop()
    run.until(lambda: availability() == ["online", "offline"] and "ottad/event/source_lost" in retained)
    run.process.kill()
    until(lambda: availability() == ["offline", "offline"])
