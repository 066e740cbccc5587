"""Image files and folders."""

import io
import warnings
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from natsort import natsorted, ns
from PIL import Image, ImageOps

from ottad.types import Pixels

MAX_PIXELS = 50_000_000
MAX_FILE_BYTES = 256_000_000
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".avif"}
)
VIDEO_SUFFIXES = frozenset({".mp4", ".m4v", ".mkv", ".mov", ".avi", ".webm", ".ts", ".mpg", ".mpeg", ".mjpeg", ".wmv"})

warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our own limit is lower


class BadMediaError(Exception):
    """An image or video that can't be read. The message is the cause, without the file's name."""


def visible(folder: Path) -> list[Path]:
    """A folder's entries, `frame2` before `frame10`, less hidden ones such as macOS's `._*`."""
    entries = (path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX", "@eaDir")))
    return natsorted(entries, key=lambda path: path.name, alg=ns.IGNORECASE)


def files_under(folder: Path, suffixes: frozenset[str] = SUFFIXES) -> list[Path]:
    files = []
    for path in visible(folder):
        if path.is_dir():
            files += [] if path.is_symlink() else files_under(path, suffixes)
        elif path.suffix.lower() in suffixes:
            files.append(path)
    return files


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadMediaError(f"{width}x{height} is over the limit of {MAX_PIXELS // 10**6} megapixels")


def read_image(path: Path) -> Pixels:
    """Bytes are read here, not by OpenCV, which crashes on some names and passes cut JPEGs."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise BadMediaError(f"over the limit of {MAX_FILE_BYTES // 10**6} MB")
        return decode(path.read_bytes())
    except OSError as error:
        raise BadMediaError(error.strerror) from None


def decode(data: bytes) -> Pixels:
    """Upright 8-bit RGB, with anything transparent flattened onto white."""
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
    return np.asarray(cv2.cvtColor(_eight_bit(pixels), cv2.COLOR_BGR2RGB), np.uint8)


def _eight_bit(pixels: Any) -> Any:
    """Cameras store 10, 12 or 14 bits in 16 without scaling them, so the brightest value sets the depth."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype != np.uint16:
        raise BadMediaError(f"has {pixels.dtype} pixels; save it with 8 or 16 bits")
    bits = next(bits for bits in (8, 10, 12, 14, 16) if pixels.max() < 2**bits)
    return cv2.convertScaleAbs(pixels, alpha=255 / (2**bits - 1))
