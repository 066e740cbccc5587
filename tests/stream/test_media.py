import io
import os

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage import data
from timm.data import create_transform

from ottad.errors import UsageError
from ottad.stream import images
from ottad.stream.geometry import Cutter
from ottad.stream.images import BadMediaError
from ottad.stream.resampling import Axis, resample
from ottad.types import InputSpec
from tests.support import cli
from tools.rig.pictures import pictures, write_images

SPEC = InputSpec(32, 32)
CORNER = np.zeros((32, 64, 3), np.uint8)
CORNER[:16, :32] = (255, 0, 0)


def saved(image, kind, **how):
    image.save(file := io.BytesIO(), kind, **how)
    return file.getvalue()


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


@given(*[st.integers(1, 90)] * 4, st.sampled_from(["nearest", "bilinear", "bicubic", "lanczos"]))
def test_resampling_is_pillows(height, width, rows, columns, kind):
    pixels = np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8)
    theirs = np.asarray(Image.fromarray(pixels).resize((columns, rows), Image.Resampling[kind.upper()]))
    ours = resample(pixels, Axis(0, height, rows), Axis(0, width, columns), kind)
    assert np.abs(ours.astype(int) - theirs).max() <= 2


def test_a_long_strip_is_cut_in_little_memory():
    assert Cutter(InputSpec(224, 224, 1, "squash"))(np.full((4, 400_000, 3), 7, np.uint8)).mean() == 7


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


@given(st.integers(40, 700), st.integers(40, 700), st.sampled_from(["center", "squash", "border"]), st.floats(0.8, 1))
def test_what_is_said_to_be_kept_is_what_is_seen(height, width, mode, crop):
    ramp = np.broadcast_to(np.linspace(0, 255, width).round().astype(np.uint8)[:, None], (height, width, 3))
    cut = Cutter(InputSpec(64, 64, crop, mode))
    left, _, wide, _ = cut.kept(height, width)
    seen = cut(np.ascontiguousarray(ramp))[32, :, 0] / 255
    assert (seen.min(), seen.max()) == pytest.approx((left, left + wide), abs=0.12 if mode == "border" else 0.03)


def test_a_picture_that_is_not_read_is_named(toy, tmp_path, caplog):
    write_images(tmp_path / "0", pictures(2))
    (tmp_path / "0" / "IMG_1.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    cli("calibrate", tmp_path, "--model", toy, "--out", tmp_path / "site")
    assert "IMG_1.HEIC: HEIC images aren't read" in caplog.text


def test_a_folder_whose_name_is_not_text(toy, tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    write_images(tmp_path / "plain" / "0", pictures(2)).parent.rename(folder)
    outputs = ["--json", folder / "r.json", "--predictions", folder / "p.csv", "--report", folder / "r.html"]
    cli("replay", folder, "--model", toy, *outputs)
    cli("calibrate", folder, "--model", toy, "--out", folder / "site")
    assert "caf" in (folder / "r.json").read_text()
    for text in ("adapt: {calibration: site}", "state: {dir: state}", "model: {name: 'local-dir:.'}"):
        (folder / "c.yaml").write_text(text)
        with pytest.raises(UsageError, match="isn't UTF-8"):
            cli("check", "--config", folder / "c.yaml")
