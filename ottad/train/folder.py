"""The model's folder. One that exists is replaced only by a whole one."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ottad.errors import UsageError
from ottad.model.loading import CALIBRATION


def check_replaceable(folder: Path) -> None:
    """Before the training, not after it."""
    real = folder.resolve()
    if real.exists() and not (real.is_dir() and ((real / CALIBRATION).exists() or not any(real.iterdir()))):
        raise UsageError(f"--out: {folder} exists and is not from `ottad train`; name another folder")
    if real.is_mount() or Path.cwd().is_relative_to(real):
        raise UsageError(f"--out: {folder} can't be replaced, as a mount point or the working directory")
    if not os.access(next(parent for parent in real.parents if parent.exists()), os.W_OK):
        raise UsageError(f"--out: can't write beside {folder}")


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """An empty folder to fill. It then takes the old one's place, owner and modes, and any other files in it."""
    real = folder.resolve()
    real.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{real.name}.", dir=real.parent) as scratch:
        (new := Path(scratch, "new")).mkdir()
        yield new
        if not real.exists():
            new.rename(real)
            return
        made = {path.name for path in new.iterdir()}
        shutil.copytree(real, new, True, lambda at, _: made if Path(at) == real else (), dirs_exist_ok=True)
        for path in (new, *new.rglob("*")):
            _take_over(real / path.relative_to(new), path)
        old = real.rename(Path(scratch, "old"))
        try:
            new.rename(real)
        finally:
            if not real.exists():
                old.rename(real)


def _take_over(old: Path, new: Path) -> None:
    """So that a service which could read the old model can read the new."""
    with suppress(FileNotFoundError, PermissionError):
        about = old.lstat()
        if not (old.is_symlink() or new.is_symlink()):
            new.chmod(about.st_mode)
            os.chown(new, about.st_uid, about.st_gid)
