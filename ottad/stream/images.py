"""Image files and folders."""

import io
import logging
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from natsort import natsorted, ns
from PIL import Image, ImageOps

from ottad.types import Pixels

MAX_PIXELS = 50_000_000
MAX_FILE_BYTES = 256_000_000
_UNREADABLE = frozenset({".heic", ".heif", ".hif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".exr"})
SUFFIXES = _UNREADABLE | {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".avif", ".gif", ".jp2"
}  # fmt: skip
"""Of pictures, so that one which can't be read is named and not passed over."""
VIDEO_SUFFIXES = frozenset({".mp4", ".m4v", ".mkv", ".mov", ".avi", ".webm", ".ts", ".mpg", ".mpeg", ".mjpeg", ".wmv"})

warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our own limit is lower
log = logging.getLogger(__name__)


class BadMediaError(Exception):
    """An image or video that can't be read. The message is the cause, without the file's name."""


def is_hidden(name: str) -> bool:
    """As macOS's `._*` are, and a NAS's thumbnails."""
    return name.startswith((".", "__MACOSX", "@eaDir"))


def visible(folder: Path) -> list[Path]:
    """A folder's entries, `frame2` before `frame10`, less hidden ones."""
    entries = (path for path in folder.iterdir() if not is_hidden(path.name))
    return natsorted(entries, key=lambda path: path.name, alg=ns.IGNORECASE)


def files_under(folder: Path, suffixes: frozenset[str] = SUFFIXES) -> list[Path]:
    files, left_out = [], []
    for path in visible(folder):
        if path.is_dir() and not path.is_symlink():
            files += files_under(path, suffixes)
        elif path.suffix.lower() in suffixes:
            files.append(path)
        elif path.is_dir() or path.suffix.lower() in VIDEO_SUFFIXES:
            left_out.append(path)
    if left_out:
        log.warning("leaving out %d videos or links to folders, such as %s", len(left_out), left_out[0])
    return files


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadMediaError(f"{width}x{height} is over the limit of {MAX_PIXELS // 10**6} megapixels")


class Album:
    """Images from one sensor. It may store 10, 12 or 14 bits in 16, so the brightest of them all sets their scale."""

    def __init__(self, files: Iterable[Path] = ()) -> None:
        self._files = list(files)

    def add(self, file: Path) -> Callable[[], Pixels]:
        """A way to read it, once all have been added."""
        self._files.append(file)
        return partial(self.read, file)

    def read(self, file: Path) -> Pixels:
        pixels = _decode(contents(file))
        return pixels if pixels.dtype == np.uint8 else _eight_bit(pixels, max(self._bits, _bits(pixels)))

    @cached_property
    def _bits(self) -> int:
        bits = 8
        for file in self._files:
            with suppress(BadMediaError):
                if bits < 16 and file.suffix.lower() not in (".jpg", ".jpeg"):
                    bits = max(bits, _bits(_decode(contents(file))))
        return bits


def decode(data: bytes) -> Pixels:
    """One picture on its own, as 8-bit RGB."""
    pixels = _decode(data)
    return pixels if pixels.dtype == np.uint8 else _eight_bit(pixels, _bits(pixels))


def contents(file: Path) -> bytes:
    """Read here, not by OpenCV, which crashes on some names and passes cut JPEGs."""
    if file.suffix.lower() in _UNREADABLE:
        raise BadMediaError(f"{file.suffix[1:].upper()} images aren't read; convert it to JPEG or PNG")
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise BadMediaError(f"over the limit of {MAX_FILE_BYTES // 10**6} MB")
        return file.read_bytes()
    except OSError as error:
        raise BadMediaError(error.strerror) from None


def _decode(data: bytes) -> Any:
    """Upright RGB in 8 or 16 bits, with anything transparent flattened onto white."""
    try:
        with Image.open(io.BytesIO(data)) as header:
            check_size(*header.size)
            if header.has_transparency_data:
                upright = ImageOps.exif_transpose(header).convert("RGBA")
                return np.asarray(Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright))[..., :3]
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
    except Image.DecompressionBombError:
        raise BadMediaError(f"over the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except (OSError, ValueError, SyntaxError, cv2.error):
        pixels = None
    if pixels is None:
        raise BadMediaError("not an image, or a cut or damaged one")
    if pixels.dtype not in (np.uint8, np.uint16):
        raise BadMediaError(f"has {pixels.dtype} pixels; save it with 8 or 16 bits")
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)


def _bits(pixels: Any) -> int:
    brightest = int(pixels.max())
    return next(bits for bits in (8, 10, 12, 14, 16) if brightest < 2**bits)


def _eight_bit(pixels: Any, bits: int) -> Pixels:
    return np.asarray(cv2.convertScaleAbs(pixels, alpha=255 / (2**bits - 1)), np.uint8)
