"""A program that follows the manual of release 0.1.0 keeps working."""

import json
import re
import shlex
from pathlib import Path

import pytest
import timm
import torch

from ottad.cli import ottad
from ottad.config.loader import load_config
from tests.support import ROOT, cli, write_clip
from tools.rig.pictures import pictures, write_images

EXAMPLES = (Path(__file__).parent / "version1" / "examples.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", EXAMPLES, re.DOTALL)


def commands(start=""):
    lines = "".join(blocks("sh")).replace("\\\n", "").splitlines()
    return [
        shlex.split(line.partition("&&")[0], comments=True)[1:] for line in lines if line.startswith(f"ottad {start}")
    ]


def test_its_python_examples_are_those_that_the_manuals_tests_still_run():
    manual = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    assert blocks("python") and all(block in manual for block in blocks("python") + blocks("toml"))


def test_its_configs_load_and_its_flags_exist(tmp_path):
    for text in blocks("yaml"):
        (tmp_path / "a.yaml").write_text(text)
        load_config(tmp_path / "a.yaml")
    for name, *arguments in commands():
        known = {flag for parameter in ottad.commands[name].params for flag in parameter.opts}
        assert {each.partition("=")[0] for each in arguments if each.startswith("--")} <= known


@pytest.fixture
def gate(tmp_path, monkeypatch):
    """The README's files, and its `init` and `calibrate`. A small architecture and a clip stand in for its own."""
    monkeypatch.chdir(tmp_path)
    torch.save(timm.create_model("test_vit", num_classes=2).state_dict(), "gate.pth")
    Path("labels.txt").write_text("open\nclosed\n")
    write_images(Path("good-weather"), pictures(12))
    for seed, name in enumerate(["open", "closed"]):
        write_images(Path("recorded", name), pictures(4, seed))
    swaps = {"vit_small_patch16_224": "test_vit", "0": write_clip(tmp_path / "a.avi", 8)}
    for command in (commands("init")[0], commands("calibrate")[0]):
        cli(*(swaps.get(word, "/dev/video999" if word.startswith("rtsp:") else word) for word in command))


def test_its_first_steps(gate, daemon):
    assert "2: open, closed" in cli(*commands("check")[0])
    assert "closed" in cli(*commands("replay")[0]) and Path("report.html").exists()
    config = load_config(Path("ottad.yaml")).model_dump(mode="json", include={"model", "sources", "adapt"})
    run = daemon(config)
    run.until(lambda: len(run.predictions()) == 8)
    assert run.stop() == 0


def test_its_benchmark_commands(toy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(Path("ImageNet-C", "fog", "5", "closed"), pictures(70))
    replay, sweep = (next(c for c in commands(name) if "ImageNet-C" in c) for name in ("replay", "sweep"))
    cli(*replay, "--model", toy)
    result = json.loads(Path("eta.json").read_text())
    assert (result["protocol"], result["mean_batch"]) == ("reset", 35)
    assert "roid seed=2 lr=0.001" in cli(*sweep, "--model", toy, "--jobs", 1)
