"""Writing files so that nothing is lost."""

import os
from pathlib import Path


def write_atomically(path: Path, data: bytes) -> None:
    """After a crash or a power cut, `path` holds the old bytes or the new ones."""
    partial = path.with_name(f".{path.name}.partial")
    try:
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
