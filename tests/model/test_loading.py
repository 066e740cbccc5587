import argparse
import json
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file

from ottad.backends.backbone import Backbone
from ottad.config.loader import load_config
from ottad.config.schema import ModelConfig
from ottad.errors import UsageError
from ottad.model.loading import load_network
from tests.support import LABELS, save_toy


@pytest.fixture(scope="module")
def weights():
    return timm.create_model("test_resnet", num_classes=3).state_dict()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda w: w,
        lambda w: {f"module.{name}": value for name, value in w.items()},
        lambda w: {"epoch": 3, "arch": "test_resnet", "args": argparse.Namespace(lr=0.1), "state_dict": w},
        lambda w: {"model": {f"_orig_mod.{name}": value for name, value in w.items()}},
        None,
    ],
)
def test_a_checkpoint_as_people_save_it(tmp_path, weights, wrap):
    path = tmp_path / ("w.pth.tar" if wrap else "w.safetensors")
    torch.save(wrap(weights), path) if wrap else save_file(weights, path)
    loaded = load_network(ModelConfig(name="test_resnet", checkpoint=path))
    assert loaded.num_classes == 3
    assert all(torch.equal(value, weights[name]) for name, value in loaded.state_dict().items())


def test_pickled_code_is_not_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save(Payload(), tmp_path / "w.pt")
    with pytest.raises(UsageError, match="more than weights"):
        load_network(ModelConfig(name="test_resnet", checkpoint=tmp_path / "w.pt"))
    assert not (tmp_path / "ran").exists()


def test_weights_that_do_not_fit_are_named(tmp_path, weights):
    save_file({name: value for name, value in weights.items() if name != "fc.bias"}, path := tmp_path / "w.safetensors")
    with pytest.raises(UsageError, match=r"`fc.bias` is missing"):
        load_network(ModelConfig(name="test_resnet", checkpoint=path))
    with pytest.raises(UsageError, match="doesn't fit resnet18"):
        load_network(ModelConfig(name="resnet18", checkpoint=path))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UsageError, match="can't read the checkpoint"):
        load_network(ModelConfig(name="test_resnet", checkpoint=path))


@pytest.mark.parametrize(
    ("change", "said"),
    [({"num_classes": 4}, r"`head.weight` is \[3, 32\], not \[4, 32\]"), ({"label_names": ["a"]}, "1 labels")],
)
def test_a_folder_whose_config_disagrees_with_its_weights(tmp_path, change, said):
    name = save_toy(tmp_path)
    assert [names[0] for names in Backbone.load(ModelConfig(name=name)).aliases] == LABELS
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(UsageError, match=said):
        Backbone.load(ModelConfig(name=name))


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("resnet81", "did you mean `resnet18"),
        ("resnet18.a1_in2k", "resnet18.a1_in1k"),
        ("local-dir:/none", "/none doesn't exist"),
        ("timm/resnet18", "hf-hub:OWNER/NAME"),
        ("torchvision:resnet81", "did you mean `resnet18"),
        ("torchvision:resnet18", "model.checkpoint"),
    ],
)
def test_an_unknown_model(name, said):
    with pytest.raises(UsageError, match=said):
        load_network(ModelConfig(name=name))


def test_a_model_from_the_hub_has_imagenets_labels():
    assert Backbone.load(ModelConfig(name="hf-hub:timm/resnet18.a1_in1k")).aliases[0][0] == "tench"


def test_a_folder_is_found_beside_the_config_and_a_timm_name_is_not_taken_for_one(tmp_path):
    save_toy(tmp_path / "gate-model")
    (tmp_path / "resnet18").mkdir()
    for name, meant in [("gate-model", f"local-dir:{tmp_path}/gate-model"), ("resnet18", "resnet18")]:
        (tmp_path / "a.yaml").write_text(f"model: {{name: {name}}}")
        assert load_config(tmp_path / "a.yaml").model.name == meant
