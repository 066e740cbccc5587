"""Models from outside timm give their own framework's answers."""

import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torchvision
import transformers
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from torch import nn
from torchvision import transforms

from ottad import Adaptive
from ottad.backends.backbone import Backbone
from ottad.config.schema import ModelConfig
from ottad.engine import Engine
from ottad.errors import UsageError
from ottad.stream.geometry import Cutter
from tests.support import cli, toy_net
from tools.rig.pictures import pictures
from tools.rig.playing import configured, play

PHOTOS = pictures(5, size=(90, 78))
IMAGENET = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def loaded(name, **keys):
    return Backbone.load(ModelConfig(name=str(name), device="cpu", **keys))


def agrees(model, theirs):
    ours = model(model.to_images([*map(Cutter(model.input), PHOTOS)])).logits
    ours, theirs = (each - each.mean(1, keepdim=True) for each in (ours, torch.as_tensor(theirs).detach()))
    return (ours - theirs).norm() < 0.02 * (theirs - theirs.mean(0)).norm()


def prepared(*steps):
    return torch.stack([transforms.Compose(steps)(Image.fromarray(photo)) for photo in PHOTOS])


def adapts(model, method="tent"):
    engine = Engine(model, configured(adapt__method=method, watchdog__enabled=False))
    play(engine, pictures(4, size=(model.input.width, model.input.height)))
    return engine.adapter.student.distance() > 0


@pytest.mark.parametrize(
    ("name", "path", "head"),
    [
        ("resnet18", "fc", lambda: nn.Linear(512, 3)),
        ("resnet18", "fc", lambda: nn.Sequential(nn.Linear(512, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 3))),
        ("resnet18", "fc", lambda: nn.Sequential(nn.Linear(512, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))),
        ("mobilenet_v3_small", "classifier.3", lambda: nn.Sequential(nn.Dropout(), nn.Linear(1024, 3))),
        ("mobilenet_v3_small", "classifier", lambda: nn.Linear(576, 3)),
        ("squeezenet1_1", "classifier.1", lambda: nn.Conv2d(512, 3, 1)),
    ],
)
def test_torchvision_with_a_replaced_head(tmp_path, name, path, head):
    torch.manual_seed(0)
    net, x = (
        torchvision.models.get_model(name),
        prepared(torchvision.models.get_model_weights(name).DEFAULT.transforms()),
    )
    net.set_submodule(path, head())
    torch.optim.swa_utils.update_bn([x + torch.randn_like(x) / 4], net)
    torch.save({"state_dict": net.state_dict(), "class_to_idx": {"b": 1, "a": 0, "c": 2}}, tmp_path / "a.pth")
    model = loaded(f"torchvision:{name}", checkpoint=tmp_path / "a.pth")
    assert agrees(model, net.eval()(x)) and model.aliases == [["a"], ["b"], ["c"]]


def save_transformers(folder, kind, processor):
    torch.manual_seed(0)
    small = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.ViTConfig(**small, image_size=32, initializer_range=0.3, id2label={0: "shut", 1: "open"})
    (net := kind(config).eval()).save_pretrained(folder)
    processor.save_pretrained(folder)
    return net


@pytest.mark.parametrize(
    "processor",
    [
        lambda: transformers.ViTImageProcessor(size={"height": 32, "width": 32}),
        lambda: transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.8),
        lambda: transformers.MobileViTImageProcessor(size={"shortest_edge": 40}, crop_size=32),
    ],
)
def test_a_transformers_folder(tmp_path, processor):
    net = save_transformers(tmp_path, transformers.ViTForImageClassification, processor())
    model = loaded(tmp_path)
    assert agrees(model, net(**processor()(PHOTOS, return_tensors="pt")).logits)
    assert model.aliases == [["shut"], ["open"]] and adapts(model)


