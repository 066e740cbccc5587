"""Video files and network streams, through PyAV. Unlike OpenCV, it tells of damage and gives each frame's shape."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from ottad.config import uris
from ottad.stream.images import MAX_PIXELS, BadMediaError, check_size, decode
from ottad.stream.opening import SLOW_START_S, Opening, Picture
from ottad.types import Pixels

_USUAL_FPS = 25.0
_MOST_SNAPSHOT_BYTES = 64_000_000
_RESTART_S = 0.5  # a step back in time that marks a join


class Decoder:
    """Iterating gives pictures, and None for data that holds none yet. A file is read to its end, damaged or not."""

    def __init__(self, opening: Opening) -> None:
        self._opening, self._live = opening, uris.is_live(opening.uri)
        self._reformatter = VideoReformatter()
        self._damage: str | None = None
        self._frames = self._packets = 0
        self.was_snapshot = False
        self._time_s = self._offset_s = 0.0

    def __iter__(self) -> Iterator[Picture | None]:
        with self._explaining(), self._open() as container:
            if (stream := container.streams.best("video")) is None or stream.codec_context is None:
                raise BadMediaError("has no video that can be decoded")
            assert isinstance(stream, av.VideoStream)
            check_size(stream.codec_context.width, stream.codec_context.height)
            yield from self._pictures(container, stream)
            if not self._live:
                self._check_whole(container, stream)
            of_images = container.format.name.endswith(("_pipe", "image2", "mjpeg"))
            self.was_snapshot = self._opening.uri.startswith("http") and of_images and self._packets == 1

    def fetch(self) -> bytes:
        """The URL's bytes as they are, with the same login and trust as a stream."""
        data = bytearray()
        with self._explaining(), self._open("data", raw_packet_size=str(2**18)) as container:
            for packet in container.demux():
                data += bytes(packet)
                if len(data) > _MOST_SNAPSHOT_BYTES:
                    raise BadMediaError(f"its snapshot is over the limit of {_MOST_SNAPSHOT_BYTES // 10**6} MB")
        return bytes(data)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (av.HTTPUnauthorizedError, av.HTTPForbiddenError):
            raise BadMediaError(
                "the login is refused. If it is right, set the camera's digest to MD5: FFmpeg may lack its SHA-256"
            ) from None
        except av.FFmpegError as error:  # its own text has the URL
            raise BadMediaError(self._cause(error)) from None

    def _cause(self, error: av.FFmpegError) -> str:
        if not self._live:
            return (
                f"cut or damaged after {self._frames} frames"
                if self._frames
                else "not a video, or a cut or damaged one"
            )
        if isinstance(error, av.ExitError | TimeoutError):
            return "it fell silent"
        return "the connection broke" if error.errno == errno.EIO else str(error.strerror)

    def _open(self, kind: str | None = None, **more: str) -> InputContainer:
        """Only silence counts against `timeout_s`, so a stream may take its time to reach a keyframe."""
        uri, timeout_s = self._opening.uri, self._opening.timeout_s
        if not self._live:  # by its descriptor, since FFmpeg reads patterns and protocols into a name
            name = uri if uri.isprintable() else f"/dev/fd/{os.open(uri, os.O_RDONLY)}"
            return av.open(f"file:{name}", "r")
        from ottad.stream.tls import tls_options

        silence = str(int(timeout_s * 1e6))
        options = {"rtsp_transport": "tcp", "timeout": silence, "rw_timeout": silence, "analyzeduration": "500000"}
        timeouts = timeout_s + SLOW_START_S, timeout_s
        options |= more | tls_options(self._opening)
        return av.open(uri, "r", kind, container_options=options, timeout=timeouts)

    def _pictures(self, container: InputContainer, stream: av.VideoStream) -> Iterator[Picture | None]:
        codec = stream.codec_context
        codec.thread_count = 1  # frame threads would add latency, and take cores from the model
        codec.options = {"max_pixels": str(MAX_PIXELS)}
        # FFmpeg's colour conversion is up to a grey level darker than a JPEG file's, which matters at night.
        as_files = codec.name == "mjpeg" and self._opening.uri.startswith("http")
        stated, first = stream.sample_aspect_ratio, codec.sample_aspect_ratio
        aspects: dict[tuple[int, int], float] = {}  # by size, since frames leave the decoder late
        for packet in container.demux(stream):
            self._packets += packet.size > 0
            if as_files:
                yield Picture(0.0, partial(_jpeg, bytes(packet))) if packet.size else None
                continue
            frames = self._decode(packet)
            aspect = stated if codec.sample_aspect_ratio == first else codec.sample_aspect_ratio
            aspects[codec.width, codec.height] = float(aspect or 1)
            for frame in frames:
                pixels = partial(self._upright, frame, aspects.get((frame.width, frame.height), 1))
                yield Picture(self._clock(frame, stream), pixels)
            if not frames:
                yield None

    def _decode(self, packet: av.Packet) -> list[av.VideoFrame]:
        try:
            frames = packet.decode()
        except av.FFmpegError:
            frames, whole = [], False
        else:
            whole = not any(frame.is_corrupt for frame in frames)
        if not whole:
            self._damage = self._damage or f"cut or damaged near frame {self._frames}"
        return frames

    def _clock(self, frame: av.VideoFrame, stream: av.VideoStream) -> float:
        """From 0, and never backwards, even where recordings were joined."""
        step_s = 1 / _frame_rate(stream) if self._frames else 0
        own_s = self._frames / _frame_rate(stream) if frame.time is None else frame.time
        if not self._frames or own_s + self._offset_s < self._time_s - _RESTART_S:
            self._offset_s = self._time_s + step_s - own_s
        self._time_s = max(self._time_s, own_s + self._offset_s)
        self._frames += 1
        return self._time_s

    def _upright(self, frame: av.VideoFrame, aspect: float) -> Pixels:
        width = max(1, round(frame.width * aspect))
        check_size(width, frame.height)
        rgb = self._reformatter.reformat(frame, width, frame.height, "rgb24", threads=1)
        return np.rot90(np.asarray(rgb.to_ndarray(), np.uint8), round(frame.rotation / 90))

    def _check_whole(self, container: InputContainer, stream: av.VideoStream) -> None:
        """Other containers' cuts show in FFmpeg's log, and their counts may take in frames that are edited out."""
        if not self._frames:
            raise BadMediaError("has no frames")
        promised = stream.frames if container.format.name == "avi" else 0
        if max(self._frames, round(self._time_s * _frame_rate(stream)) + 1) < promised:
            raise BadMediaError(f"cut: it ends after {self._frames} of {promised} frames")
        if self._damage:
            raise BadMediaError(self._damage)


def _jpeg(data: bytes) -> Pixels | None:
    with suppress(BadMediaError):
        return decode(data)
    return None


def _frame_rate(stream: av.VideoStream) -> float:
    fps = float(stream.average_rate or 0)
    return fps if 0.01 <= fps <= 1000 else _USUAL_FPS
