"""What methods get from `ottad calibrate`, and a model from class names."""

import shutil
from unittest import mock

import pytest
import timm
import torch

from ottad.adapt import augment
from ottad.backends.backbone import Backbone
from ottad.config.schema import ModelConfig
from ottad.engine import Engine
from ottad.engine.store import owner
from ottad.errors import UsageError
from ottad.export import export
from ottad.model.saving import save_for_timm
from tests.methods.suited import clip_folder
from tests.support import cli, save_toy, toy_net
from tools.rig.pictures import pictures, write_images
from tools.rig.playing import configured, play


def load(name):
    return Backbone.load(ModelConfig(name=name, device="cpu"))


@pytest.fixture(scope="module")
def warmed(tmp_path_factory):
    """By a method's name, a model and its calibration."""
    folder, made = tmp_path_factory.mktemp("warm"), {}
    days = write_images(folder / "days", pictures(160))
    save_for_timm(Backbone(toy_net("batch"), ModelConfig(device="cpu")), folder / "cnn", {})
    for model, names in ((save_toy(folder / "vit", list("abcdefghij")), "dept,vida"), (folder / "cnn", "ecotta")):
        flags = ["--model", model, "--out", folder / names, "--methods", names]
        with mock.patch("ottad.calibrate._rehearse", return_value=None):  # only `auto` uses it, and it takes longest
            assert f"warm-up for {names.replace(',', ', ')}." in cli("calibrate", days, *flags)
        made |= dict.fromkeys(names.split(","), (load(str(model)), str(folder / names)))
    return made


@pytest.mark.parametrize("name", ["dept", "vida", "ecotta"])
def test_a_warm_up_brings_changed_views_nearer_the_frozen_answers_and_survives_a_rollback(warmed, name):
    model, file = warmed[name]
    configs = [configured(adapt__method=name, adapt__calibration=each) for each in (None, file)]
    cold, warm = (Engine(model, config) for config in configs)

    def loss(engine):
        random, x = torch.Generator().manual_seed(1), model.to_images(pictures(16))
        views = (augment.contrastive(x, random) for _ in range(24))
        return sum(
            torch.nn.functional.cross_entropy(engine.adapter.logits(v), model(x).logits.softmax(1)) for v in views
        )

    assert (before := loss(warm)) < loss(cold)
    play(warm, pictures(8), 8)
    warm.rollback()
    assert loss(warm) == before
    assert owner(model, configs[0].adapt) != owner(model, configs[1].adapt)


def test_a_warm_up_with_other_options_is_refused(warmed):
    model, file = warmed["dept"]
    with pytest.raises(UsageError, match="warmed up with other"):
        Engine(model, configured(adapt__method="dept", adapt__calibration=file, adapt__options={"prompts": 2}))


@pytest.mark.parametrize("name", ["foa", "cfa"])
def test_statistics_come_with_any_calibration_and_without_one_the_method_says_so(warmed, name):
    model, file = warmed["dept"]
    engine = Engine(model, configured(adapt__method=name, adapt__calibration=file, watchdog__enabled=False))
    play(engine, pictures(8))
    assert engine.updates == 1
    with pytest.raises(UsageError, match=f"`{name}` needs .* source's features; run `ottad calibrate`"):
        Engine(model, configured(adapt__method=name))


@pytest.mark.parametrize("name", ["tesla", "cfa", "foa", "dept", "vida", "ecotta", "tpt"])
def test_it_runs_in_the_daemon_under_its_budgets(warmed, daemon, tmp_path, name):
    model, file = warmed.get(name, warmed["dept"])
    config = {"model": {"name": model.name}, "adapt": {"method": name, "calibration": file}}
    if name == "tpt":
        config = {"model": {"name": clip_folder(), "labels": clip_folder() / "labels.txt"}, "adapt": {"method": name}}
    limits = {"budget": {"max_batch": 4, "gflops_per_s": 50, "memory_mb": 3000}, "watchdog": {"enabled": False}}
    run = daemon(config | limits | {"sources": [write_images(tmp_path / "a", pictures(12))]})
    assert run.finish() == 0, run.log
    assert len(run.predictions()) == 12 and run.predictions()[-1].model_version > 0


def test_vidas_branches_are_folded_into_its_export(warmed, tmp_path):
    model, file = warmed["vida"]
    engine, x = Engine(model, configured(adapt__method="vida", adapt__calibration=file)), model.to_images(pictures(8))
    export(engine, tmp_path / "out")
    exported = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True).eval()(2 * x - 1)
    assert torch.allclose(exported, engine.adapter.logits(x), atol=1e-3)
    assert not torch.allclose(exported, model(x).logits, atol=1e-2)


@pytest.mark.parametrize(
    ("text", "cause"),
    [(None, "put the names of your classes in a file"), ("gate\n", "at least two"), (f"gate\n{'x' * 90}", "too long")],
)
def test_clip_says_what_is_wrong_with_its_class_names(tmp_path, text, cause):
    (file := tmp_path / "labels.txt").write_text(text or "")
    with pytest.raises(UsageError, match=cause):
        Backbone.load(ModelConfig(name=str(clip_folder()), **({"labels": file} if text else {})))


@pytest.mark.parametrize("text", ["open\r\n\r\nshut\r\n", "open,shut", "index;name\n1;shut\n0;open\n"])
def test_clip_takes_its_class_names_as_people_save_them(tmp_path, text):
    (file := tmp_path / "labels.csv").write_text(text)
    assert Backbone.load(ModelConfig(name=str(clip_folder()), labels=file)).aliases == [["open"], ["shut"]]


def test_clip_with_no_tokenizer_is_refused(tmp_path):
    folder = shutil.copytree(clip_folder(), tmp_path / "clip", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(UsageError, match="tokenizer"):
        Backbone.load(ModelConfig(name=str(folder), labels=folder / "labels.txt"))
