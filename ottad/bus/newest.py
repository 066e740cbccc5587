"""For a slow reader. ZeroMQ's own conflation keeps one message of all topics, and can't take two parts."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from itertools import count

import zmq

SUPERSEDED = (b"prediction/", b"status/")
_MOST_WAITING = 10_000


class Newest(threading.Thread):
    """It empties the socket all the time: full queues would lose the newest messages, not the oldest."""

    def __init__(self, socket: zmq.Socket) -> None:
        super().__init__(name="newest", daemon=True)
        self._socket, self._stopping = socket, False
        self._waiting: OrderedDict[Hashable, list[bytes]] = OrderedDict()
        self._arrival = threading.Condition()
        self.start()

    def run(self) -> None:
        numbers = count()
        while not self._stopping:
            if not self._socket.poll(100):
                continue
            parts = self._socket.recv_multipart()
            with self._arrival:
                # A topic keeps its place in the line, so a quick camera can't crowd out a slow one.
                self._waiting[parts[0] if parts[0].startswith(SUPERSEDED) else next(numbers)] = parts
                if len(self._waiting) > _MOST_WAITING:
                    self._waiting.popitem(last=False)
                self._arrival.notify()

    def take(self, timeout_s: float | None) -> list[bytes] | None:
        with self._arrival:
            arrived = self._arrival.wait_for(lambda: self._waiting, timeout_s)
            return self._waiting.popitem(last=False)[1] if arrived else None

    def stop(self) -> None:
        self._stopping = True
        self.join()
