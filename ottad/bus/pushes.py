"""Encoded images that other programs push, each with a tag of their own."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

import zmq

from ottad.bus import keys, sockets
from ottad.config.schema import CurveConfig

MOST_BYTES, MOST_TAG_BYTES = 16_000_000, 256
_HUNG_UP_BYTES = 64_000_000  # ZeroMQ drops the connection, without reading it
_BACKLOG = 4  # for each sender, whose own queue then fills


class Push(NamedTuple):
    tag: str | None
    image: bytes
    fault: str | None = None


def receive(endpoint: str, curve: CurveConfig | None, stop: threading.Event) -> Iterator[Push | None]:
    """None now and then while nothing comes."""
    with ExitStack() as stack:
        context = zmq.Context()
        stack.callback(context.term)
        socket = stack.enter_context(sockets.new_socket(context, zmq.PULL))
        socket.rcvhwm = _BACKLOG
        if curve:
            keys.admit_only_listed(socket, curve, stack)
        sockets.bind(socket, endpoint, "uri", stack, most_bytes=_HUNG_UP_BYTES)
        while not stop.is_set():
            yield _read(socket.recv_multipart()) if socket.poll(200) else None


def _read(parts: list[bytes]) -> Push:
    tag = None
    if len(parts) > 1 and len(parts[0]) <= MOST_TAG_BYTES:
        tag = parts[0].decode(errors="backslashreplace")
    if len(parts) != 2:
        return Push(tag, b"", f"a push should have two parts, a tag and an image, and this has {len(parts)}")
    if tag is None or tag.encode() != parts[0]:
        return Push(tag, b"", f"the tag should be UTF-8 text of at most {MOST_TAG_BYTES} bytes")
    if len(parts[1]) > MOST_BYTES:
        return Push(tag, b"", f"the image is over the limit of {MOST_BYTES // 10**6} MB")
    return Push(tag, parts[1])
