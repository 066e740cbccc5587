"""systemd's notify protocol. Outside a unit it does nothing."""

import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_LONGEST_START_S = 1800
log = logging.getLogger(__name__)


def notify(**fields: object) -> None:
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    text = "\n".join(f"{name}={' '.join(str(value).split())}" for name, value in fields.items())
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.settimeout(1)
            channel.sendto(text.encode(errors="replace"), "\0" + address[1:] if address[0] == "@" else address)
    except OSError as error:
        log.warning("can't notify systemd: %s", error)


def watchdog_interval_s() -> float | None:
    """Half of the unit's WatchdogSec, if it is meant for this process."""
    ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
    return int(os.environ.get("WATCHDOG_USEC", 0)) / 2e6 or None if ours else None


@contextmanager
def extended_start() -> Iterator[None]:
    """Keep asking for more time while the model downloads and loads, but not for ever."""
    done = threading.Event()

    def extend() -> None:
        for _ in range(_LONGEST_START_S // 10):
            notify(EXTEND_TIMEOUT_USEC=60_000_000, STATUS="loading the model")
            if done.wait(10):
                return

    threading.Thread(target=extend, name="extend start", daemon=True).start()
    try:
        yield
    finally:
        done.set()


@contextmanager
def reloading() -> Iterator[None]:
    notify(RELOADING=1, MONOTONIC_USEC=time.monotonic_ns() // 1000)
    try:
        yield
    finally:
        notify(READY=1)
