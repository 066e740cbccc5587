"""Class changes, events and availability over MQTT, with Home Assistant's discovery."""

import json
import logging
import re
import threading
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from typing import Any

from ottad.bus.messages import Change, Event, Message, Status
from ottad.config import uris
from ottad.config.schema import MAX_VIEWS, MqttConfig
from ottad.errors import UsageError
from ottad.views import view_name

# Home Assistant shows a null label as unknown.
_UNKNOWN = dict.fromkeys(("index", "label", "score", "frame", "captured_at"))
log = logging.getLogger(__name__)


def check(config: MqttConfig) -> str | None:
    """The password, once it is known that MQTT can be used."""
    if not find_spec("paho"):
        raise UsageError("`mqtt` needs paho-mqtt: pip install paho-mqtt")
    return uris.read_password("mqtt", config.password_env, config.password_credential)


class MqttOutput:
    """Retained topics are kept here too and sent again on each connection, so the broker may be late or restart."""

    def __init__(self, config: MqttConfig, stack: ExitStack) -> None:
        password = check(config)
        from paho.mqtt.client import Client
        from paho.mqtt.enums import CallbackAPIVersion

        self._config, self._lock = config, threading.RLock()
        self._availability = f"{config.prefix}/availability"
        self._retained = {self._availability: "online"}
        self._views: set[str] = set()
        self._states: dict[str, dict[str, Any]] = {}
        self._unreliable: dict[str, bool] = {}
        self._complained = False
        self._client = client = Client(CallbackAPIVersion.VERSION2)
        client.username_pw_set(config.username, password)
        if config.tls:
            client.tls_set()
        client.will_set(self._availability, "offline", qos=1, retain=True)
        client.max_queued_messages_set(4 * MAX_VIEWS)  # a connection sends up to three retained topics for each
        client.reconnect_delay_set(1, 15)
        client.on_connect = self._connected
        client.on_connect_fail = lambda *_: self._complain("it can't be reached")
        client.connect_async(config.host, config.port, keepalive=30)
        client.loop_start()
        stack.callback(self._close)

    def send(self, message: Message) -> None:
        prefix = self._config.prefix
        if isinstance(message, Change):
            when = {"frame": message.frame, "captured_at": message.captured_at}
            self._states[message.view] = message.current.model_dump() | when
            self._retain_state(message.view)
        elif isinstance(message, Event):
            if message.source and message.kind in ("unreliable", "reliable"):
                view = view_name(message.source, message.region)
                self._unreliable[view] = message.kind == "unreliable"
                self._retain_state(view)
            if self._client.is_connected():
                self._client.publish(f"{prefix}/event/{message.kind}", message.model_dump_json(), qos=1)
        elif isinstance(message, Status):
            self._announce(message)

    def _announce(self, status: Status) -> None:
        """A sensor for each view, available while its source runs."""
        views = {view_name(name, region) for name, each in status.sources.items() for region in each.regions or [""]}
        for view in self._views - views:
            self._retain(self._discovery_topic(view), "")
        for view in views - self._views:
            self._retain(self._discovery_topic(view), self._discovery(view))
        self._views = views
        for name, source in status.sources.items():
            self._retain(
                f"{self._config.prefix}/{name}/availability", "online" if source.state == "running" else "offline"
            )

    def _retain_state(self, view: str) -> None:
        state = _UNKNOWN if self._unreliable.get(view) else self._states.get(view, _UNKNOWN)
        self._retain(f"{self._config.prefix}/{view}/state", json.dumps(state))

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
            "availability": [{"topic": self._availability}, {"topic": f"{prefix}/{source}/availability"}],
            "availability_mode": "all",
            "device": {"identifiers": [node], "name": prefix, "model": "ottad"},
        }
        return json.dumps(entity)

    def _retain(self, topic: str, payload: str) -> None:
        with self._lock:
            if self._retained.get(topic) != payload:
                self._retained[topic] = payload
                if self._client.is_connected():
                    self._client.publish(topic, payload, qos=1, retain=True)

    def _connected(self, client: Any, _: Any, __: Any, reason: Any, ___: Any) -> None:
        if reason.is_failure:
            self._complain(str(reason))
            return
        self._complained = False
        with self._lock:
            for topic, payload in self._retained.items():
                client.publish(topic, payload, qos=1, retain=True)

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
