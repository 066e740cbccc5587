"""A small fixed camera, with a model fitted to it by day."""

import json

import cv2
import numpy as np

from tools.rig.pictures import SIDE

LABELS = ["empty", "van", "walker"]


def frame(label, random):
    pixels = np.linspace((110, 150, 210), (90, 110, 50), SIDE)[:, None].repeat(SIDE, 1)
    pixels[10:20, 2:6], pixels[4:8, 22:30] = (200, 90, 60), 235
    x, y = map(int, random.integers(8, SIDE - 10, 2))
    if label:
        width, height, shade = (12, 7, 230) if label == 1 else (4, 12, 25)
        cv2.rectangle(pixels, (x - 4, y), (x - 4 + width, y + height), (shade,) * 3, -1)
    return to_bytes(pixels * random.uniform(0.95, 1.05) + random.normal(0, 2, pixels.shape))


def to_bytes(pixels):
    return pixels.round().clip(0, 255).astype(np.uint8)


def day(count, seed=0, run=8, classes=(0, 1, 2)):
    """Frames and their labels. Each class stays for `run` frames."""
    random, labels = np.random.default_rng(seed), np.array(classes)[np.arange(count) // run % len(classes)]
    return [frame(label, random) for label in labels], labels


def night(count, seed=0, **how):
    frames, labels = day(count, seed, **how)
    random = np.random.default_rng(seed)
    return [to_bytes(each * (0.095, 0.1, 0.11) + random.normal(0, 1, each.shape)) for each in frames], labels


def interference(count, seed=0):
    """Rolling bands, which no random rehearsal has."""
    frames, labels = day(count, seed)
    phases = np.random.default_rng(seed).uniform(0, 7, count)
    bands = [np.sin(np.arange(SIDE) * 1.1 + phase)[:, None, None] * 40 for phase in phases]
    return [to_bytes(0.6 * each + 50 + band) for each, band in zip(frames, bands, strict=True)], labels


def save_model(folder):
    import timm
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    net = timm.create_model("test_resnet", num_classes=len(LABELS))
    optimizer = torch.optim.Adam(net.parameters(), 2e-3)
    for step in range(80):
        frames, labels = day(24, seed=1000 + step, run=1)
        tints = torch.empty(24, 3, 1, 1).uniform_(0.8, 1.2)
        x = torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2) * tints / 127.5 - 1
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(x), torch.from_numpy(labels)).backward()
        optimizer.step()
    reading = {"input_size": (3, SIDE, SIDE), "mean": (0.5,) * 3, "std": (0.5,) * 3, "crop_pct": 1.0}
    about = {"architecture": "test_resnet", "num_classes": len(LABELS), "label_names": LABELS}
    (folder / "config.json").write_text(json.dumps(about | {"pretrained_cfg": net.pretrained_cfg | reading}))
    save_file(net.state_dict(), folder / "model.safetensors")
    return f"local-dir:{folder}"
