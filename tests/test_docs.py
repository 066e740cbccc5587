"""The manual's examples run, and its reference is whole."""

import json
import os
import re
import subprocess
import sys

import pytest

from ottad import methods
from ottad.bus.messages import FAMILIES, SourceStatus
from ottad.cli import ottad
from ottad.config.loader import load_config, section_of
from ottad.config.schema import DEFAULT_ENDPOINT, Config
from ottad.replay.scores import Result
from tests.support import LABELS, ROOT, write_clip
from tools.rig.daemon import command
from tools.rig.pictures import pictures, write_images
from tools.rig.playing import VIT

PAGES = {path.stem: path for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


def keys(section, prefix=""):
    for name, field in section.model_fields.items():
        inner = section_of(field.annotation)
        if inner and not (prefix and name == "model"):  # a source's model has the keys of the top one
            yield from keys(inner, f"{prefix}{name}.N." if name in ("sources", "regions") else f"{prefix}{name}.")
        else:
            yield prefix + name, field


def test_every_config_key_is_listed_as_the_code_has_it():
    rows = {row.split("`")[1]: row for row in PAGES["configuration"].read_text().splitlines() if row.startswith("| `")}
    for key, field in keys(Config):
        assert field.description in rows[key]
        if isinstance(field.default, str | int | float):
            assert f"`{json.dumps(field.default).strip(chr(34))}`" in rows[key]


@pytest.mark.parametrize(
    ("page", "names"),
    [
        (
            "messages",
            [f.alias or n for kind in (*FAMILIES.values(), SourceStatus) for n, f in kind.model_fields.items()],
        ),
        ("replay", Result.model_fields),
        ("methods", methods.BUILT_IN),
    ],
)
def test_a_reference_page_names_everything(page, names):
    assert [name for name in names if f"`{name}`" not in PAGES[page].read_text()] == []


@pytest.mark.parametrize("page", PAGES)
def test_configs_flags_and_links_are_real(page, tmp_path):
    for text in blocks(page, "yaml"):
        (tmp_path / "a.yaml").write_text(text)
        load_config(tmp_path / "a.yaml")
    for name, rest in re.findall(r"\bottad ([a-z]+) (.*)", "".join(blocks(page, "sh")).replace("\\\n", "")):
        assert set(re.findall(r"--[\w-]+", rest)) <= {flag for p in ottad.commands[name].params for flag in p.opts}
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        file = PAGES[page].parent / (target or PAGES[page].name)
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(("page", "word"), [("README", "zmq"), ("messages", "Subscriber")])
def test_a_subscriber_example_prints_a_label(daemon, tmp_path, page, word):
    (example,) = (text for text in blocks(page, "python") if word in text)
    run = daemon(
        {
            "sources": [write_clip(tmp_path / "door.avi", 20)],
            "publish": {"wait_for_subscriber": True, "change_frames": 1},
        }
    )
    script = [sys.executable, "-uc", example.replace(DEFAULT_ENDPOINT, run.endpoint)]
    with subprocess.Popen(script, stdout=subprocess.PIPE, text=True) as client:
        run.finish()
        client.terminate()
        first = client.stdout.readline()
    assert "door" in first and any(label in first for label in LABELS)


def test_the_wrapper_example(tmp_path, monkeypatch):
    (example,) = (text for text in blocks("README", "python") if "Adaptive" in text)
    exec(re.sub(r"vit_small[\w.]*", VIT, example), scope := {"frames": pictures(2, size=(320, 240))})
    assert scope["logits"].shape == (2, 1000)


def test_the_third_party_method_installs_and_learns(toy, tmp_path):
    (package := tmp_path / "package").mkdir()
    (package / "confident.py").write_text(blocks("architecture", "python")[0])
    (package / "pyproject.toml").write_text(blocks("architecture", "toml")[0])
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-build-isolation", "--target", tmp_path / "site"]
    subprocess.run([*install, package], check=True)
    data = write_images(tmp_path / "data" / "closed", pictures(32)).parent
    flags = [
        "--model",
        toy,
        "--batch-size",
        16,
        "--method",
        "confident",
        "--set",
        "adapt.options.least=0.7",
        "--json",
        tmp_path / "a.json",
    ]
    result = command("replay", data, *flags, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    assert result.returncode == 0, result.stderr
    assert json.loads((tmp_path / "a.json").read_text())["updates"] == 2


def test_in_the_demo_the_frozen_model_fails_at_night_and_auto_holds():
    result = command("demo")
    assert result.returncode == 0, result.stderr
    ours, frozen = re.search(r"Right at night: (\d+)%, against the frozen model's (\d+)%", result.stdout).groups()
    assert int(ours) >= 90 and int(frozen) <= 70
