"""Each source's engine, and keeping its state across restarts."""

import threading
from collections.abc import Callable

from ottad.adapt.state import Tree
from ottad.backends.backbone import Backbone
from ottad.config.schema import Config
from ottad.daemon.store import Store, UnusableStateError, owner
from ottad.engine import Engine

SHARED = "+shared"  # no source can have this name


def lane_name(config: Config, source: str) -> str:
    return source if config.adapt.per_source else SHARED


class Lanes:
    def __init__(self, model: Backbone, config: Config, report: Callable[[str, str, str | None], None]) -> None:
        self.engines: dict[str, Engine] = {}
        self._model, self._config, self._report = model, config, report
        self._store = Store(config.state.dir, owner(model, config.adapt))
        self._saved: dict[str, Tree | None] = {}
        self._unwritable: set[str] = set()
        self._saving = threading.Lock()

    def of(self, source: str) -> Engine:
        return self.engines[lane_name(self._config, source)]

    def open(self, source: str) -> None:
        """An engine stays when its source is removed, so that a reload can't lose state."""
        if (name := lane_name(self._config, source)) in self.engines:
            return
        engine = Engine(self._model, self._config, keep_trusted=True)
        try:
            if (state := self._store.load(name)) is not None:
                engine.restore(state)
                self._report("state_resumed", f"from {self._store.path(name)}", source)
        except UnusableStateError as error:
            try:
                self._report("state_set_aside", f"{error}; it is now {self._store.set_aside(name)}", source)
            except OSError as failure:
                self._unwritable.add(name)
                self._report("state_set_aside", f"{error}; it stays in place: {failure.strerror}", source)
        self._saved[name] = engine.trusted
        self.engines = self.engines | {name: engine}

    def save(self) -> None:
        """Write the states that have changed. Trusted states are copies, so any thread may do this."""
        with self._saving:
            for name, engine in self.engines.items():
                if (
                    (state := engine.trusted) is not None
                    and state is not self._saved[name]
                    and name not in self._unwritable
                ):
                    try:
                        self._store.save(name, state)
                        self._saved[name] = state
                    except OSError as error:
                        self._report("state_not_saved", f"{self._store.path(name)}: {error.strerror}", None)
