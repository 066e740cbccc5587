"""An OpenVINO graph, compiled for the CPU. It takes one frame at a time, which keeps its activations in the cache."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


def import_openvino() -> Any:
    """Importing it sends a report to its makers, unless its telemetry package seems to be missing."""
    hidden = "openvino_telemetry" not in sys.modules
    if hidden:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        import openvino
    finally:
        if hidden:
            sys.modules.pop("openvino_telemetry", None)
    return openvino


def read_graph(file: Path) -> Any:
    return import_openvino().Core().read_model(file)


class Program:
    """With `side_by_side`, each thread takes a frame of its own. Otherwise they share each frame."""

    def __init__(
        self, graph: Any, built_in: Sequence[Floats], precision: str, threads: int, *, side_by_side: bool
    ) -> None:
        """Weights that are `built_in` stop being inputs, so that BatchNorm can be folded away."""
        openvino = import_openvino()
        self._tensor, core = openvino.Tensor, openvino.Core()
        for parameter, value in zip(graph.get_parameters()[1:], built_in, strict=False):
            parameter.output(0).replace(openvino.opset13.constant(value).output(0))
            graph.remove_parameter(parameter)
        streams = threads if side_by_side else 1
        settings = {"INFERENCE_NUM_THREADS": threads, "NUM_STREAMS": streams, "INFERENCE_PRECISION_HINT": precision}
        settings |= {"ENABLE_CPU_PINNING": False, "ENABLE_HYPER_THREADING": True}
        compiled = core.compile_model(graph, "CPU", settings)
        self._requests = [compiled.create_infer_request() for _ in range(2 * streams if side_by_side else 1)]
        self._inputs = [request.get_input_tensor(0).data for request in self._requests]
        self._outputs = [request.get_output_tensor(0).data[0] for request in self._requests]
        self._bound: Any = None

    def bind(self, name: bytes, weights: Callable[[], Sequence[Floats]]) -> None:
        """For weights that aren't built in. `name` changes when they do."""
        if name != self._bound:
            for place, value in enumerate(weights(), 1):
                tensor = self._tensor(value)
                for request in self._requests:
                    request.set_input_tensor(place, tensor)
            self._bound = name

    def __call__(self, images: Floats) -> Floats:
        outputs, lanes = np.empty((len(images), self._outputs[0].size), np.float32), len(self._requests)
        if lanes == 1:
            for row, image in enumerate(images):
                self._inputs[0][0] = image
                self._requests[0].infer(share_outputs=True)
                outputs[row] = self._outputs[0]
            return outputs
        for row in range(len(images) + lanes):
            lane = row % lanes
            if row >= lanes:
                self._requests[lane].wait()
                outputs[row - lanes] = self._outputs[lane]
            if row < len(images):
                self._inputs[lane][0] = images[row]
                self._requests[lane].start_async()
        return outputs


def has_bfloat16() -> bool:
    return "BF16" in import_openvino().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
