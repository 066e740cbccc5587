"""These need a GPU, and neither a network nor any data."""

import pytest
import timm
import torch

from ottad import methods
from ottad.backends.backbone import Backbone
from ottad.config.schema import ModelConfig
from ottad.engine import Engine
from ottad.model import norms
from tests.methods.suited import ONLY, config_for, new_model
from tests.support import toy_model
from tools.rig.pictures import pictures
from tools.rig.playing import configured, play, tops

pytestmark = [pytest.mark.hardware, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@pytest.mark.parametrize("norm", ["layer", "batch"])
@pytest.mark.parametrize(("precision", "agreement"), [("float32", 0.97), ("auto", 0.85)])
def test_agrees_with_the_cpu(norm, precision, agreement):
    config, frames = configured(adapt__method="tent", watchdog__enabled=False), pictures(64)
    cpu, gpu = (Engine(toy_model(norm, device=device, precision=precision), config) for device in ("cpu", "cuda"))
    assert (tops(play(cpu, frames)) == tops(play(gpu, frames))).mean() >= agreement
    assert gpu.adapter.student.distance() == pytest.approx(cpu.adapter.student.distance(), rel=0.25)


@pytest.mark.parametrize("name", methods.BUILT_IN)
def test_rollback_is_exact_under_mixed_precision(name):
    model, frames = new_model(ONLY.get(name, ["batch"])[0], device="cuda"), pictures(16)
    before = model(model.to_images(frames)).logits.cpu()
    engine = Engine(model, config_for(model, name), keep_trusted=True)
    assert all(answers.logits.isfinite().all() for answers in play(engine, pictures(80, seed=1)))
    engine.restore(engine.adapter.state_dict())
    engine.rollback()
    assert torch.equal(play(engine, frames)[0].logits, before)


def norm_weights(model, seed=0):
    torch.manual_seed(seed)
    moved = {name: model.source[name] for name in norms.trainable_names(model.net, "norm")}
    return {name: (value + 0.02 * torch.randn_like(value)).requires_grad_() for name, value in moved.items()}


def gradient(seen, weights):
    loss = seen.logits.square().sum() + seen.features.square().sum() + seen.stage_features[:, ::2].sum()
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, list(weights.values()))])


def close(ours, theirs):
    return (ours - theirs).norm() <= 0.01 * theirs.norm()


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "resnet18", "mobilenetv3_small_100"])
def test_graphs_give_eager_answers_and_gradients_for_new_frames_and_weights(name):
    model, results = Backbone(timm.create_model(name), ModelConfig(device="cuda")), {True: [], False: []}
    for enabled, kept in results.items():
        model.graphs.enabled = enabled
        for seed in range(10):
            x, weights = model.to_images(pictures(2 + seed % 2, seed, (224, 224))), norm_weights(model, seed)
            seen = model(x, weights, norms.BATCH, grad=True, stage_features=True)
            between = model(x.flip(3), weights, norms.BATCH)
            kept.append((seen.logits, between.logits, gradient(seen, weights)))
    assert len(model.graphs.recordings) == 4
    for ours, theirs in zip(*results.values(), strict=True):
        assert torch.equal(ours[0], theirs[0]) and torch.equal(ours[1], theirs[1]) and close(ours[2], theirs[2])


def test_two_passes_may_wait_for_their_gradients_at_once():
    model = toy_model(device="cuda")
    weights, batches = norm_weights(model), [model.to_images(pictures(4, seed)) for seed in range(2)]
    expected = [gradient(model(x, weights, grad=True), weights) for x in batches]
    for _ in range(3):
        waiting = [model(x, weights, grad=True) for x in batches]
        assert all(close(gradient(seen, weights), right) for seen, right in zip(waiting, expected, strict=True))
    assert model.graphs.recordings


def test_a_pass_that_reads_values_back_stays_eager():
    model = toy_model("batch", device="cuda")  # its last stage is 1 by 1, so BatchNorm looks for any variance
    x = model.to_images(pictures(4))
    first, *later = (model(x, None, norms.BATCH).logits for _ in range(5))
    assert not model.graphs.recordings and all(torch.equal(first, each) for each in later)


def test_a_learning_step_replays_its_forward_and_backward_passes():
    model = toy_model(device="cuda")
    engine = Engine(model, configured(adapt__method="tent", watchdog__enabled=False))
    play(engine, pictures(64))
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: pytest.fail("the network ran in Python")):
        play(engine, pictures(64, seed=1))
    assert engine.updates == 8
