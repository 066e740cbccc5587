"""Writing files so that nothing is lost."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def write_atomically(path: Path, data: bytes, *, private: bool = False) -> None:
    """After a crash or a power cut, `path` holds the old bytes or the new ones. `private`: for its owner alone."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        if private:
            partial.unlink(missing_ok=True)  # one left by a crash would keep its mode
            partial.touch(0o600, exist_ok=False)
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def stamp(files: Iterable[Path]) -> str:
    """Changes when any of them is added, removed or replaced, even by a copy that keeps its old date."""
    digest = hashlib.sha256()
    for file in files:
        with suppress(OSError, ValueError):  # whatever reads a missing file names it
            about = file.stat()
            digest.update(ascii((str(file), about.st_size, about.st_mtime_ns, about.st_ctime_ns)).encode())
    return digest.hexdigest()


def as_text(name: object) -> str:
    """A file's name need not be valid text, and JSON must be."""
    return str(name).encode(errors="backslashreplace").decode()
