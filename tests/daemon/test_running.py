"""The real daemon, in a process of its own, on files."""

import json
import os
import re
import signal
import socket
from functools import partial
from unittest.mock import Mock

import jsonschema
import pytest
import torch
import zmq

from ottad.budget.headroom import cgroup_headroom
from ottad.errors import UsageError
from ottad.model import runtime
from tests.forked import Forked
from tests.support import LABELS, cli, write_clip
from tools.rig.camera import MjpegCamera
from tools.rig.daemon import command, spawn, until
from tools.rig.pictures import pictures, write_images

TENT = {"adapt": {"method": "tent"}}


def test_every_frame_of_every_file_arrives_once_and_in_order(daemon, tmp_path):
    folder = write_images(tmp_path / "stills", pictures(12))
    (folder / "5.png").write_bytes(b"not a picture")
    sources = [write_clip(tmp_path / "cam1.avi", 150), write_clip(tmp_path / "cam10.avi", 40), folder]
    run = daemon({"sources": sources, "publish": {"change_frames": 2}} | TENT)
    assert run.finish() == 0, run.log
    for name, frames in {"cam1": range(150), "cam10": range(40), "stills": [*range(5), *range(6, 12)]}.items():
        assert [p.frame for p in run.predictions(name)] == list(frames)
        assert [p.seq for p in run.predictions(name)] == list(range(len(frames)))
    first, last = run.predictions("cam1")[0], run.predictions("cam1")[-1]
    assert first.model_version == 0 < last.model_version
    assert sorted(top.label for top in first.top) == sorted(LABELS) and first.top[0].score >= first.top[1].score
    final = run.statuses()[-1].sources["stills"]
    assert (final.read, final.published, final.drops) == (12, 11, {"bad_image": 1})
    assert "5.png" in run.log and "runs on " in run.log
    validator = jsonschema.Draft202012Validator(json.loads(cli("schema", "messages")))
    kinds = {message.family: message for message in run.messages}
    assert kinds.keys() >= {"prediction", "change", "status"}
    assert all(validator.is_valid(message.model_dump()) for message in kinds.values())


