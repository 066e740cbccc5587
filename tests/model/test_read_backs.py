"""How often a batch would wait for a GPU, counted on the CPU."""

from statistics import median_high

import pytest
import torch

from ottad.engine import Engine
from tests.support import toy_model
from tools.common import rehearsed
from tools.rig.pictures import pictures
from tools.rig.playing import configured

READS = {"cpu", "item", "tolist", "numpy", "nonzero", "unique", "__bool__", "__float__", "__int__", "__index__"}


class OnDevice(torch.Tensor):
    """All that is computed from one is one too, until it is read back."""

    reads = 0

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        result, name = super().__torch_function__(function, types, arguments, options), function.__name__
        masked = name == "__getitem__" and isinstance(arguments[1], cls) and arguments[1].dtype == torch.bool
        cls.reads += name in READS or masked
        return result.as_subclass(torch.Tensor) if name == "cpu" else result


def reads_a_batch(engine, frames, batch):
    counts = []
    to_images = engine.model.to_images
    engine.model.to_images = lambda pixels: to_images(pixels).as_subclass(OnDevice)
    for start in range(0, len(frames), batch):
        before = OnDevice.reads
        engine.predict(frames[start : start + batch], ["ok"] * batch)
        engine.update()
        counts.append(OnDevice.reads - before)
    return median_high(counts)


@pytest.mark.parametrize("batch", [4, 32])
@pytest.mark.parametrize(("kind", "most"), [("source", 1), ("rehearsed", 1), ("few", 3), ("many", 3)])
def test_read_backs_are_few_and_do_not_grow_with_the_batch(kind, most, batch):
    model = toy_model(classes=100 if kind == "many" else 4, device="cpu")
    engine = Engine(model, configured(adapt__method="source" if kind == "source" else "auto"))
    if kind == "rehearsed":
        rehearsed(engine, pictures(64))
    assert reads_a_batch(engine, [frame // 6 for frame in pictures(320)], batch) <= most
