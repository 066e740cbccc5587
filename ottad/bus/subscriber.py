"""Typed messages from a daemon."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import zmq

from ottad.bus import keys, sockets
from ottad.bus.messages import FAMILIES, Message
from ottad.bus.newest import SUPERSEDED, Newest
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
    With `newest`, a prediction or status that hasn't been read yet gives way to the next on its topic.
    """

    def __init__(
        self,
        endpoint: str = DEFAULT_ENDPOINT,
        topics: str | Iterable[str] = (),
        *,
        timeout_s: float | None = None,
        newest: bool = False,
        server_key: str | Path | None = None,
        secret_key: str | Path | None = None,
    ) -> None:
        prefixes = [_prefix(topic) for topic in ([topics] if isinstance(topics, str) else topics)]
        if (server_key is None) != (secret_key is None):
            raise UsageError("CURVE needs both the daemon's public key and your own secret key")
        self._timeout_s = timeout_s
        self._newest: Newest | None = None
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
        self._newest = Newest(socket) if newest else None

    def _receive(self) -> list[bytes] | None:
        if self._newest:
            return self._newest.take(self._timeout_s)
        timeout_ms = None if self._timeout_s is None else int(self._timeout_s * 1000)
        return self._socket.recv_multipart() if self._socket.poll(timeout_ms) else None

    def __iter__(self) -> Iterator[Message | Gap]:
        for topic, body in iter(self._receive, None):
            if kind := FAMILIES.get(topic.partition(b"/")[0].decode()):  # a newer daemon may have more
                message = kind.model_validate_json(body)
                run, seq = self._last.get(message.topic, (message.run, message.seq - 1))
                self._last[message.topic] = message.run, message.seq
                missed = message.seq - (seq + 1 if run == message.run else 0)
                if missed and not (self._newest and topic.startswith(SUPERSEDED)):
                    yield Gap(message.topic, missed)
                yield message

    def close(self) -> None:
        if self._newest:
            self._newest.stop()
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
