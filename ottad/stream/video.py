"""Frames of a video or camera, from a process of its own."""

import json
import math
import os
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from multiprocessing import Pipe
from typing import Any

import numpy as np

from ottad.config import uris
from ottad.stream.geometry import Cutter
from ottad.stream.images import BadMediaError
from ottad.stream.opening import RELEASE_S, SLOW_START_S, Opening
from ottad.stream.splitter import Shot
from ottad.types import Frame

_START_S = 20.0  # for Python and OpenCV to load on a busy device
_FILE_SILENCE_S = 300.0
# Freed pictures are reused, which saves a page fault for every 4 KiB of each.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": str(2**23), "MALLOC_TRIM_THRESHOLD_": str(2**24)}
# FFmpeg conceals damage and plays on, so its log is the only sign. It has harmless errors too.
_DAMAGE = re.compile(
    rb"[^\]\n]*(error while decoding|error splitting|invalid nal|invalid data|partial file|ended prematurely|corrupt"
    rb"|truncat|damaged|overread|concealing|invalid as first byte|exceeds containing|error [dy][c=])[^\n]*",
    re.IGNORECASE,
)


class VideoProcess:
    """Iterating gives shots and, for a live source, the reason each time it is lost.

    It raises `BadMediaError` if a file is cut or damaged, or if the decoder hangs or dies.
    """

    def __init__(
        self,
        opening: Opening,
        cutters: Mapping[str, Cutter],
        *,
        source: str = "",
        max_fps: float | None = None,
        first_index: int = 0,
        overview: bool = False,
        lazy: bool = False,
    ) -> None:
        live, self._holds_device = uris.is_live(opening.uri), uris.is_device(opening.uri)
        self._source, self._regions = source, list(cutters)
        self._pixels: list[Any] = [None] * len(cutters)
        self._silence_s = opening.timeout_s + 5 if live else _FILE_SILENCE_S
        self._log = None if live else tempfile.TemporaryFile()  # noqa: SIM115
        self._frames, theirs = Pipe(duplex=False)
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-m", "ottad.stream.capture", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=self._log or subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                bufsize=0,
                env=os.environ | _ENVIRONMENT,
            )
        self.pid = self._child.pid
        job = {"opening": asdict(opening), "max_fps": max_fps, "first_index": first_index, "overview": overview}
        views = {"lazy": lazy, "cutters": {region: asdict(cutter) for region, cutter in cutters.items()}}
        assert self._child.stdin
        with suppress(BrokenPipeError):
            self._child.stdin.write(json.dumps(job | views).encode() + b"\n")

    def __iter__(self) -> Iterator[Shot | str]:
        patience_s = max(_START_S, self._silence_s)
        while True:
            if not self._frames.poll(patience_s):
                raise BadMediaError("the decoder hangs")
            try:
                message = self._frames.recv_bytes()
            except (EOFError, OSError):
                raise BadMediaError("the decoder crashed") from None
            patience_s, split = self._silence_s, message.index(b"\n")
            header = json.loads(message[:split])
            if "end" in header:
                if reason := header["end"] or self._damage():
                    raise BadMediaError(reason)
                return
            if "lost" in header:
                yield header["lost"]
            elif "opening" in header:
                patience_s += SLOW_START_S
            elif header:
                yield self._shot(header, message, split + 1)

    def _shot(self, header: dict[str, Any], message: bytes, offset: int) -> Shot:
        images = [*self._pixels, None]
        for place, shape in enumerate(header["shapes"]):
            if shape:  # copied, or one still view would keep a whole message alive
                images[place] = np.frombuffer(message, np.uint8, math.prod(shape), offset).reshape(shape).copy()
                offset += math.prod(shape)
        *self._pixels, overview = images
        frames = [
            Frame(pixels, self._source, health=health, region=region, scene=scene, **header["stamps"])
            for region, (health, scene), pixels in zip(self._regions, header["views"], self._pixels, strict=True)
        ]
        return Shot(frames, overview, header["time_s"])

    def _damage(self) -> str | None:
        assert self._log
        self._log.seek(0)
        found = next(filter(None, map(_DAMAGE.search, self._log)), None)
        return f"cut or damaged: {found[0].decode(errors='replace').strip()}" if found else None

    def kill(self) -> None:
        """Safe from any thread. It ends the iteration."""
        if not self._holds_device:
            self._child.kill()
            return
        self._child.terminate()
        last_resort = threading.Timer(RELEASE_S, self._child.kill)
        last_resort.daemon = True
        last_resort.start()

    def close(self) -> None:
        self.kill()
        with suppress(subprocess.TimeoutExpired):  # a process stuck in a driver can outlive SIGKILL
            self._child.wait(RELEASE_S + 0.5)
        for handle in (self._frames, self._child.stdin, self._log):
            if handle:
                handle.close()
