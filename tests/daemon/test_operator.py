"""Controls, metrics and the unit."""

import json
import os
import re
import stat
import subprocess
import sys
import urllib.error
import urllib.request

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from ottad.config import places
from tests.support import ROOT, cli
from tools.rig.camera import MjpegCamera, free_port
from tools.rig.daemon import command

UNIT = ROOT / "systemd" / "ottad.service"


@pytest.fixture
def run(daemon):
    with MjpegCamera() as camera:
        listen = f"127.0.0.1:{free_port()}"
        run = daemon(
            {"sources": [{"name": "door", "uri": camera.url}], "http": {"listen": listen}, "adapt": {"method": "tent"}}
        )
        run.url = f"http://{listen}"
        run.until(lambda: run.predictions() and run.predictions()[-1].model_version)
        yield run


def versions_of_next(run, count):
    seen = len(run.predictions())
    run.until(lambda: len(run.predictions()) >= seen + count)
    return {prediction.model_version for prediction in run.predictions()[seen:]}


def test_controls(run):
    assert stat.S_IMODE((run.folder / "control").stat().st_mode) == 0o660
    assert "door: running" in run.ask("status").stdout
    assert run.ask("freeze").returncode == 0 and json.loads(run.ask("status", "--json").stdout)["frozen"]
    assert len(versions_of_next(run, 10)) == 1
    assert "did you mean `door`" in run.ask("rollback", "--source", "dor").stderr
    assert run.ask("rollback").returncode == 0
    assert versions_of_next(run, 30) == {0} and run.events("rollback")[-1].reason == "the operator asked for it"
    assert run.ask("resume").returncode == 0 and len(versions_of_next(run, 20)) > 1

    lines = run.ask("subscribe", "--topic", "prediction/door", "--json", "--count", 2).stdout.splitlines()
    assert [json.loads(line)["schema"] for line in lines] == [1, 1]
    assert "closed" in run.ask("subscribe", "--topic", "prediction", "--count", 1).stdout

    other_state, other_control = f"--set=state.dir={run.folder}/b", f"--set=control.endpoint=ipc://{run.folder}/c"
    for flags, key in [
        ([], "state.dir"),
        ([other_state], "control.endpoint"),
        ([other_state, other_control], "publish.endpoint"),
    ]:
        second = run.ask("run", *flags)
        assert second.returncode == 1 and f"another ottad is using `{key}`" in second.stderr
    assert run.ask("status").returncode == 0 and run.stop() == 0
    assert run.ask("freeze").returncode == 1


def test_a_file_in_a_sockets_place_is_left_alone(short_path):
    (short_path / "precious").write_text("mine")
    result = command("run", "--source", "/dev/video999", f"--set=control.endpoint=ipc://{short_path}/precious")
    assert result.returncode == 2 and (short_path / "precious").read_text() == "mine"


def test_http(run):
    metrics = urllib.request.urlopen(f"{run.url}/metrics").read().decode()
    samples = {sample.name: sample for family in text_string_to_metric_families(metrics) for sample in family.samples}
    assert samples["ottad_frames_published_total"].value > 0 and samples["ottad_source_up"].labels == {"source": "door"}
    assert samples["ottad_memory_bytes"].value > 1e8 and 0 < samples["ottad_latency_seconds"].value < 5
    assert json.load(urllib.request.urlopen(f"{run.url}/health")) == {"health": "ok"}
    listening = [each.laddr.ip for each in psutil.Process(run.process.pid).net_connections() if each.status == "LISTEN"]
    assert listening == ["127.0.0.1"]
    refused = [({"headers": {"Host": "rebound.example"}}, 403), ({"method": "POST"}, 403), ({"method": "PUT"}, 501)]
    for request, code in refused:
        with pytest.raises(urllib.error.HTTPError, match=str(code)):
            urllib.request.urlopen(urllib.request.Request(f"{run.url}/live.json", **request))


def test_the_unit_verifies_and_is_hardened_with_devices_in_reach(program, tmp_path):
    text = UNIT.read_text()
    (unit := tmp_path / UNIT.name).write_text(text.replace("/opt/ottad/bin/ottad", sys.executable))

    def analyze(*arguments):
        result = subprocess.run([program("systemd-analyze"), *arguments, unit], capture_output=True, text=True)
        return result.stdout + result.stderr

    assert analyze("verify") == ""
    assert re.search(r"exposure level .*: [\d.]+ (OK|SAFE|PERFECT)", analyze("security", "--offline=true"))
    assert not re.search(
        r"^(PrivateDevices|DeviceAllow|ProtectClock|MemoryDenyWriteExecute|ProcSubset)", text, re.MULTILINE
    )


def test_the_unit_reaches_what_a_jetson_needs():
    assert {"BindPaths=-/tmp/argus_socket", "ExecStartPre=-+nvidia-modprobe -c0 -u"} <= {*UNIT.read_text().splitlines()}


def test_check_and_export_look_where_the_service_does(run, toy, tmp_path, monkeypatch):
    assert run.ask("rollback").returncode == 0 and run.stop() == 0
    assert f"HF_HOME={places.SERVICE_MODELS}" in UNIT.read_text() and f"{places.SERVICE_CONFIG}/" in UNIT.read_text()
    monkeypatch.setattr(os, "environ", dict(os.environ))
    for name, place in {"CONFIG": tmp_path, "STATE": run.folder / "state", "MODELS": tmp_path}.items():
        monkeypatch.setattr(places, f"SERVICE_{name}", place)
    source = {"name": "door", "uri": "rtsp://me@camera.example", "password_credential": "door"}
    config = {"model": {"name": toy}, "adapt": {"method": "tent"}, "sources": [source]}
    (file := tmp_path / "ottad.yaml").write_text(json.dumps(config))
    assert "door" in cli("check", "--config", file) and os.environ["HF_HOME"] == str(tmp_path)
    assert "wrote" in cli("export", tmp_path / "out", "--config", file)
