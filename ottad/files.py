"""Writing files so that nothing is lost."""

import os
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


def as_text(name: object) -> str:
    """A file's name need not be valid text, and JSON must be."""
    return str(name).encode(errors="backslashreplace").decode()
