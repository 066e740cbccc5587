"""The socket that all results leave by."""

import threading
import uuid
from collections import Counter
from contextlib import ExitStack

import zmq

from ottad.bus import keys, sockets
from ottad.bus.messages import Message
from ottad.config.schema import PublishConfig

BACKLOG = 10_000
"""Messages kept for each slow subscriber. Later ones are lost to it alone, and `seq` shows that."""


class Publisher:
    """Never blocks. Any thread may call it: a lock keeps the socket to one at a time."""

    def __init__(self, config: PublishConfig, stack: ExitStack) -> None:
        self.run = uuid.uuid4().hex[:12]
        self._sent: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._heard = False
        context = zmq.Context()
        stack.callback(context.term)
        self._socket = sockets.new_socket(context, zmq.XPUB, linger_ms=1000)
        stack.callback(self._close)
        self._socket.sndhwm = BACKLOG
        if config.curve:
            keys.admit_only_listed(self._socket, config.curve, stack)
        sockets.bind(self._socket, config.endpoint, "publish.endpoint", stack)

    def send(self, message: Message) -> None:
        with self._lock:
            if not self._socket.closed:
                topic = message.topic
                message.run, message.seq = self.run, self._sent[topic]
                self._sent[topic] += 1
                self._socket.send_multipart([topic.encode(), message.model_dump_json().encode()])

    def has_been_heard(self) -> bool:
        """Whether anyone has subscribed yet. Call it now and then: it also clears the subscriptions' queue."""
        with self._lock:
            for _ in range(1000):
                if self._socket.closed or not self._socket.poll(0):
                    break
                self._heard |= self._socket.recv().startswith(b"\x01")
            return self._heard

    def _close(self) -> None:
        with self._lock:
            self._socket.close()