def test_a_cut_video_fails_while_the_others_finish(daemon, tmp_path):
    cut = write_clip(tmp_path / "cut.avi", 60)
    cut.write_bytes(cut.read_bytes()[: cut.stat().st_size // 2])
    run = daemon({"sources": [cut, write_clip(tmp_path / "whole.avi", 60)]})
    assert run.finish() == 1
    assert [event.source for event in run.events("source_failed")] == ["cut"]
    assert len(run.predictions("whole")) == 60 and 0 < len(run.predictions("cut")) < 60


def test_clients_and_refusals_do_not_import_torch(short_path):
    asked = [["--help"], ["status"], ["run", "--source", short_path / "missing.mp4"], ["subscribe", "--topic", "evnt"]]
    for arguments, said in zip(asked, ["Usage", "no daemon is running", "No such file", "mean `event`"], strict=True):
        result = command(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
        assert said in result.stdout + result.stderr and " torch" not in result.stderr


def test_notify_protocol_and_reload(daemon, short_path, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{short_path}/notify")
        systemd.settimeout(60)

        def heard_until(start):
            heard = [systemd.recv(4096).decode()]
            while not heard[-1].startswith(start):
                heard.append(systemd.recv(4096).decode())
            return heard

        config = {"sources": [write_clip(tmp_path / "a.avi", 50), {"name": "none", "uri": "/dev/video999"}]} | TENT
        run = daemon(
            config, env=os.environ | {"NOTIFY_SOCKET": f"@{short_path}/notify", "WATCHDOG_USEC": "400000"}, launch=spawn
        )
        assert heard_until("READY=1")[0].startswith("EXTEND_TIMEOUT_USEC=")
        heard_until("WATCHDOG=1")
        run.until(lambda: len(run.predictions()) == 50)

        run.file.write_text("budget: {max_bach: 1}")
        run.process.send_signal(signal.SIGHUP)
        assert re.fullmatch(r"RELOADING=1\nMONOTONIC_USEC=\d+", heard_until("RELOADING")[-1])
        heard_until("READY=1")
        assert "max_bach" in run.until(lambda: run.events("reload_rejected"))[0].reason

        config["sources"][0] = {"name": "a", "uri": write_clip(tmp_path / "b.avi", 20)}
        run.write(run.config | config | {"budget": {"gflops_per_s": 7}})
        run.process.send_signal(signal.SIGHUP)
        run.until(lambda: len(run.predictions()) == 70 and run.statuses()[-1].budget["gflops_per_s"].limit == 7)
        assert run.predictions()[50].model_version > run.predictions()[49].model_version

        # A config that never finishes reading holds up the inference loop, and only that.
        run.file.unlink()
        os.mkfifo(run.file)
        run.process.send_signal(signal.SIGHUP)
        heard_until("RELOADING=1\n"), heard_until("RELOADING=1\n")
        systemd.settimeout(1.5)
        with pytest.raises(TimeoutError):
            for _ in range(3):
                heard_until("WATCHDOG=1")
        assert run.stop() == 0
        heard_until("STOPPING=1")


def test_sigterm_during_start_up_ends_with_0(daemon, tmp_path):
    run = daemon({"sources": [write_clip(tmp_path / "a.avi", 2)]}, launch=spawn)
    until((run.folder / "control").exists)
    assert run.stop() == 0


def test_a_stuck_subscriber_neither_stalls_nor_holds_up_the_exit(daemon, short_path, tmp_path):
    with zmq.Context() as context, context.socket(zmq.SUB) as stuck:
        stuck.rcvhwm, stuck.linger = 1, 0
        stuck.subscribe("")
        stuck.connect(f"ipc://{short_path}/out")
        run = daemon({"sources": [write_clip(tmp_path / "a.avi", 3000, size=(32, 32)), "/dev/video999"]})
        run.until(lambda: len(run.predictions()) == 3000)
        assert run.stop() == 0


def test_a_budget_that_cannot_be_met_is_refused_with_one_that_can(toy):
    flags = ["check", "--model", toy, "--method", "tent"]
    for key, slack in {"gflops_per_s": 1, "latency_ms": 10}.items():
        with pytest.raises(UsageError, match=f"`budget.{key}`") as refusal:
            cli(*flags, f"--set=budget.{key}=0.00001")
        flags.append(f"--set=budget.{key}={slack * float(str(refusal.value).split()[-1])}")
    refused = command(*flags, "--set=budget.memory_mb=1")  # in a process of its own, whose memory is what counts
    assert refused.returncode == 2 and "`budget.memory_mb`" in refused.stderr
    flags.append(f"--set=budget.memory_mb={refused.stderr.split()[-1]}")
    plan = command(*flags)
    assert plan.returncode == 0 and all(row in plan.stdout for row in ("batch size", "updates", "memory", "frames/s"))


def test_memory_stays_under_its_budget_while_it_updates(daemon, tmp_path):
    config = {
        "model": {"name": "vit_tiny_patch16_224.augreg_in21k_ft_in1k", "device": "cpu"},
        "sources": [write_clip(tmp_path / "a.avi", 96)],
    }
    run = daemon(config | TENT | {"budget": {"max_batch": 128, "max_wait_ms": 2000, "memory_mb": 1500}}, launch=spawn)
    peak = run.peak_bytes()
    assert run.finish() == 0, run.log
    assert peak < 1500e6 and len(run.predictions()) == 96 and run.predictions()[-1].model_version > 0


def test_the_tightest_cgroup_above_counts(tmp_path):
    for place, limit, used in [("a", "1000", 700), ("a/b", "max", 200)]:
        (folder := tmp_path / place).mkdir()
        files = {"max": limit, "high": "max", "current": used, "stat": "anon 1\ninactive_file 50"}
        for name, text in files.items():
            (folder / f"memory.{name}").write_text(f"{text}\n")
    (tmp_path / "own").write_text("0::/a/b\n")
    assert cgroup_headroom(tmp_path, tmp_path / "own") == 350


FAULTY = """
import torch
from ottad import cli, methods

class Faulty(methods.BUILT_IN["tent"]):
    def step(self, x, learn):
        if len(x) > 8:
            raise {error}
        yield from super().step(x, learn)
        if len(x) > 4:
            self.student.parameters[0].data += 100
            raise {error}

methods.BUILT_IN["tent"] = Faulty
"""


@pytest.mark.parametrize(
    "error",
    [
        "torch.OutOfMemoryError()",
        "RuntimeError('CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`')",
        "RuntimeError('CUDA error: an illegal memory access')",
    ],
)
def test_out_of_memory_shrinks_and_a_poisoned_device_exits(daemon, tmp_path, error):
    config = {"sources": [write_clip(tmp_path / "a.avi", 64)], "budget": {"max_wait_ms": 5000}} | TENT
    run = daemon(config, launch=partial(Forked, prelude=FAULTY.format(error=error)))
    if "illegal" not in error:
        assert run.finish() == 0, run.log
        assert [p.frame for p in run.predictions()] == list(range(64))
        assert len(run.events("shrunk")) == 2 and not run.events("rollback") and run.predictions()[-1].model_version
    else:
        assert run.finish() == 1 and not list((run.folder / "state").glob("*.safetensors"))


def test_learning_resumes_after_it_ran_out_of_memory_on_one_frame(daemon):
    once = FAULTY.replace("len(x) > 4", "not vars(cli).setdefault('seen', [])").replace(
        "+= 100", "+= cli.seen.append(1) or 0"
    )
    with MjpegCamera(fps=10) as camera:
        config = {"sources": [camera.url], "budget": {"max_batch": 1}, "watchdog": {"enabled": False}} | TENT
        run = daemon(config, launch=partial(Forked, prelude=once.format(error="torch.OutOfMemoryError()")))
        assert "updates 0" in run.until(lambda: run.events("shrunk"))[0].reason
        run.until(lambda: run.events("grown") and run.predictions()[-1].model_version > 2, 20)


def test_an_integrated_gpus_memory_is_counted_once(monkeypatch):
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 100e6)
    for integrated, more in [(True, 0), (False, 100e6)]:
        monkeypatch.setattr(torch.cuda, "get_device_properties", Mock(return_value=Mock(is_integrated=integrated)))
        on_gpu, on_cpu = (runtime.used_bytes(torch.device(name)) for name in ("cuda", "cpu"))
        assert on_gpu - on_cpu == pytest.approx(more, abs=10e6)
