"""Typed messages from a daemon."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import zmq

from ottad.bus import keys, sockets
from ottad.bus.messages import FAMILIES, Message
from ottad.config.schema import DEFAULT_ENDPOINT
from ottad.errors import UsageError, suggest


@dataclass(frozen=True)
class Gap:
    """`missed` messages on `topic` never arrived."""

    topic: str
    missed: int


class Subscriber:
    """Iterate it for messages, with a `Gap` before any that follows a loss. It reconnects by itself.

    `topics` are such as `prediction`, `change/door` or `event/rollback`; the default is all. Iteration ends
    after `timeout_s` of silence. For CURVE, give the daemon's `.key` and your own `.key_secret` file.
    """

    def __init__(
        self,
        endpoint: str = DEFAULT_ENDPOINT,
        topics: str | Iterable[str] = (),
        *,
        timeout_s: float | None = None,
        server_key: str | Path | None = None,
        secret_key: str | Path | None = None,
    ) -> None:
        prefixes = [_prefix(topic) for topic in ([topics] if isinstance(topics, str) else topics)]
        if (server_key is None) != (secret_key is None):
            raise UsageError("CURVE needs both the daemon's public key and your own secret key")
        self._timeout_ms = None if timeout_s is None else int(timeout_s * 1000)
        self._last: dict[str, tuple[str, int]] = {}
        self._socket = socket = sockets.new_socket(zmq.Context.instance(), zmq.SUB)
        socket.ipv6 = "[" in endpoint
        if server_key and secret_key:
            socket.curve_serverkey = keys.read_public(Path(server_key))
            socket.curve_publickey, socket.curve_secretkey = keys.read_pair(Path(secret_key))
        for prefix in prefixes or [""]:
            socket.subscribe(prefix)
        try:
            socket.connect(endpoint)
        except zmq.ZMQError:
            self.close()
            raise UsageError(f"can't connect to {endpoint}; an endpoint looks like {DEFAULT_ENDPOINT}") from None

    def __iter__(self) -> Iterator[Message | Gap]:
        while self._socket.poll(self._timeout_ms):
            topic, body = self._socket.recv_multipart()
            if kind := FAMILIES.get(topic.partition(b"/")[0].decode()):  # a newer daemon may have more
                message = kind.model_validate_json(body)
                run, seq = self._last.get(message.topic, (message.run, message.seq - 1))
                self._last[message.topic] = message.run, message.seq
                if missed := message.seq - (seq + 1 if run == message.run else 0):
                    yield Gap(message.topic, missed)
                yield message

    def close(self) -> None:
        self._socket.close()

    def __enter__(self) -> "Subscriber":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _prefix(topic: str) -> str:
    family = topic.partition("/")[0]
    if topic and family not in FAMILIES:
        raise UsageError(f"there is no topic `{family}`{suggest(family, FAMILIES)}")
    return topic and topic.rstrip("/") + "/"
