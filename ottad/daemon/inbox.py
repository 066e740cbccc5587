"""Where reader threads and the inference loop meet."""

import threading

from ottad.budget.scheduler import Batch, Scheduler
from ottad.types import Frame


class Inbox:
    """Hold `lock` for any other use of the scheduler."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.lock = threading.Condition()

    def put(self, feed: str, shot: list[Frame], stop: threading.Event) -> None:
        """A file's reader waits here while its queue is full."""
        with self.lock:
            while not stop.is_set() and not self.scheduler.offer(feed, shot):
                self.lock.wait()
            self.lock.notify_all()

    def skip(self, feed: str, reason: str) -> None:
        with self.lock:
            if queue := self.scheduler.queues.get(feed):
                queue.read += queue.views
                queue.drops[reason] += queue.views

    def end(self, feed: str, stop: threading.Event) -> None:
        with self.lock:
            if not stop.is_set():
                self.scheduler.queues[feed].ended = True
            self.lock.notify_all()

    def take(self, *, may_learn: bool, timeout_s: float) -> Batch | None:
        """A batch, or None after a wait that any new frame or `wake` cuts short."""
        with self.lock:
            batch = self.scheduler.take(may_learn=may_learn)
            if isinstance(batch, Batch):
                self.lock.notify_all()
                return batch
            self.lock.wait(min(batch, timeout_s))
            return None

    def wake(self) -> None:
        with self.lock:
            self.lock.notify_all()
