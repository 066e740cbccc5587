"""Class changes, events and availability over MQTT, with Home Assistant's discovery."""

import hashlib
import json
import logging
import re
import socket
import threading
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ottad.bus.messages import Change, Event, Message, Status
from ottad.config import uris
from ottad.config.schema import MAX_VIEWS, MqttConfig
from ottad.errors import UsageError
from ottad.views import view_name

# Home Assistant shows a null label as unknown.
_UNKNOWN: dict[str, Any] = dict.fromkeys(("index", "label", "score", "frame", "captured_at"))
log = logging.getLogger(__name__)


def check(config: MqttConfig, *, with_password: bool = True) -> str | None:
    """The password, once it is known that MQTT can be used."""
    if not find_spec("paho"):
        raise UsageError("`mqtt` needs paho-mqtt: pip install paho-mqtt")
    return uris.read_password("mqtt", config.password_env, config.password_credential) if with_password else None


class MqttOutput:
    """Retained topics are kept here too and sent again on each connection, so the broker may be late or restart.

    They go at QoS 0: paho would send older ones again after a reconnection, on top of the current ones.
    """

    def __init__(self, config: MqttConfig, state_dir: Path, stack: ExitStack) -> None:
        password = check(config)
        from paho.mqtt.client import Client
        from paho.mqtt.enums import CallbackAPIVersion

        self._config, self._lock = config, threading.RLock()
        self._availability = f"{config.prefix}/availability"
        self._retained = {self._availability: "online"}
        self._views: set[str] = set()
        self._found: dict[str, bytes] = {}  # discoveries that the broker had, by topic
        self._states: dict[str, Change | None] = {}
        self._complained = False
        # With a fixed name, a new connection ends a half-open one, whose will would otherwise land later.
        name = hashlib.sha256(ascii((socket.gethostname(), state_dir.absolute(), config.prefix)).encode()).hexdigest()
        self._client = client = Client(CallbackAPIVersion.VERSION2, f"ottad{name[:18]}")
        client.username_pw_set(config.username, password)
        if config.tls:
            client.tls_set()
        client.will_set(self._availability, "offline", qos=1, retain=True)
        client.max_queued_messages_set(4 * MAX_VIEWS)
        client.reconnect_delay_set(1, 15)
        client.on_connect, client.on_message = self._connected, self._heard
        client.on_connect_fail = lambda *_: self._complain("it can't be reached")
        client.connect_async(config.host, config.port, keepalive=30)
        client.loop_start()
        stack.callback(self._close)

    def send(self, message: Message) -> None:
        if isinstance(message, Event) and self._client.is_connected():
            self._client.publish(f"{self._config.prefix}/event/{message.kind}", message.model_dump_json(), qos=1)
        elif isinstance(message, Status):
            with self._lock:
                self._announce(message)

    def show(self, view: str, change: Change | None) -> None:
        """What the view's sensor is to say. None is unknown."""
        with self._lock:
            if view in self._states and self._states[view] is change:
                return
            self._states[view], state = change, _UNKNOWN
            if change:
                state = change.current.model_dump() | {"frame": change.frame, "captured_at": change.captured_at}
            if change and change.active is not None:
                state |= {"label": ", ".join(change.active) or change.current.label, "active": change.active}
            self._retain(f"{self._config.prefix}/{view}/state", json.dumps(state))

    def _announce(self, status: Status) -> None:
        """A sensor for each view, available while its source runs and sees."""
        views = {view_name(name, region) for name, each in status.sources.items() for region in each.regions or [""]}
        for view in self._views - views:
            self._states.pop(view, None)
            self._remove(self._discovery_topic(view), self._discovery(view), status)
        for view in views - self._views:
            self.show(view, self._states.get(view))  # or the broker would keep the last run's
            self._retain(self._discovery_topic(view), self._discovery(view))
        self._views, found, self._found = views, self._found, {}
        for topic in found.keys() - set(map(self._discovery_topic, views if found else ())):
            self._remove(topic, found[topic], status)
        for name, source in status.sources.items():
            available = source.state == "running" and not source.blind
            self._retain(self._availability_of(name), "online" if available else "offline")

    def _remove(self, topic: str, discovery: str | bytes, status: Status) -> None:
        """A sensor, and the topics that it leaves behind."""
        with suppress(ValueError, LookupError, TypeError):
            entity = json.loads(discovery)
            if entity["device"]["model"] == "ottad":
                left = {topic, entity["state_topic"], entity["availability"][1]["topic"]}
                for each in left - set(map(self._availability_of, status.sources)):
                    self._retain(each, "")

    def _availability_of(self, source: str) -> str:
        return f"{self._config.prefix}/{source}/availability"

    def _discovery_topic(self, view: str) -> str:
        return f"{self._config.discovery_prefix}/sensor/{_identifier(self._config.prefix)}/{_identifier(view)}/config"

    def _discovery(self, view: str) -> str:
        prefix, node, source = self._config.prefix, _identifier(self._config.prefix), view.partition("/")[0]
        entity = {
            "name": view.replace("/", " "),
            "unique_id": f"{node}_{_identifier(view)}",
            "state_topic": f"{prefix}/{view}/state",
            "value_template": "{{ value_json.label }}",
            "json_attributes_topic": f"{prefix}/{view}/state",
            "availability": [{"topic": self._availability}, {"topic": self._availability_of(source)}],
            "availability_mode": "all",
            "device": {"identifiers": [node], "name": prefix, "model": "ottad"},
        }
        return json.dumps(entity)

    def _retain(self, topic: str, payload: str) -> None:
        with self._lock:
            if self._retained.get(topic) != payload:
                self._retained[topic] = payload
                if self._client.is_connected():
                    self._client.publish(topic, payload, retain=True)

    def _connected(self, client: Any, _: Any, __: Any, reason: Any, ___: Any) -> None:
        if reason.is_failure:
            self._complain(str(reason))
            return
        self._complained = False
        with self._lock:
            for topic, payload in self._retained.items():
                client.publish(topic, payload, retain=True)
        client.subscribe(f"{self._config.discovery_prefix}/sensor/{_identifier(self._config.prefix)}/+/config")

    def _heard(self, _: Any, __: Any, message: Any) -> None:
        if message.retain and message.payload:
            with self._lock:
                self._found[message.topic] = message.payload

    def _complain(self, reason: str) -> None:
        if not self._complained:
            log.warning("no connection to the MQTT broker %s, still trying: %s", self._config.host, reason)
        self._complained = True

    def _close(self) -> None:
        with suppress(RuntimeError, ValueError):  # not connected: the will says it instead
            self._client.publish(self._availability, "offline", qos=1, retain=True).wait_for_publish(0.5)
        self._client.disconnect()


def _identifier(name: str) -> str:
    """Home Assistant's topics allow only ASCII letters, digits, `_` and `-`."""
    return re.sub(r"[^A-Za-z0-9_-]", lambda found: f"_{ord(found[0]):x}_", name)
