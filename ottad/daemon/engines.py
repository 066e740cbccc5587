"""Each feed's engine, and keeping its state across restarts."""

import hashlib
import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from ottad.adapt.state import Tree
from ottad.backends.backbone import Backbone
from ottad.config import uris
from ottad.config.feeds import Feed, Setup
from ottad.engine import Engine
from ottad.engine.store import Store, UnusableStateError, owner


@dataclass
class _Kept:
    engine: Engine
    setup: Setup
    store: Store
    saved: Tree | None
    writable: bool


class Engines:
    """An engine stays when its source is removed, so that a reload can't lose state."""

    def __init__(self, report: Callable[[str, str, str | None], None]) -> None:
        self._report = report
        self._kept: dict[str, _Kept] = {}
        self._saving = threading.Lock()

    def all(self) -> list[Engine]:
        return [kept.engine for kept in self._kept.values()]

    def of(self, feed: Feed) -> Engine:
        return self._kept[feed.state_name].engine

    def keep_only(self, models: Mapping[str, Backbone]) -> None:
        """Let go of other models' engines, once their state is saved."""
        in_use = {name: kept for name, kept in self._kept.items() if kept.engine.model in models.values()}
        if len(in_use) < len(self._kept):
            self.save()
            self._kept = in_use

    def open(self, feed: Feed, model: Backbone) -> None:
        if kept := self._kept.get(name := feed.state_name):
            if kept.setup == feed.setup and kept.engine.model is model:
                return
            self.save()
        source, writable = feed.source.name, True
        engine = Engine(model, feed.config, keep_trusted=True)
        store = Store(feed.config.state.dir, owner(model, feed.config.adapt), _camera(feed))
        try:
            if (state := store.load(name)) is not None:
                engine.restore(state)
                self._report("state_resumed", f"from {store.path(name)}", source)
        except UnusableStateError as error:
            try:
                self._report("state_set_aside", f"{error}; it is now {store.set_aside(name)}", source)
            except OSError as failure:
                writable = False
                self._report("state_set_aside", f"{error}; it stays in place: {failure.strerror}", source)
        self._kept = self._kept | {name: _Kept(engine, feed.setup, store, engine.trusted, writable)}

    def save(self) -> None:
        """Write the states that have changed. Trusted states are copies, so any thread may do this."""
        with self._saving:
            for name, kept in self._kept.items():
                if (state := kept.engine.trusted) is None or state is kept.saved or not kept.writable:
                    continue
                try:
                    kept.store.save(name, state)
                    kept.saved = state
                except OSError as error:
                    self._report("state_not_saved", f"{kept.store.path(name)}: {error.strerror}", None)


def _camera(feed: Feed) -> str | None:
    """`cam0` is only a place in a list, and so is the name of one of two files that are called the same.

    The mark is too short to help guess a password in the address.
    """
    uri, others = feed.source.uri, [source.uri for source in feed.config.sources if source.name != feed.source.name]
    if uris.is_live(uri):
        by_place = re.fullmatch(r"cam[\d-]+", feed.source.name) is not None
    else:
        by_place = feed.source.name.startswith(stem := Path(uri).stem) and stem in [Path(each).stem for each in others]
    if not (feed.config.adapt.per_source and by_place):
        return None
    return hashlib.sha256(ascii(uris.without_login(uri)).encode()).hexdigest()[:4]
