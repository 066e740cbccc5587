import json
import stat
import time
from contextlib import ExitStack

import pytest
import zmq
from hypothesis import given
from hypothesis import strategies as st

from ottad import Event, Gap, Prediction, Subscriber
from ottad.bus import control
from ottad.bus.changes import ChangeDetector
from ottad.bus.publisher import Publisher
from ottad.config.schema import PublishConfig
from tests.support import cli, write_clip
from tools.rig.camera import free_port
from tools.rig.daemon import spawn, until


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


def test_a_slow_subscriber_can_have_only_the_newest_of_each_view_and_every_event(stack, short_path):
    publisher = Publisher(PublishConfig(endpoint=(endpoint := f"ipc://{short_path}/out")), stack)
    subscriber = stack.enter_context(Subscriber(endpoint, timeout_s=0.5, newest=True))
    until(publisher.has_been_heard)
    for frame in range(3000):
        publisher.send(prediction(source="rare" if frame == 5 else "busy", frame=frame))
    for reason in "ab":
        publisher.send(Event(at=0, kind="rollback", reason=reason))
    until(lambda: len(subscriber._newest._waiting) == 4)
    assert [getattr(each, "frame", None) or each.reason for each in subscriber] == [2999, 5, "a", "b"]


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


def test_a_class_that_has_gone_is_not_kept_while_others_take_turns():
    detector = ChangeDetector(frames=3)
    changes = filter(None, (detector.observe(prediction(int(c), frame=n)) for n, c in enumerate("0001211212121212")))
    assert [(change.current.index, change.frame) for change in changes] == [(0, 0), (1, 3)]


def test_a_subscriber_that_pauses_under_a_backlog_keeps_it(stack):
    publisher = Publisher(PublishConfig(endpoint=(endpoint := f"tcp://127.0.0.1:{free_port()}")), stack)
    subscriber = stack.enter_context(Subscriber(endpoint, timeout_s=1))
    until(publisher.has_been_heard)
    for frame in range(8000):
        publisher.send(prediction(frame=frame))
    time.sleep(40)  # longer than a half-open link is given
    assert [message.frame for message in subscriber] == list(range(8000))


def test_a_subscriber_that_was_there_first_gets_the_first_prediction(daemon, tmp_path):
    endpoint = f"tcp://127.0.0.1:{free_port()}"
    with Subscriber(endpoint, "prediction", timeout_s=0.5) as subscriber:
        publish = {"endpoint": endpoint, "wait_for_subscriber": False}
        assert daemon({"sources": [write_clip(tmp_path / "a.avi", 40)], "publish": publish}, launch=spawn).finish() == 0
        assert [message.frame for message in subscriber] == list(range(40))
