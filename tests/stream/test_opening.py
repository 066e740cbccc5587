"""Cameras that are encrypted, fussy or slow to start, and devices."""

import json
import os
import ssl
import subprocess
import time
from contextlib import ExitStack, closing

import pytest

from ottad.errors import UsageError
from ottad.stream.geometry import Cutter
from ottad.stream.opening import Opening
from ottad.stream.splitter import Shot
from ottad.stream.video import VideoProcess
from ottad.types import InputSpec
from tools.rig.camera import MjpegCamera, free_port
from tools.rig.daemon import until
from tools.rig.playing import configured

WHOLE_FRAME = {"": Cutter(InputSpec(32, 32))}


def first_from(uri, **how):
    with closing(VideoProcess(Opening(uri, **how), WHOLE_FRAME)) as video:
        return next(iter(video))


@pytest.fixture
def certify(tmp_path, program):
    def make(name, *more):
        key = ["-newkey", "rsa:2048", "-nodes", "-keyout", f"{name}.key", "-out", f"{name}.pem", "-subj", f"/CN={name}"]
        subprocess.run([program("openssl"), "req", "-x509", *key, *more], cwd=tmp_path, check=True, capture_output=True)
        return str(tmp_path / f"{name}.pem"), str(tmp_path / f"{name}.key")

    return make


def serving(files):
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(*files)
    return MjpegCamera(tls=context)


def test_a_self_signed_camera_opens_only_if_its_certificate_is_given(certify):
    with serving(own := certify("IPC")) as camera:
        assert isinstance(first_from(camera.url, certificate=own[0]), Shot)
        assert "not trusted" in first_from(camera.url)
        assert "not trusted" in first_from(camera.url, certificate=certify("other")[0])


def test_an_authority_vouches_only_for_the_address_that_it_named(certify, monkeypatch):
    authority, key = certify("authority")
    signed = ["-CA", authority, "-CAkey", key, "-addext", "basicConstraints=CA:FALSE", "-addext"]
    with serving(certify("a", *signed, "subjectAltName=DNS:elsewhere.example")) as camera:
        assert "not trusted" in first_from(camera.url, certificate=authority)
    with serving(certify("b", *signed, "subjectAltName=IP:127.0.0.1")) as camera:
        assert isinstance(first_from(camera.url, certificate=authority), Shot)
        monkeypatch.setenv("SSL_CERT_FILE", authority)
        assert isinstance(first_from(camera.url), Shot)


def test_encrypted_rtsp_that_is_slow_to_reach_a_keyframe(certify, program, tmp_path):
    (certificate, key), plain, port = certify("IPC"), free_port(), free_port()
    settings = dict.fromkeys(["rtmp", "hls", "webrtc", "srt"], False) | {
        "rtspTransports": ["tcp"],
        "paths": {"cam": {}},
    }
    settings |= {"rtspAddress": f"127.0.0.1:{plain}", "rtspsAddress": f"127.0.0.1:{port}", "rtspEncryption": "optional"}
    (tmp_path / "m.yml").write_text(json.dumps(settings | {"rtspServerCert": certificate, "rtspServerKey": key}))
    feed = "-v quiet -re -f lavfi -i testsrc2=s=160x120:r=10 -c:v libx265 -preset ultrafast -tune zerolatency"
    feed += (
        f" -x265-params keyint=60:scenecut=0:log-level=none -rtsp_transport tcp -f rtsp rtsp://127.0.0.1:{plain}/cam"
    )
    with ExitStack() as stack:
        server = stack.enter_context(
            subprocess.Popen([program("mediamtx"), "m.yml"], stdout=subprocess.PIPE, cwd=tmp_path)
        )
        stack.callback(server.kill)
        assert any(b"[RTSPS]" in line for line in server.stdout)
        stack.callback(
            stack.enter_context(subprocess.Popen([program("ffmpeg"), *feed.split()], stdin=subprocess.DEVNULL)).kill
        )
        assert any(b"is publishing" in line or b"is available" in line for line in server.stdout)
        time.sleep(0.5)
        shot = first_from(f"rtsps://127.0.0.1:{port}/cam", certificate=certificate, timeout_s=2)
    assert isinstance(shot, Shot) and shot.frames[0].pixels.std() > 50


def test_a_refused_login_names_the_digest():
    with MjpegCamera(authorization="nobody") as camera:
        camera.challenge = 'Digest realm="camera", nonce="1", algorithm=SHA-256, qop="auth"'
        assert "SHA-256" in first_from(camera.url.replace("//", "//me:guess@"))


DEVICE = """
import os, pathlib, time, cv2, numpy

class Device:
    def __init__(self, *_): self.asked = {}
    def isOpened(self): return True
    def set(self, name, value): self.asked[name] = value
    def get(self, name): return min(self.asked.get(name, 480), 1280)
    def grab(self): return time.sleep(0.02) is None
    def retrieve(self): return True, numpy.zeros((48, 64, 3), "uint8")
    def release(self): pathlib.Path(os.environ["RELEASED"]).write_text(repr([*self.asked.values()]))

cv2.VideoCapture = Device
"""


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Stands in for a USB camera in the decoder's process. Gives the file that it writes when it is released."""
    (tmp_path / "sitecustomize.py").write_text(DEVICE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("RELEASED", str(tmp_path / "released"))
    return tmp_path / "released"


def test_a_device_is_asked_for_its_mode_and_released_when_the_daemon_stops(daemon, released):
    run = daemon({"sources": [{"uri": "/dev/video999", "size": [1280, 720], "fps": 10, "format": "MJPG"}]})
    run.until(run.predictions)
    assert run.stop() == 0
    assert until(released.exists, 2) and released.read_text() == repr(
        [int.from_bytes(b"MJPG", "little"), 1280, 720, 10.0]
    )


def test_a_size_that_a_source_cannot_give_is_named(released):
    assert "nearest is [1280, 1080]" in first_from("/dev/video999", size=(1920, 1080))
    with pytest.raises(UsageError, match=r"`sources.0.fps` is only for a camera's number"):
        configured(sources=[{"uri": "rtsp://camera.example", "fps": 5}])
