"""These need a GPU, and neither a network nor any data."""

import pytest
import torch

from ottad import methods
from ottad.engine import Engine
from tests.support import configured, pictures, play, tops, toy_model

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@pytest.mark.parametrize("norm", ["layer", "batch"])
@pytest.mark.parametrize(("precision", "agreement"), [("float32", 0.97), ("auto", 0.85)])
def test_agrees_with_the_cpu(norm, precision, agreement):
    config, frames = configured(adapt__method="tent", watchdog__enabled=False), pictures(64)
    cpu, gpu = (Engine(toy_model(norm, device=device, precision=precision), config) for device in ("cpu", "cuda"))
    assert (tops(play(cpu, frames)) == tops(play(gpu, frames))).mean() >= agreement
    assert gpu.adapter.student.distance() == pytest.approx(cpu.adapter.student.distance(), rel=0.25)


@pytest.mark.parametrize("name", methods.BUILT_IN)
def test_rollback_is_exact_under_mixed_precision(name):
    model, frames = toy_model("batch", device="cuda"), pictures(16)
    before = model(model.to_images(frames)).logits.cpu()
    engine = Engine(model, configured(adapt__method=name), keep_trusted=True)
    assert all(answers.logits.isfinite().all() for answers in play(engine, pictures(80, seed=1)))
    engine.restore(engine.adapter.state_dict())
    engine.rollback()
    assert torch.equal(play(engine, frames)[0].logits, before)