def test_a_transformers_model_with_no_head_or_with_code_of_its_own_is_refused(tmp_path):
    save_transformers(tmp_path, transformers.ViTModel, transformers.ViTImageProcessor())
    with pytest.raises(UsageError, match="doesn't classify"):
        loaded(tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    with pytest.raises(UsageError, match="custom code"):
        loaded(tmp_path)
    assert not (tmp_path / "ran").exists()


WEIGHT = np.random.default_rng(0).normal(0, 3, (3, 3, 32, 32)).astype(np.float32) / 32


def save_onnx(file, shape, before=(), after=("Flatten", "Softmax"), **metadata):
    """One convolution, between the named operations."""
    constants = {"w": WEIGHT, "k": np.float32(1 / 255)}
    nodes = []
    for kind in [*before, "Conv", *after]:
        more, keys = {"Conv": ["w"], "Mul": ["k"]}.get(kind, []), {"perm": [0, 3, 1, 2]} if kind == "Transpose" else {}
        nodes.append(helper.make_node(kind, [f"x{len(nodes)}", *more], [f"x{len(nodes) + 1}"], **keys))
    ends = [[helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, s)] for n, s in [(0, shape), (len(nodes), None)]]
    graph = helper.make_graph(nodes, "g", *ends, [numpy_helper.from_array(v, k) for k, v in constants.items()])
    helper.set_model_props(model := helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), metadata)
    onnx.save(model, file)
    return file


def convolved(x):
    return nn.functional.conv2d(x, torch.from_numpy(WEIGHT)).flatten(1)


def test_onnx_as_ultralytics_exports_it(tmp_path):
    model = loaded(
        save_onnx(tmp_path / "a.onnx", [1, 3, 32, 32], task="classify", names="{0: 'a', 1: \"b's\", 2: 'c'}")
    )
    assert agrees(model, convolved(prepared(transforms.Resize(32), transforms.CenterCrop(32), transforms.ToTensor())))
    assert model.aliases == [["a"], ["b's"], ["c"]] and model.forward_flops == 2 * WEIGHT.size
    play(engine := Engine(model, configured()), pictures(20))
    assert "only its input is corrected" in engine.activity()[1]
    with pytest.raises(UsageError, match="ONNX graph's can't be"):
        adapts(model)


def test_onnx_as_keras_exports_it(tmp_path):
    (tmp_path / "labels.txt").write_text("a\nb\nc\n")
    model = loaded(save_onnx(tmp_path / "a.onnx", ["n", 32, 32, 3], before=["Mul", "Transpose"]))
    theirs = convolved(prepared(transforms.ToTensor(), transforms.Resize((32, 32), antialias=False)))
    assert agrees(model, theirs) and model.aliases == [["a"], ["b"], ["c"]]
    unscaled = save_onnx(tmp_path / "b.onnx", [2, 32, 32, 3], before=["Transpose"])
    assert agrees(loaded(unscaled, mean=0, std=1), theirs)
    with pytest.raises(UsageError, match="how its input is scaled"):
        loaded(unscaled)


@pytest.mark.parametrize("beside", ["labels.txt", "m.txt", "config.json", "preprocessor_config.json", "m.onnx.data"])
def test_no_result_is_written_over_a_file_beside_a_graph(tmp_path, beside):
    for name in ("m.onnx", beside):
        (tmp_path / name).write_text("mine")
    with pytest.raises(UsageError, match="one of this command's inputs"):
        cli("calibrate", tmp_path, "--model", tmp_path / "m.onnx", "--out", tmp_path / beside)


def test_a_graph_that_does_not_classify_or_is_cut(tmp_path):
    for how in ({"shape": [1, 3, 40, 40], "after": []}, {"shape": [1, 3, 32, 32], "task": "detect"}):
        with pytest.raises(UsageError, match="doesn't classify"):
            loaded(save_onnx(tmp_path / "a.onnx", **how))
    for name in ("cut.onnx", "cut.pt2"):
        (tmp_path / name).write_bytes((tmp_path / "a.onnx").read_bytes()[:999])
        with pytest.raises(UsageError, match="is cut"):
            loaded(tmp_path / name)


