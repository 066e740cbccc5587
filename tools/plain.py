"""OpenCV and OpenVINO with no ottad, as the baseline that someone with a CPU would pick.

    python -m tools.plain VIDEO GRAPH.xml PRECISION [BOXES]

It prints the frames that it answered after the first 16, their seconds, and their CPU seconds.
"""

import json
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

SIDE = 224
LONGEST_S = 12  # every frame costs it the same


def write_graph(net: Any, batch: int, file: Path) -> None:
    import openvino
    import torch

    shape = [batch, 3, SIDE, SIDE]
    graph = openvino.convert_model(torch.export.export(net.eval(), (torch.zeros(shape),)))
    graph.reshape(shape)
    openvino.save_model(graph, file, compress_to_fp16=False)


def classifier(file: Path, precision: str) -> Callable[[Sequence[Any]], Any]:
    """From RGB frames of the right size to classes, with OpenVINO's other settings at their defaults."""
    import openvino

    compiled = openvino.Core().compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": precision})
    return lambda frames: compiled(cv2.dnn.blobFromImages(frames, 1 / 127.5, mean=(127.5,) * 3))[0].argmax(1)


def loop(video: str, file: str, precision: str, boxes: str = "[[0, 0, 1, 1]]") -> None:
    classify, capture, regions = classifier(Path(file), precision), cv2.VideoCapture(video), json.loads(boxes)
    stamps = []
    while (picture := capture.read()[1]) is not None:
        high, wide = picture.shape[:2]
        crops = [
            picture[int(y * high) : int((y + h) * high), int(x * wide) : int((x + w) * wide)] for x, y, w, h in regions
        ]
        classify([cv2.cvtColor(cv2.resize(crop, (SIDE, SIDE)), cv2.COLOR_BGR2RGB) for crop in crops])
        stamps.append((len(stamps), time.perf_counter(), time.process_time()))
        if len(stamps) > 16 and stamps[-1][1] - stamps[15][1] > LONGEST_S:
            break
    print(*np.subtract(stamps[-1], stamps[15]))


if __name__ == "__main__":
    loop(*sys.argv[1:])
