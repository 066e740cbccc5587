import io
import os
import subprocess
from contextlib import closing
from itertools import islice

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage import data
from timm.data import create_transform

from ottad.stream import images
from ottad.stream.geometry import Cutter
from ottad.stream.health import HealthCheck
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


def saved(image, kind, **how):
    image.save(file := io.BytesIO(), kind, **how)
    return file.getvalue()


def frames_of(path, cutter=None, **how):
    with closing(VideoProcess(Opening(str(path)), {"": cutter or Cutter(SPEC)}, **how)) as video:
        return [shot.frames[0] for shot in video]


@pytest.fixture
def ffmpeg(program):
    return lambda *arguments: subprocess.run([program("ffmpeg"), "-v", "error", *map(str, arguments)], check=True)


def test_images_come_out_upright_8_bit_rgb():
    assert np.array_equal(images.decode(saved(Image.fromarray(CORNER), "PNG")), CORNER)
    assert images.decode(saved(Image.new("L", (4, 4), 90), "PNG")).tolist() == [[[90] * 3] * 4] * 4
    assert (images.decode(saved(Image.new("RGBA", (4, 4), (9, 9, 9, 0)), "PNG")) == 255).all()
    (exif := Image.Exif())[0x0112] = 6
    turned = images.decode(saved(Image.fromarray(CORNER), "JPEG", exif=exif))
    assert turned.shape == (64, 32, 3) and turned[4, 28, 0] > 200


@pytest.mark.parametrize("bits", [10, 12, 16])
def test_deep_images_use_the_whole_range(bits):
    deep = (CORNER[..., ::-1] // 255).astype(np.uint16) * (2**bits - 1)
    assert np.array_equal(images.decode(cv2.imencode(".png", deep)[1].tobytes()), CORNER)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("share", [0, 0.6])
def test_a_cut_image_is_refused(kind, share):
    whole = saved(Image.fromarray(data.chelsea()), kind)
    with pytest.raises(BadMediaError, match="cut"):
        images.decode(whole[: int(share * len(whole))])


def test_a_huge_image_is_refused_from_its_header():
    with pytest.raises(BadMediaError, match="50 megapixels"):
        images.decode(saved(Image.new("1", (9000, 9000)), "PNG")[:200])


def test_a_folder_is_read_in_natural_order_without_strays(tmp_path):
    names = ["frame2.JPG", "Frame10.png", "größe.png", os.fsdecode(b"z\xff.png")]
    for name in [*names, "notes.txt", "._frame1.jpg", "Thumbs.db"]:
        (tmp_path / name).write_bytes(saved(Image.fromarray(CORNER), "PNG"))
    files = images.files_under(tmp_path)
    assert [file.name for file in files] == names
    assert np.array_equal(images.Album().read(files[-1]), CORNER)


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize(("size", "error"), [((451, 300), 0.1), ((200, 333), 0.1), ((1920, 1080), 1.0)])
def test_cutting_is_timms(mode, size, error):
    photo = cv2.resize(data.chelsea(), size, interpolation=cv2.INTER_CUBIC)
    transform = create_transform(
        224, interpolation="bicubic", crop_pct=0.9, crop_mode=mode, mean=(0.5,) * 3, std=(1,) * 3
    )
    theirs = (transform(Image.fromarray(photo)).permute(1, 2, 0).numpy() + 0.5) * 255
    assert np.abs(Cutter(InputSpec(224, 224, 0.9, mode))(photo) - theirs).mean() < (5 if mode == "border" else error)


@given(st.integers(1, 700), st.integers(1, 700), st.sampled_from(["center", "squash", "border"]), st.floats(0.8, 1.15))
def test_any_frame_is_cut_to_size(height, width, mode, crop):
    assert Cutter(InputSpec(32, 48, crop, mode))(np.zeros((height, width, 3), np.uint8)).shape == (32, 48, 3)


def test_the_region_is_taken_after_rotating_and_the_right_size_goes_in_as_it_is():
    assert (Cutter(SPEC, 90, (0.5, 0, 0.5, 0.5))(CORNER) == (255, 0, 0)).all()
    assert np.array_equal(Cutter(InputSpec(32, 64, 0.9))(CORNER), CORNER)


def test_health():
    random, check = np.random.default_rng(0), HealthCheck()
    photo = cv2.resize(data.chelsea(), (224, 224))
    noisy = (photo + random.normal(0, 100, photo.shape)).clip(0, 255)
    faint = photo.mean() + (photo - photo.mean()) * 0.05
    frames = [
        photo,
        photo,
        photo,
        noisy,
        faint,
        photo // 6,
        *(random.integers(0, top, photo.shape) for top in (4, 256)),
    ]
    assert [check(frame.astype(np.uint8)) for frame in frames] == [
        "ok",
        "ok",
        "frozen",
        "ok",
        "ok",
        "ok",
        "black",
        "noise",
    ]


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
