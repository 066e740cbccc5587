"""Toy models, files and commands for the tests."""

import json
from pathlib import Path

import numpy as np

from tools.rig.pictures import SIDE, pictures

ROOT = Path(__file__).parents[1]
LABELS = ["<b>open</b>", "closed", "blocked"]
PASSWORD_CORE = "hunter2zq"
PASSWORD = f"p@ss/{PASSWORD_CORE}#1"
TOY_VIT = {"img_size": SIDE, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2}
CONTRAST = """() => {
  const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const linear = (c) => (c <= 10.3 ? c / 3294.6 : ((c / 255 + 0.055) / 1.055) ** 2.4);
  const light = ([r, g, b]) => 0.05 + 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b);
  const behind = (node) => {
    const colour = node ? channels(getComputedStyle(node).backgroundColor) : [255, 255, 255];
    return colour[3] === 0 ? behind(node.parentElement) : colour;
  };
  const worded = (node) => [...node.childNodes].some((child) => child.nodeType === 3 && child.data.trim());
  return Math.min(...[...document.querySelectorAll("body *")].filter(worded).map((node) => {
    const ratio = light(channels(getComputedStyle(node).color)) / light(behind(node));
    return Math.max(ratio, 1 / ratio);
  }));
}"""
"""The least contrast of any text on a page, as WCAG measures it."""


def toy_net(norm="layer", classes=10):
    """Random, but with a head that makes it sure of some frames and unsure of others."""
    import timm
    import torch

    torch.manual_seed(0)
    name, arguments = {
        "layer": ("vit_tiny_patch16_224", TOY_VIT),
        "batch": ("test_efficientnet", {}),
        "group": ("test_efficientnet_gn", {}),
    }[norm]
    net = timm.create_model(name, num_classes=classes, **arguments)
    net.pretrained_cfg |= {"input_size": (3, SIDE, SIDE), "mean": (0.5,) * 3, "std": (0.5,) * 3}
    with torch.no_grad():
        x = torch.from_numpy(np.stack(pictures(64))).permute(0, 3, 1, 2) / 127.5 - 1
        for _ in range(30 if norm == "batch" else 0):
            net(x)
        head = net.eval().get_classifier()
        head.weight *= 4 / net(x).std(0)[:, None]
        head.bias -= net(x).mean(0)
    return net


def toy_model(norm="layer", classes=10, **config):
    from ottad.backends.backbone import Backbone
    from ottad.config.schema import ModelConfig

    return Backbone(toy_net(norm, classes), ModelConfig(**{"name": "toy"} | config))


def save_toy(folder, labels=LABELS):
    from safetensors.torch import save_file

    net = toy_net(classes=len(labels))
    about = {"architecture": "vit_tiny_patch16_224", "num_classes": len(labels), "label_names": labels}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(
        json.dumps(about | {"model_args": TOY_VIT, "pretrained_cfg": net.pretrained_cfg})
    )
    save_file(net.state_dict(), folder / "model.safetensors")
    return f"local-dir:{folder}"


def write_clip(path, count, size=(64, 48)):
    from ottad.demo.footage import write_video

    write_video(path, pictures(count, size=size))
    return path


def cli(*arguments):
    """Runs a command in this process, and returns its standard output. Errors are raised."""
    from click.testing import CliRunner

    from ottad.cli import ottad

    result = CliRunner().invoke(ottad, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout
