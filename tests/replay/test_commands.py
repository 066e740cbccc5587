import csv
import json
import shlex
from pathlib import Path

import pytest
from safetensors.torch import load_file

from ottad.errors import UsageError
from ottad.replay.footage import feed_for, open_footage
from ottad.replay.run import Replay
from ottad.replay.scores import Timeline
from ottad.replay.sweep import expand
from tests.support import CONTRAST, ROOT, cli, toy_model
from tools.rig.pictures import pictures, write_images
from tools.rig.playing import configured


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = write_images(tmp_path_factory.mktemp("data"), pictures(60))
    rows = [f"{n}.png,{'' if n == 3 else n % 3},{'=<i>fog' if n < 40 else 'sun'}" for n in range(60)]
    (folder / "m.csv").write_text("\n".join(["path,label,domain", *rows]))
    return folder / "m.csv"


def replay(data, toy, folder, *flags):
    cli(
        "replay",
        data,
        "--model",
        toy,
        "--batch-size",
        16,
        "--json",
        folder / "r.json",
        "--predictions",
        folder / "p.csv",
        *flags,
    )
    return json.loads((folder / "r.json").read_text()), list(csv.DictReader((folder / "p.csv").open()))


def test_results_add_up_and_repeat(data, toy, tmp_path):
    flags = ["--method", "i-consistency", "--loops", 2, "--set=adapt.lr=0.01", "--set=watchdog.enabled=off"]
    result, rows = replay(data, toy, tmp_path, *flags)
    scored = [row for row in rows if row["label"]]
    assert (result["frames"], len(scored), result["updates"]) == (120, 118, 8)
    for key, column in [("accuracy", "top1"), ("source_accuracy", "source_top1")]:
        assert result[key] == pytest.approx(100 * sum(row[column] == row["label"] for row in scored) / 118, abs=1e-3)
    assert [(d["name"], d["loop"]) for d in result["domains"]] == [
        ("=<i>fog", 0),
        ("sun", 0),
        ("=<i>fog", 1),
        ("sun", 1),
    ]
    assert rows[0]["domain"] == "'=<i>fog" and 3 < result["compute_ratio"] < 4.2
    assert replay(data, toy, tmp_path, *flags)[1] == rows != replay(data, toy, tmp_path, *flags, "--seed", 1)[1]
    frozen, frozen_rows = replay(data, toy, tmp_path, "--method", "source")
    assert frozen["compute_ratio"] == 1 and [r["top1"] for r in frozen_rows] == [r["source_top1"] for r in rows[:60]]


def test_the_reset_protocol_starts_each_domain_from_the_source(data, toy, tmp_path):
    _, rows = replay(data, toy, tmp_path, "--method", "tent", "--protocol", "reset", "--set=watchdog.enabled=off")
    assert [rows[frame]["model_version"] for frame in (0, 39, 40, 59)] == ["0", "2", "0", "1"]


def test_outputs_are_checked_before_the_run(data, toy, tmp_path):
    for output in (data, tmp_path / "no" / "p.csv"):
        with pytest.raises(UsageError):
            cli("replay", data, "--model", toy, "--predictions", output)
    assert data.read_text().startswith("path,label")


def test_no_output_overwrites_an_input(data, toy, tmp_path):
    (labels := tmp_path / "labels.txt").write_text("a\nb\nc\n")
    (config := tmp_path / "c.yaml").write_text(f"model: {{name: '{toy}', labels: {labels}}}")
    (link := tmp_path / "link").symlink_to(labels)
    for file in (
        labels,
        link,
        config,
        data.parent / "7.png",
        Path(toy.removeprefix("local-dir:"), "model.safetensors"),
    ):
        before = file.read_bytes()
        for command in (["replay", data, "--json"], ["calibrate", data.parent, "--out"]):
            with pytest.raises(UsageError, match="can't be an output"):
                cli(*command, file, "--config", config)
        assert file.read_bytes() == before


def test_a_label_cannot_drive_the_terminal(data, toy, tmp_path):
    (labels := tmp_path / "labels.json").write_text(json.dumps(["\x1b]0;a\x07", "b", "c"]))
    assert "\\x1b]0;a" in cli("replay", data, "--model", toy, "--limit", 3, f"--set=model.labels={labels}")


def test_known_frozen_answers_are_not_computed_again(data):
    model, config = (
        toy_model(classes=3),
        configured(adapt__method="lame", watchdog__enabled=False, replay__protocol="continual"),
    )
    footage = open_footage(data, model, feed_for(config))
    first = Replay(model, config, footage)
    first.run()
    assert model.flops == 120 * model.forward_flops
    Replay(model, config, footage, first.frozen).run()
    assert model.flops == 180 * model.forward_flops


def test_the_timeline_stays_small_and_loses_nothing():
    timeline = Timeline()
    for frame in range(100_000):
        timeline.current().add(0, frame % 2, 0)
    assert len(timeline.spans) <= 200 and sum(span.right for span in timeline.spans) == 50_000


