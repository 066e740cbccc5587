"""ONNX classifiers. OpenVINO runs them as they are, so nothing in them can be trained."""

import ast
import hashlib
import math
import threading
from importlib import import_module
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from ottad.config.schema import ModelConfig
from ottad.errors import UsageError
from ottad.model.foreign import Foreign
from ottad.model.formats import descriptions
from ottad.model.program import Program, read_graph
from ottad.types import UNSMOOTHED

_ULTRALYTICS = {"mean": [0], "std": [1], "crop_mode": "center"}
_BYTES, _FRACTIONS = {"mean": [0], "std": [1 / 255]}, {"mean": [0], "std": [1]}
_RESHAPING = ("Convert", "Transpose", "Reshape", "Interpolate")
_LEAST_SCALE = 1 / 20  # an input that the graph shrinks by more than this is in bytes


class _Runner(nn.Module):
    def __init__(self, graph: Any, *, channels_last: bool) -> None:
        super().__init__()
        self._channels_last, self._lock = channels_last, threading.Lock()
        self._whole = graph.input(0).element_type.is_integral()
        self._shape = list(graph.output(0).shape)[1:]
        threads = torch.get_num_threads()
        self._programs = [Program(graph, [], "f32", threads, side_by_side=many) for many in (False, True)[:threads]]

    def __deepcopy__(self, _: object) -> Self:
        return self

    def forward(self, x: Tensor) -> Tensor:
        x = x.detach().float().cpu()
        x = x.round() if self._whole else x
        with self._lock:
            program = self._programs[-1 if len(x) >= torch.get_num_threads() else 0]
            scores = program((x.permute(0, 2, 3, 1) if self._channels_last else x).numpy())
        return torch.from_numpy(scores).view(len(x), *self._shape)


def load(file: Path, config: ModelConfig) -> Foreign:
    try:
        graph = read_graph(file)
        stated = _metadata(graph)
        if stated.get("task", "classify") != "classify":
            raise UsageError(f"{file} doesn't classify: its task is `{stated['task']}`")
        about = descriptions.beside(file) | (_ULTRALYTICS if "task" in stated else {})
        channels_last = _fix_input(graph, file, about, config)
        about = _scaling(graph) | ({"interpolation": UNSMOOTHED} if channels_last else {}) | about
        _stop_at_logits(graph, file, config)
        runner = _Runner(graph, channels_last=channels_last)
        if "names" in stated:
            about["label_names"] = ast.literal_eval(stated["names"])
    except (RuntimeError, ValueError, SyntaxError) as error:
        cause = next((line for line in reversed(str(error).splitlines()) if line.strip()), "")[:200]
        raise UsageError(f"{file} is not an ONNX model that OpenVINO can run, or is cut: {cause}") from None
    if channels_last and "mean" not in about and not (config.mean and config.std):
        raise UsageError(
            f"{file} doesn't say how its input is scaled. Set `model.mean` and `model.std`: both 0.5 for -1 to 1, "
            "0 and 1 for 0 to 1, or 0 and 0.00392157 for 0 to 255"
        )
    descriptions.note_assumption(about, config)
    net: Any = Foreign(runner, about, config.model_copy(update={"input_size": None}))
    net.opaque_flops, net.opaque_digest = _flops(graph), _digest(graph)
    net.memory_format = torch.contiguous_format
    return net


def _metadata(graph: Any) -> dict[str, str]:
    keys = (key for key in ("task", "names") if graph.has_rt_info(["framework", key]))
    return {key: graph.get_rt_info(["framework", key]).astype(str) for key in keys}


def _fix_input(graph: Any, file: Path, about: dict[str, Any], config: ModelConfig) -> bool:
    """Give it a size wherever it has none, and say whether its channels come last."""
    shape = graph.input(0).partial_shape if len(graph.inputs) == 1 else None
    if shape is None or shape.rank.is_dynamic or len(shape) != 4:
        raise UsageError(f"{file} doesn't classify pictures: it should have one input, a batch of images")
    batch, *sides = (side.get_length() if side.is_static else None for side in shape)
    channels_last = sides[2] in (1, 3) and sides[0] not in (1, 3)
    sides = [sides[2], *sides[:2]] if channels_last else sides
    usual = (3, config.input_size, config.input_size) if config.input_size else about.get("input_size", (3, 224, 224))
    channels, height, width = about["input_size"] = [side or other for side, other in zip(sides, usual, strict=True)]
    graph.reshape([batch or 1, *((height, width, channels) if channels_last else (channels, height, width))])
    passes = import_module("openvino.passes")  # its package is loaded already, without telemetry
    manager = passes.Manager()
    manager.register_pass(passes.ConstantFolding())
    manager.run_passes(graph)
    return channels_last


def _scaling(graph: Any) -> dict[str, Any]:
    """Keras puts the scaling of pixels in the graph, ahead of its first layer."""
    output, scale, scaled = graph.input(0), 1.0, False
    if output.element_type.is_integral():
        return _BYTES
    while users := [each.get_node() for each in output.get_target_inputs()]:
        node, kind = users[0], users[0].get_type_name()
        constants = [each.get_node() for each in node.input_values() if each.get_node().get_type_name() == "Constant"]
        if kind in ("Multiply", "Divide", "Add", "Subtract") and constants:
            size = float(np.abs(constants[0].get_data()).mean())
            if kind in ("Add", "Subtract") and not scaled and size > 1 / _LEAST_SCALE:
                return _BYTES
            scale *= {"Multiply": size, "Divide": 1 / (size or 1)}.get(kind, 1)
            scaled = True
        elif kind not in _RESHAPING:
            break
        output = node.output(0)
    return {} if not scaled else _BYTES if scale < _LEAST_SCALE else _FRACTIONS


def _stop_at_logits(graph: Any, file: Path, config: ModelConfig) -> None:
    output = graph.output(0)
    if output.partial_shape.is_dynamic or not output.element_type.is_real() or math.prod(list(output.shape)[2:]) > 1:
        gives = f"{output.element_type.get_type_name()} {output.partial_shape}"
        raise UsageError(f"{file} doesn't classify: it gives {gives}, not a score for each class")
    last = output.get_node().input_value(0).get_node()
    if last.get_type_name() == "Sigmoid" and list(output.shape)[-1] > 1 and config.scores != "sigmoid":
        raise UsageError(f"{file} gives each label a score of its own; set `model.scores: sigmoid`")
    if last.get_type_name() in ("Softmax", "Sigmoid"):
        output.get_node().input(0).replace_source_output(last.input_value(0))


def _flops(graph: Any) -> int:
    flops = 0
    for node in graph.get_ops():
        kind = node.get_type_name()
        if kind in ("Convolution", "GroupConvolution", "MatMul") and node.output(0).partial_shape.is_static:
            left, right = (list(node.input_value(place).shape) for place in (0, 1))
            if kind == "MatMul":
                each = left[-2 if node.get_attributes()["transpose_a"] else -1]
            else:
                each = math.prod(right[1 if kind == "Convolution" else 2 :])
            flops += 2 * each * math.prod(node.output(0).shape)
    return max(flops, 1)


def _digest(graph: Any) -> bytes:
    """Of its weights, which may be in a file of their own."""
    digest = hashlib.sha256()
    for node in graph.get_ordered_ops():
        digest.update(np.ascontiguousarray(node.get_data()) if node.get_type_name() == "Constant" else b".")
    return digest.digest()
