"""A network as an OpenVINO graph, made once and kept on disk. Its norm layers' tensors are inputs.

It is made in a process of its own: `torch.export` changes global state, and its memory is never given back.
"""

import hashlib
import pickle
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ottad.backends.addition import NOTHING, Addition
from ottad.backends.eager import Eager
from ottad.config import places
from ottad.config.schema import ModelConfig
from ottad.model import norms
from ottad.model.network import Network, Weights
from ottad.model.program import import_openvino

_LAYOUT = 1  # of the graph's inputs and output
_MOST_KEPT = 8
_PATIENCE_S = 1800


class ConversionError(Exception):
    """The message is the cause."""


def inputs(network: Network, addition: Addition) -> Weights:
    """After the images, each with its value before any learning."""
    names = norms.trainable_names(network.net, "norm") + network.statistic_names
    own = {name: network.source[name] for name in names if network.source[name].ndim == 1}
    return own | addition.fresh(network, torch.Generator())


def graph_file(network: Network, addition: Addition = NOTHING) -> Path:
    """Where its graph is, or would be. The name changes with anything that the graph holds."""
    reading = [network.net.pretrained_cfg[name] for name in ("mean", "std")]
    shape = repr(network.net), getattr(network.net, "model_args", None), network.name, addition
    makers = [_LAYOUT, *map(version, ("ottad", "openvino", "timm", "torch"))]
    digest = hashlib.sha256(ascii((network.fingerprint, reading, shape, makers)).encode())
    for buffer in network.net.buffers():
        digest.update(buffer.contiguous().numpy())
    return places.cache_directory() / "graphs" / digest.hexdigest()[:24] / "graph.xml"


def convert(network: Network, addition: Addition, file: Path) -> None:
    """A graph's folder appears whole, or not at all."""
    shelf = file.parent.parent
    shelf.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=shelf) as scratch:
        (made := Path(scratch, "made")).mkdir(0o700)
        job = pickle.dumps((network.net, addition, made / file.name))
        command = [sys.executable, "-m", __name__]
        child = subprocess.run(command, input=job, capture_output=True, timeout=_PATIENCE_S, check=False)
        if child.returncode:
            raise ConversionError(child.stdout.decode(errors="replace").strip()[-300:] or "the converter crashed")
        if not file.exists():  # another daemon may have been quicker
            made.rename(file.parent)
    for unused in sorted(shelf.iterdir(), key=lambda folder: folder.stat().st_mtime)[:-_MOST_KEPT]:
        shutil.rmtree(unused, ignore_errors=True)


class _OneOutput(nn.Module):
    """Logits, features and, without BatchNorm, stage features, side by side."""

    def __init__(self, network: Network, addition: Addition) -> None:
        super().__init__()
        self._run, self._names = Eager(network, torch.float32, plain=True), [*inputs(network, addition)]
        self._stages, self._addition = not network.statistic_names, addition
        self.net = self._run.net

    def forward(self, images: Tensor, *weights: Tensor) -> Tensor:
        named = dict(zip(self._names, weights, strict=True))
        return torch.cat(self._run(images, named, norms.STORED, self._stages, self._addition), 1)


def _write_graph(net: Any, addition: Addition, file: Path) -> None:
    net.pretrained_cfg.pop("label_names", None)
    network, openvino = Network(net, ModelConfig(device="cpu")), import_openvino()
    images = torch.zeros(1, 3, network.input.height, network.input.width)
    example = (images, *(value.clone() for value in inputs(network, addition).values()))
    with torch.no_grad():
        graph = openvino.convert_model(torch.export.export(_OneOutput(network, addition), example))
    graph.reshape({place: list(tensor.shape) for place, tensor in enumerate(example)})
    openvino.save_model(graph, file, compress_to_fp16=False)


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        _write_graph(*pickle.load(sys.stdin.buffer))
    except Exception as error:
        print(repr(error)[:300])
        sys.exit(1)
