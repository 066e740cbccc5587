"""Starting the daemon, its signals, and stopping it in time."""

import faulthandler
import logging
import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ottad.bus import control, sockets
from ottad.config import places
from ottad.config.schema import Config
from ottad.daemon import notify
from ottad.daemon.locating import locate
from ottad.daemon.outputs import Outputs
from ottad.daemon.token import page_token
from ottad.errors import UsageError

_GRACE_S = 2.0  # for the batch in hand
_LAST_S = 4.3
log = logging.getLogger(__name__)


class _StopError(BaseException):
    """Raised in the main thread to abandon a batch that is taking too long."""


def run_daemon(load: Callable[[], Config]) -> int:
    """Returns the exit status. Whatever can be refused without torch is refused before importing it."""
    faulthandler.enable()
    config = load()
    if not config.sources:
        raise UsageError("there are no sources; pass --source URI, or list them under `sources:` in --config")
    for source in config.sources:
        locate(source)
    with ExitStack() as stack:
        sockets.hold_lock(config.state.dir / "lock", f"`state.dir` {config.state.dir}", stack)
        endpoint = places.control_endpoint(config.control.endpoint, config.state.dir)
        commands = control.ControlServer(endpoint, stack)
        outputs = Outputs(config, stack)
        with notify.extended_start():
            from ottad.daemon.monitor import Monitor
            from ottad.daemon.service import Service
            from ottad.daemon.web import WebServer

            service = Service(config, outputs)
        monitor = Monitor(service)
        link = None
        if config.http.listen:
            server = WebServer(config.http, page_token(config.state.dir), monitor, service, stack)
            link = server.link
            # More accounts can read the journal than may see the frames.
            shown = f"{server.address}; `ottad status` gives its token" if "JOURNAL_STREAM" in os.environ else link
            log.info("the live page is at %s", shown)

        def handle(request: control.Request) -> dict[str, Any]:
            if request.command == "status":  # the link is no part of the message, which anyone may subscribe to
                return monitor.status().model_dump() | {"page": link}
            return service.command(request)

        def stop(*_: object) -> None:
            if not service.stopping:
                service.stopping = True
                signal.setitimer(signal.ITIMER_REAL, _GRACE_S)
                last_resort = threading.Timer(_LAST_S, os._exit, [0])
                last_resort.daemon = True
                last_resort.start()

        commands.handle = handle
        signal.signal(signal.SIGALRM, _abandon)
        signal.signal(signal.SIGTERM, stop)
        signal.signal(signal.SIGINT, stop)
        signal.signal(signal.SIGHUP, lambda *_: service.later(lambda: service.reload(load)))
        monitor.start()
        log.info("publishing on %s", config.publish.endpoint)
        notify.notify(READY=1, STATUS=f"{config.adapt.method} on {service.device}")
        try:
            service.run()
        except _StopError:
            log.info("stopping in the middle of a batch")
        finally:
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
            notify.notify(STOPPING=1)
            service.close()
        # Not reached after an error: a poisoned GPU context must save nothing.
        monitor.stop()
        service.engines.save()
        return int(service.failed and not service.stopping)


def _abandon(*_: object) -> None:
    raise _StopError
