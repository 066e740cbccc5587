"""ZeroMQ sockets with safe options, and endpoints that only one daemon can hold."""

import os
from contextlib import ExitStack
from pathlib import Path

import zmq

from ottad.errors import OttadError, UsageError

MAX_INBOUND_BYTES = 4096


def new_socket(context: zmq.Context, kind: int, *, linger_ms: int = 0) -> zmq.Socket:
    """The kernel finds half-open links. ZeroMQ's own heartbeats would drop a peer that is only slow to read."""
    socket = context.socket(kind)
    socket.linger, socket.ipv6 = linger_ms, False
    socket.tcp_keepalive, socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl, socket.tcp_keepalive_cnt = 1, 10, 5, 4
    return socket


def hold_lock(path: Path, what: str, stack: ExitStack) -> None:
    from filelock import FileLock, Timeout  # it imports asyncio, which clients shouldn't wait for

    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o750)
        stack.enter_context(FileLock(path, blocking=False, mode=0o660))
    except Timeout:
        raise OttadError(f"another ottad is using {what}") from None
    except OSError as error:
        raise OttadError(f"can't use {what}: {error.strerror}") from None


def bind(socket: zmq.Socket, endpoint: str, key: str, stack: ExitStack, most_bytes: int = MAX_INBOUND_BYTES) -> None:
    """ZeroMQ would let a second daemon take over an ipc path, and would replace any file that it finds there."""
    socket.maxmsgsize, socket.ipv6 = most_bytes, "[" in endpoint
    if not endpoint.startswith("ipc://"):
        _bind(socket, endpoint.replace("//localhost:", "//127.0.0.1:"), key)
        return
    path = Path(endpoint.removeprefix("ipc://"))
    if path.exists() and not path.is_socket():
        raise UsageError(f"`{key}`: {path} exists and is not a socket")
    hold_lock(path.with_name(f"{path.name}.lock"), f"`{key}` {endpoint}", stack)
    mask = os.umask(0o117)  # for the owner and the group from the first moment
    try:
        _bind(socket, endpoint, key)
    finally:
        os.umask(mask)
    stack.callback(path.unlink, missing_ok=True)


def _bind(socket: zmq.Socket, endpoint: str, key: str) -> None:
    try:
        socket.bind(endpoint)
    except zmq.ZMQError as error:
        hint = "; is another ottad running?" if error.errno == zmq.EADDRINUSE else ""
        raise OttadError(f"can't listen on `{key}` {endpoint}: {error.strerror}{hint}") from None
