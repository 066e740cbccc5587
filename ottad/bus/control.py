"""The operator's commands, as JSON over a local request-reply socket."""

import json
import socket as unix
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, Literal

import zmq
from pydantic import BaseModel, ConfigDict, ValidationError

from ottad.bus import sockets
from ottad.errors import OttadError

REPLY_TIMEOUT_S = 30


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)
    command: Literal["status", "freeze", "resume", "rollback"]
    source: str | None = None


Handler = Callable[[Request], dict[str, Any]]


def respond(parts: list[bytes], handle: Handler) -> bytes:
    """Every request gets a reply, however malformed: a client can't send again without one."""
    try:
        reply = {"result": handle(Request.model_validate_json(b"".join(parts)))}
    except ValidationError:
        return (
            b'{"error": "a request is JSON with a `command` (status, freeze, resume, rollback) and maybe a `source`"}'
        )
    except OttadError as error:
        return json.dumps({"error": str(error)}).encode()
    return json.dumps(reply).encode()


class ControlServer:
    """Binds at once, so that a second daemon is refused early. `handle` can be swapped once there is a model."""

    def __init__(self, endpoint: str, stack: ExitStack) -> None:
        self.handle: Handler = _still_starting
        context = zmq.Context()
        socket = sockets.new_socket(context, zmq.REP)
        try:
            sockets.bind(socket, endpoint, "control.endpoint", stack)
        except OttadError:
            context.destroy()
            raise
        stack.callback(context.term)
        threading.Thread(target=self._serve, args=[socket], name="control", daemon=True).start()

    def _serve(self, socket: zmq.Socket) -> None:
        with socket, suppress(zmq.ContextTerminated):
            while True:
                socket.send(respond(socket.recv_multipart(), self.handle))


def _still_starting(_: Request) -> dict[str, Any]:
    raise OttadError("the daemon is still starting")


def ask(endpoint: str, request: Request) -> dict[str, Any]:
    """ZeroMQ would wait for a daemon to appear, so a plain connection finds out first whether there is one."""
    with unix.socket(unix.AF_UNIX) as probe:
        try:
            probe.connect(endpoint.removeprefix("ipc://"))
        except PermissionError:
            raise OttadError(f"{endpoint} is only for the daemon's user and group") from None
        except OSError:
            raise OttadError(f"no daemon is running at {endpoint}; if one is, pass its --config") from None
    with sockets.new_socket(zmq.Context.instance(), zmq.REQ) as socket:
        socket.connect(endpoint)
        socket.send_string(request.model_dump_json())
        if not socket.poll(REPLY_TIMEOUT_S * 1000):
            raise OttadError(f"the daemon at {endpoint} didn't answer in {REPLY_TIMEOUT_S} s")
        reply = json.loads(socket.recv())
    if "error" in reply:
        raise OttadError(reply["error"])
    return reply["result"]
