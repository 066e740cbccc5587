"""Live sources that start late, stop, hang and come back."""

import base64
import json
import os
import signal
import subprocess
import urllib.request
from itertools import pairwise

import psutil
import pytest

from tests.support import PASSWORD, PASSWORD_CORE
from tools.rig.camera import MjpegCamera, free_port
from tools.rig.daemon import until
from tools.rig.pictures import pictures


class RtspCamera:
    """MediaMTX on loopback, fed by FFmpeg."""

    def __init__(self, folder, program):
        self.port, self.processes, self._program = free_port(), [], program
        self.url, self._config = f"rtsp://127.0.0.1:{self.port}/cam", folder / "mediamtx.yml"
        off = dict.fromkeys(["rtmp", "hls", "webrtc", "srt"], False)
        rtsp = {"rtspAddress": f"127.0.0.1:{self.port}", "rtspTransports": ["tcp"], "paths": {"cam": {}}}
        self._config.write_text(json.dumps({"logLevel": "info", **off, **rtsp}))
        program("mediamtx"), program("ffmpeg")

    def start(self):
        self.stop()
        server = subprocess.Popen(
            [self._program("mediamtx"), self._config], stdout=subprocess.PIPE, cwd=self._config.parent
        )
        self.processes = [server]
        assert any(b"[RTSP]" in line for line in server.stdout)
        feed = "-v quiet -re -f lavfi -i testsrc2=s=160x120:r=10 -c:v libx264 -preset ultrafast -tune zerolatency -g 10"
        feed += f" -pix_fmt yuv420p -rtsp_transport tcp -f rtsp {self.url}"
        self.processes.append(subprocess.Popen([self._program("ffmpeg"), *feed.split()], stdin=subprocess.DEVNULL))

    def hang(self):
        self.processes[0].send_signal(signal.SIGSTOP)

    def stop(self):
        while self.processes:
            with self.processes.pop() as process:
                process.kill()


@pytest.fixture(params=["mjpeg", "rtsp"])
def camera(request, tmp_path, program):
    camera = MjpegCamera() if request.param == "mjpeg" else RtspCamera(tmp_path, program)
    yield camera
    camera.stop()


def test_a_faulty_camera_comes_back_and_never_holds_up_another(daemon, camera):
    def resumes():
        seen = len(run.predictions("faulty"))
        camera.stop(), camera.start()
        run.until(lambda: len(run.predictions("faulty")) > seen + 5, timeout_s=15)

    with MjpegCamera() as steady:
        sources = [{"name": "faulty", "uri": camera.url, "timeout_s": 2}, {"name": "steady", "uri": steady.url}]
        run = daemon({"sources": sources})
        run.until(lambda: run.statuses() and run.statuses()[-1].sources["faulty"].state == "lost")
        assert run.statuses()[-1].health == "degraded"
        resumes()
        for fault in (camera.stop, camera.hang):
            lost = len(run.events("source_lost"))
            fault()
            run.until(lambda lost=lost: len(run.events("source_lost")) > lost, timeout_s=15)
            resumes()
        camera.hang()
        decoders = psutil.Process(run.process.pid).children()
        assert run.stop() == 0
    assert len(run.events("source_restored")) == 3 and run.log.count("source_lost faulty") == 1
    indexes, arrivals = zip(
        *((p.frame, p.captured_at + p.latency_ms / 1000) for p in run.predictions("steady")), strict=True
    )
    assert indexes == tuple(sorted(set(indexes))) and max(b - a for a, b in pairwise(arrivals)) < 2
    for source in run.statuses()[-1].sources.values():
        assert source.read == source.published + sum(source.drops.values())
    until(lambda: not any(each.is_running() and each.status() != "zombie" for each in decoders), 5)


def test_a_new_resolution_a_black_frame_and_a_decoder_that_hangs_or_dies(daemon):
    with MjpegCamera() as camera:
        run = daemon({"sources": [{"uri": camera.url, "timeout_s": 1}]})
        run.until(run.predictions)
        camera.show([frame * 0 for frame in pictures(1, size=(200, 90))])
        run.until(lambda: run.predictions()[-1].health == "black")
        for count, number in enumerate((signal.SIGSTOP, signal.SIGKILL), 1):
            psutil.Process(run.process.pid).children()[0].send_signal(number)
            run.until(lambda count=count: len(run.events("source_restored")) >= count, timeout_s=20)


def test_the_password_reaches_the_camera_and_nothing_else(daemon):
    header = "Basic " + base64.b64encode(f"me:{PASSWORD}".encode()).decode()
    with MjpegCamera(authorization=header) as camera:
        sources = [
            {"name": "env", "uri": camera.url.replace("//", "//me@"), "password_env": "DOOR"},
            {"name": "inline", "uri": camera.url.replace("//", f"//me:{PASSWORD}@")},
            {"name": "wrong", "uri": camera.url.replace("//", f"//you:{PASSWORD}@") + f"?token={PASSWORD_CORE}"},
            {"name": "dead", "uri": f"rtsp://me:{PASSWORD}@127.0.0.1:{free_port()}/x"},
        ]
        listen = f"127.0.0.1:{free_port()}"
        run = daemon({"sources": sources, "http": {"listen": listen}}, env=os.environ | {"DOOR": PASSWORD})
        run.until(lambda: run.predictions("env") and run.predictions("inline") and len(run.events("source_lost")) == 2)
        shown = [urllib.request.urlopen(f"http://{listen}/{page}").read().decode() for page in ("metrics", "live.json")]
        shown += [str(child.cmdline()) for child in psutil.Process(run.process.pid).children()]
        shown += [str(run.ask(*arguments)) for arguments in (["status", "--json"], ["check"])]
        assert PASSWORD_CORE not in "".join(shown) and not run.predictions("wrong")


def test_overload_drops_are_counted_and_the_flop_budget_holds(daemon):
    with MjpegCamera(fps=100) as camera:
        run = daemon({"sources": [camera.url], "budget": {"gflops_per_s": 0.03}, "adapt": {"method": "cotta"}})
        run.until(lambda: len(run.statuses()) > 12)
        assert run.stop() == 0
    final = run.statuses()[-1].sources["cam0"]
    assert final.drops["gflops"] > 0 and final.read == len(run.predictions()) + sum(final.drops.values())
    assert 0 < max(status.budget["gflops_per_s"].used for status in run.statuses()) <= 0.03