def save_pt2(file, net, **how):
    torch.export.save(torch.export.export(net, (torch.zeros(2, 3, 32, 32),), **how), file)
    return file


@pytest.mark.parametrize(("norm", "dynamic"), [("batch", False), ("layer", False), ("layer", True)])
def test_an_exported_program_agrees_and_adapts(tmp_path, norm, dynamic):
    net = toy_net(norm)
    model = loaded(save_pt2(tmp_path / "a.pt2", net, dynamic_shapes=[{0: torch.export.Dim.AUTO}] if dynamic else None))
    assert agrees(model, net(prepared(transforms.Resize((32, 32)), transforms.ToTensor(), IMAGENET)))
    assert adapts(model) and model.has_plain_head and bool(model.statistic_names) == (norm == "batch")
    if norm == "batch":
        model.compiled.start(1e9, model.to_images(pictures(2)))
        assert model.compiled.precision


class Touch:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return Path.touch, (self.file,)


@pytest.mark.parametrize("part", ["sample_inputs/model.pt", "model_weights_config.json", "models/model.json"])
def test_no_code_in_a_program_is_run(tmp_path, part):
    good, ran = save_pt2(tmp_path / "a.pt2", nn.Sequential(nn.Conv2d(3, 3, 32)).eval()), tmp_path / "ran"
    with zipfile.ZipFile(good) as original, zipfile.ZipFile(tmp_path / "b.pt2", "w") as changed:
        for name in original.namelist():
            data = original.read(name)
            if name.endswith(part) and part.endswith(".json"):
                data = data.replace(b'"use_pickle": false', b'"use_pickle": true')
                data = data.replace(b"torch.ops.aten.conv2d.default", b"torch.os.system")
            changed.writestr(name, pickle.dumps(Touch(ran)) if name.endswith(part) and ".pt" in part else data)
    if part.endswith(".pt"):
        assert loaded(tmp_path / "b.pt2").classes == 3
    else:
        with pytest.raises(UsageError, match=r"pickled code|only torch's tensor operations"):
            loaded(tmp_path / "b.pt2")
    assert not ran.exists()


def test_a_config_beside_a_graph_gives_its_preprocessing_and_labels(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"id2label": {"1": "b", "0": "a", "2": "c"}}))
    (tmp_path / "preprocessor_config.json").write_text('{"size": 32, "image_mean": [0.5], "image_std": [0.25]}')
    model = loaded(save_onnx(tmp_path / "model.onnx", ["n", 3, "h", "w"]))
    assert agrees(model, convolved((prepared(transforms.Resize((32, 32)), transforms.ToTensor()) - 0.5) / 0.25))
    assert model.aliases == [["a"], ["b"], ["c"]]


class Homemade(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.out = nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.Linear(4 * 3 * 5, 3)

    def forward(self, x):
        return self.out(self.norm(self.conv(x)).relu().view(len(x), -1))


@pytest.mark.parametrize(("mean", "std"), [([0.5], [0.5]), ([0], [1]), (IMAGENET.mean, IMAGENET.std)])
def test_adaptive_takes_any_module_and_finds_its_size_and_normalisation(mean, std):
    net, x = Homemade().eval(), prepared(transforms.Resize((24, 40)), transforms.ToTensor())
    adaptive = Adaptive(net, "tent", settings={"watchdog.enabled": False})
    given = transforms.Normalize(mean, std)(x)
    assert torch.allclose(Adaptive(net)(given), net(given), atol=1e-5)
    adaptive(given)
    assert torch.allclose(adaptive.engine.model.denormalise(given), x, atol=1e-5) and adaptive.engine.updates == 1
    with pytest.raises(UsageError, match="doesn't classify"):
        Adaptive(net.conv)(given)