def test_a_sweep_resumes_and_its_report_shows_in_a_browser(data, toy, tmp_path, browser):
    flags = [
        "sweep",
        data,
        "--model",
        toy,
        "--out",
        tmp_path,
        "--batch-size",
        16,
        "--methods",
        "source,tent",
        "--vary",
        "adapt.lr=1e-4,9",
    ]
    table = cli(*flags, "--loops", 3)
    files = sorted(tmp_path.glob("run-*.json"))
    assert len(files) == 4 and len(list(tmp_path.glob("frozen-*"))) == 1 and "tent lr=9" in table
    files[0].unlink()
    stamps = [file.stat().st_mtime_ns for file in files[1:]]
    cli(*flags, "--loops", 3)
    assert files[0].exists() and stamps == [file.stat().st_mtime_ns for file in files[1:]]

    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "report.html").as_uri())
    assert len(requests) == 1 and page.locator("#cost circle").count() == 4 and page.locator(".rollback").count() > 0
    assert page.locator("i").count() == 0 and page.get_by_text("=<i>fog").first.is_visible()


def test_a_short_report_of_two_models_has_a_chart_two_baselines_and_fits_a_phone(
    data, toy, yard_name, tmp_path, browser
):
    models = f"model.name={toy},{yard_name}"
    cli("sweep", data, "--out", tmp_path, "--methods", "source,norm", "--vary", models, "--batch-size", 16)
    page = browser.new_page(viewport={"width": 390, "height": 700})
    page.goto((tmp_path / "report.html").as_uri())
    assert page.locator("#time .frozen").count() == page.locator("#cost .frozen").count() == 2
    assert page.locator("#time .run1 polyline").evaluate("line => line.points.length > 8 && line.getBBox().width > 800")
    assert [row.locator("td, th").count() for row in page.locator("#domains tr").all()] == [2 + 2 + 4] * 3
    assert page.evaluate("document.documentElement.scrollWidth") <= 390 and page.evaluate(CONTRAST) >= 4.5


def test_a_sweep_on_a_dask_cluster(data, toy, tmp_path):
    from distributed import LocalCluster

    with LocalCluster(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
        flags = ["--methods=roid", "--batch-size=16", "--seeds=0,1", "--cluster", cluster.scheduler_address]
        cli("sweep", data, "--model", toy, "--out", tmp_path, *flags)
    results = [json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]
    assert [result["name"] for result in results] == ["roid seed=0", "roid seed=1"]
    assert results[1]["accuracy"] == replay(data, toy, tmp_path, "--method", "roid", "--seed", 1)[0]["accuracy"]


@pytest.mark.parametrize("file", sorted((ROOT / "configs" / "papers").glob("*.yaml")), ids=lambda file: file.stem)
def test_each_papers_config_is_a_valid_sweep(data, file):
    runs = expand(data, file, {}, {}, data.parent / "out")
    assert runs[0].name == "source" and len({run.result_name for run in runs}) == len(runs) > 1


def test_peak_memory_is_each_runs_own(toy, tmp_path):
    data = write_images(tmp_path / "data" / "closed", pictures(4)).parent
    flags = ["--model", toy, "--method", "i-contrastive", "--vary", "adapt.options.queue=2000000,64"]
    cli("sweep", data, "--out", tmp_path / "out", *flags)
    large, small = (json.loads(line) for line in (tmp_path / "out" / "results.jsonl").read_text().splitlines())
    assert small["peak_memory_mb"] < large["peak_memory_mb"] - 200


def test_a_sweep_keeps_each_runs_weights_for_export(data, toy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("names.txt").write_text("x\ny\nz")
    flags = [
        "--model",
        toy,
        "--methods=tent",
        "--batch-size=16",
        "--protocol=continual",
        "--set=model.labels=names.txt",
    ]
    flags += ["--set=watchdog.enabled=off", "--vary=adapt.lr=0.001,0.01", "--out=my results"]
    assert "export" not in cli("sweep", data, *flags) and not [*tmp_path.rglob("adapted.*")]
    lines = cli("sweep", data, *flags, "--keep-weights").splitlines()[-2:]
    source, distances = load_file(f"{toy.partition(':')[2]}/model.safetensors"), []
    for line, folder in zip(lines, "ab", strict=True):
        cli(*shlex.split(line.partition(": ottad ")[2].replace("FOLDER", folder)))
        exported = load_file(f"{folder}/model.safetensors")
        distances.append(sum((exported[name] - value).abs().sum() for name, value in source.items()))
    assert lines[0].startswith("tent lr=0.001") and 0 < 3 * distances[0] < distances[1]


def test_a_sweep_of_all_methods_leaves_out_those_that_dont_suit_but_refuses_one_by_name(
    data, toy, tmp_path, monkeypatch
):
    monkeypatch.setattr("ottad.methods.names", lambda: ["ecotta", "neo", "foa"])
    flags = ["sweep", data, "--model", toy, "--out", tmp_path, "--methods"]
    assert [row.split()[1] for row in cli(*flags, "all").splitlines()[2:]] == ["neo"]
    with pytest.raises(UsageError, match="`ecotta` needs"):
        cli(*flags, "neo,ecotta")
    with pytest.raises(UsageError, match="none of the sweep's methods"):
        cli(*flags, "ecotta", "--set=sweep.only_suited=true")
