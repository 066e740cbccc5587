import os
import subprocess
from contextlib import closing
from itertools import islice

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from ottad.stream import images
from ottad.stream.geometry import Cutter
from ottad.stream.images import BadMediaError
from ottad.stream.opening import Opening
from ottad.stream.video import VideoProcess
from ottad.types import InputSpec
from tests.support import write_clip
from tools.rig.camera import MjpegCamera
from tools.rig.pictures import pictures

SPEC = InputSpec(32, 32)
CORNER = np.zeros((32, 64, 3), np.uint8)
CORNER[:16, :32] = (255, 0, 0)


def frames_of(path, cutter=None, **how):
    with closing(VideoProcess(Opening(str(path)), {"": cutter or Cutter(SPEC)}, **how)) as video:
        return [shot.frames[0] for shot in video]


@pytest.fixture
def ffmpeg(program):
    return lambda *arguments: subprocess.run([program("ffmpeg"), "-v", "error", *map(str, arguments)], check=True)


def test_a_video_is_read_whole_in_rgb_whatever_its_name(tmp_path):
    path = write_clip(tmp_path / "a.avi", 12, size=(32, 32)).rename(tmp_path / os.fsdecode(b"50%d \xff.avi"))
    frames = frames_of(path)
    assert [frame.index for frame in frames] == list(range(12))
    assert np.array_equal([frame.pixels for frame in frames], pictures(12))


def test_the_frame_rate_cap_follows_the_videos_own_time(tmp_path):
    assert [frame.index for frame in frames_of(write_clip(tmp_path / "a.avi", 13), max_fps=3)] == [0, 4, 8, 12]


def test_a_phones_rotation_is_applied(tmp_path, ffmpeg):
    Image.fromarray(CORNER).save(tmp_path / "a.png")
    ffmpeg("-i", tmp_path / "a.png", "-pix_fmt", "yuv420p", tmp_path / "a.mp4")
    ffmpeg("-i", tmp_path / "a.mp4", "-c", "copy", "-metadata:s:v", "rotate=90", tmp_path / "b.mp4")
    ffmpeg("-i", tmp_path / "b.mp4", tmp_path / "b.png")
    (frame,) = frames_of(tmp_path / "b.mp4", Cutter(InputSpec(64, 32)))
    assert np.abs(frame.pixels.astype(int) - images.Album().read(tmp_path / "b.png")).mean() < 5


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "mov"])
@pytest.mark.parametrize("harm", ["cut", "zeroed"])
def test_a_cut_or_damaged_video_never_passes_for_finished(tmp_path, ffmpeg, suffix, harm):
    path, fast = tmp_path / f"a.{suffix}", ["-movflags", "faststart"] * (suffix == "mp4")
    ffmpeg("-f", "lavfi", "-i", "testsrc2=s=160x120:d=3", "-pix_fmt", "yuv420p", *fast, path)
    assert len(frames_of(path)) == 75
    whole = path.read_bytes()
    half = len(whole) // 2
    path.write_bytes(whole[:half] + (b"" if harm == "cut" else bytes(half // 4) + whole[half + half // 4 :]))
    with pytest.raises(BadMediaError, match="cut"):
        frames_of(path)


def test_a_variable_rate_and_a_longer_sound_track_are_not_cuts(tmp_path, ffmpeg):
    inputs = ["-f", "lavfi", "-i", "testsrc2=s=160x120:d=2", "-f", "lavfi", "-i", "sine=d=4"]
    ffmpeg(*inputs, "-vf", "select=lt(mod(n\\,10)\\,4)", "-vsync", "vfr", tmp_path / "a.mkv")
    assert len(frames_of(tmp_path / "a.mkv")) == 20


def test_a_camera_of_jpegs_gives_the_pixels_of_the_same_files_and_passes_over_a_damaged_one():
    with MjpegCamera(fps=50, frames=[frame // 10 for frame in pictures(8)]) as camera:
        camera.jpegs[3] = camera.jpegs[3][:200]
        with closing(VideoProcess(Opening(camera.url), {"": Cutter(SPEC)})) as video:
            frames = [shot.frames[0] for shot in islice(video, 14)]
    assert [frame.index for frame in frames] == [index for index in range(16) if index % 8 != 2]
    for frame in frames:
        assert np.array_equal(frame.pixels, images.decode(camera.jpegs[(frame.index + 1) % 8]))


def circle(width, height):
    pixels = np.full((height, width, 3), 30, np.uint8)
    return cv2.circle(pixels, (width // 2, height // 2), min(width, height) // 3, (220, 220, 220), -1)


def roundness(frame):
    bright = frame.pixels[..., 0] > 128
    return bright.any(0).sum() / bright.any(1).sum()


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_pixels_that_are_not_square_are_shown_as_meant(tmp_path, ffmpeg, suffix):
    Image.fromarray(circle(320, 180)).save(tmp_path / "a.png")
    ffmpeg(
        "-loop",
        1,
        "-i",
        tmp_path / "a.png",
        "-t",
        0.2,
        "-vf",
        "scale=160:180,setsar=2,format=yuv420p",
        tmp_path / f"a.{suffix}",
    )
    assert roundness(frames_of(tmp_path / f"a.{suffix}")[0]) == pytest.approx(1, abs=0.1)


def test_joined_parts_each_keep_their_shape_and_their_frames(tmp_path, ffmpeg):
    for name, size in {"a": (640, 360), "b": (360, 480)}.items():
        Image.fromarray(circle(*size)).save(tmp_path / "a.png")
        ffmpeg(
            "-loop",
            1,
            "-i",
            tmp_path / "a.png",
            "-t",
            2,
            "-c:v",
            "libx264",
            "-pix_fmt",
            "yuv420p",
            tmp_path / f"{name}.ts",
        )
    (joined := tmp_path / "c.ts").write_bytes((tmp_path / "a.ts").read_bytes() + (tmp_path / "b.ts").read_bytes())
    assert [*map(roundness, frames_of(joined))] == pytest.approx([1] * 100, abs=0.15)
    assert len(frames_of(joined, max_fps=5)) == 20


def test_a_packet_that_cannot_be_decoded_is_never_a_quiet_end(tmp_path, ffmpeg):
    ffmpeg("-f", "lavfi", "-i", "testsrc2=s=160x120:d=3", "-c:v", "libvpx", path := tmp_path / "a.webm")
    with av.open(path) as video:
        packet = bytes(list(video.demux(video=0))[30])
    path.write_bytes(path.read_bytes().replace(packet, b"\xff" * 24 + packet[24:]))
    with pytest.raises(BadMediaError, match="damaged near frame 30"):
        frames_of(path)
