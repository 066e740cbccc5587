"""A folder that a camera uploads pictures to. It is only read, and listed anew each time, so a network share works."""

import hashlib
import logging
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ottad.stream import images
from ottad.stream.images import BadMediaError
from ottad.types import Pixels

_SETTLED_S = 0.5  # unchanged for this long, a file is tried
_GIVE_UP_S = 60.0  # and for this long, one that can't be read is no longer taken for half-written
_LEAST_PAUSE_S, _PAUSES_PER_LISTING = 0.25, 10
log = logging.getLogger(__name__)


class _Stamp(NamedTuple):
    changed_ns: int
    size: int


class Upload(NamedTuple):
    name: str  # in the folder
    changed_at: float
    pixels: Pixels | BadMediaError


class Uploads:
    """`ledger` is a file that remembers what has been answered."""

    def __init__(self, folder: Path, ledger: Path) -> None:
        self._folder, self._ledger, self._lock = folder, ledger, threading.Lock()
        self._taken: dict[str, tuple[_Stamp, bytes]] | None = None
        self._waiting: dict[str, tuple[_Stamp, float]] = {}  # and since when
        self.pause_s = _LEAST_PAUSE_S

    def ready(self) -> Iterator[Upload]:
        """Whole pictures that haven't been taken yet, oldest first. Call it again after `pause_s`."""
        if self._taken is None:
            rows = self._execute("SELECT * FROM answered")
            self._taken = {os.fsdecode(name): (_Stamp(*stamp), digest) for name, *stamp, digest in rows}
        taken, start = self._taken, time.monotonic()
        listed = dict(_listing(str(self._folder), ""))
        self._follow_moves(listed, taken)
        new = {name: stamp for name, stamp in listed.items() if name not in taken or taken[name][0] != stamp}
        now, before = time.monotonic(), self._waiting
        self._waiting = {n: before[n] if n in before and before[n][0] == s else (s, now) for n, s in new.items()}
        self.pause_s = max(_LEAST_PAUSE_S, _PAUSES_PER_LISTING * (now - start))
        for name, (stamp, since) in sorted(self._waiting.items(), key=lambda item: (item[1][0].changed_ns, item[0])):
            if now - since >= _SETTLED_S and (upload := self._take(name, stamp, now - since, taken)):
                yield upload

    def _take(self, name: str, stamp: _Stamp, age_s: float, taken: dict[str, tuple[_Stamp, bytes]]) -> Upload | None:
        pixels: Pixels | BadMediaError
        try:
            data = images.contents(self._folder / name)
            pixels, digest = images.decode(data), hashlib.sha256(data).digest()[:12]
        except BadMediaError as error:
            pixels, digest = error, b""
        if _stamp(self._folder / name) != stamp or (not digest and age_s < _GIVE_UP_S):
            return None
        only_touched = name in taken and taken[name][1] == digest
        taken[name] = stamp, digest
        if only_touched:
            self.answered(name)
            return None
        return Upload(name, stamp.changed_ns / 1e9, pixels)

    def answered(self, name: str) -> None:
        """From any thread. Until this is called, a restart takes the picture again."""
        if self._taken and (entry := self._taken.get(name)):
            self._record("REPLACE INTO answered VALUES (?, ?, ?, ?)", [(os.fsencode(name), *entry[0], entry[1])])

    def _follow_moves(self, listed: dict[str, _Stamp], taken: dict[str, tuple[_Stamp, bytes]]) -> None:
        """Files that have gone are forgotten, unless all have: a share may only be unmounted."""
        if not listed or not (names := taken.keys() - listed.keys()):
            return
        gone = dict(taken.pop(name) for name in names)
        for name, stamp in listed.items():
            if stamp in gone and name not in taken:
                taken[name] = stamp, gone.pop(stamp)
                self.answered(name)
        self._record("DELETE FROM answered WHERE name = ?", [(os.fsencode(name),) for name in names])

    def _record(self, statement: str, rows: list[tuple[object, ...]]) -> None:
        try:
            self._execute(statement, rows)
        except BadMediaError as error:
            log.warning("%s; a restart may answer some pictures again", error)

    def _execute(self, statement: str, rows: list[tuple[object, ...]] | None = None) -> list[Any]:
        try:
            with self._lock, self._database as database:
                cursor = database.execute(statement) if rows is None else database.executemany(statement, rows)
                return cursor.fetchall()
        except sqlite3.Error as error:
            raise BadMediaError(f"its list of answered pictures, {self._ledger}, can't be used: {error}") from None

    @cached_property
    def _database(self) -> sqlite3.Connection:
        database = sqlite3.connect(self._ledger, check_same_thread=False)
        weakref.finalize(self, database.close)
        database.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
            "CREATE TABLE IF NOT EXISTS answered (name PRIMARY KEY, changed_ns, size, digest)"
        )
        return database


def _stamp(file: Path | os.DirEntry[str]) -> _Stamp | None:
    with suppress(OSError):
        about = file.stat()
        return _Stamp(about.st_mtime_ns, about.st_size)
    return None


def _listing(folder: str, prefix: str) -> Iterator[tuple[str, _Stamp]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if images.is_hidden(entry.name):
                continue
            if entry.is_dir(follow_symlinks=False):
                with suppress(FileNotFoundError, PermissionError):
                    yield from _listing(entry.path, f"{prefix}{entry.name}/")
            elif _is_picture(entry) and (stamp := _stamp(entry)):
                yield prefix + entry.name, stamp


def _is_picture(entry: os.DirEntry[str]) -> bool:
    """Not a link: whoever may upload shouldn't be able to have other files read."""
    return f".{entry.name.rpartition('.')[2].lower()}" in images.SUFFIXES and entry.is_file(follow_symlinks=False)
