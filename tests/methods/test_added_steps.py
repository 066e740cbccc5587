"""The steps of methods that add branches or views, or that match the source, against plain timm and torch."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torchvision.transforms.v2 import functional as image

from ottad.adapt import augment
from ottad.adapt.policy import EDITS, PAIRS
from ottad.backends import footprint
from ottad.backends.backbone import Backbone
from ottad.config.schema import ModelConfig
from tests.methods.by_hand import LR, adapter, assert_first_step, plain, same_draws, shannon, step
from tests.support import toy_model, toy_net
from tools.rig.pictures import pictures


def test_cfa_matches_three_moments_and_class_means_with_a_clipped_gradient(model, net, x):
    def described(x):
        features = net.forward_head(net.forward_features(2 * x - 1), pre_logits=True)
        h, labels = functional.layer_norm(features, [32]).tanh(), net.head(features).argmax(1)
        moments = [h.mean(0), h.var(0, correction=0), ((h - h.mean(0)) ** 3).mean(0)]
        return moments, {label: h[labels == label].mean(0) for label in labels.tolist()}

    with torch.no_grad():
        source_moments, source_means = described(model.to_images(pictures(32, seed=9)))
    moments, means = described(x)
    loss = sum((moments[k] - source_moments[k]).norm() / 2 ** (k + 1) for k in range(3))
    loss += torch.stack([(means[c] - source_means[c]).norm() for c in means.keys() & source_means.keys()]).mean() / 2
    step(method := adapter(model, "cfa", clip=100), x)
    assert_first_step(method, net, loss, factor=1)
    step(method := adapter(model, "cfa", clip=0.01), x)
    assert method.student.distance() == pytest.approx(LR * 0.01, rel=0.01)


@pytest.mark.parametrize("unsure", [0, 100])
def test_vida_scales_its_branches_by_doubt_and_moves_them_at_their_own_rates(model, net, x, unsure):
    method, draws = adapter(model, "vida", rank=4, views=3, unsure=unsure), torch.Generator().manual_seed(1)
    for name in method.student.added:
        for weights in (method.student, method.teacher):
            weights.trained[name].data.normal_(std=0.03, generator=draws)
    ours, theirs = (
        {k: v.detach().clone().requires_grad_() for k, v in each.trained.items()}
        for each in (method.student, method.teacher)
    )

    def run(view, weights, narrow, wide):
        branched = copy.deepcopy(net)
        for name in (f"blocks.{block}.attn.{layer}" for block in (0, 1) for layer in ("qkv", "proj")):
            down, up = weights[f"+{name}.weight.down"], weights[f"+{name}.weight.up"]
            both = narrow * up[:, :1] @ down[:1] + wide * up[:, 1:] @ down[1:]
            branched.get_submodule(name).register_forward_hook(lambda _, given, out, both=both: out + given[0] @ both.T)
        return torch.func.functional_call(branched, {k: v for k, v in weights.items() if k[0] != "+"}, 2 * view - 1)

    draws = same_draws(method)
    doubt = 0.1 * torch.stack([run(augment.strong(x, draws), theirs, 1, 1) for _ in range(3)]).var(0).mean().item()
    scales = (1 + doubt, 1 - doubt) if unsure else (1 - doubt, 1 + doubt)
    target, logits = run(x, theirs, *scales).detach(), run(x, ours, *scales)
    loss = -(target.softmax(1) * logits.log_softmax(1) + logits.softmax(1) * target.log_softmax(1)).sum(1).mean() / 2
    assert torch.allclose(step(method, x), target, atol=1e-3)
    for name, rate, momentum in (("+blocks.0.attn.qkv.weight.up", 0.4, 0.8), ("blocks.0.attn.qkv.weight", 1, 0.999)):
        move = -1.9 * LR * rate * torch.autograd.grad(loss, ours[name], retain_graph=True)[0]
        assert (method.student.trained[name] - ours[name] - move).norm() < 0.01 * move.norm()
        assert torch.allclose(
            method.teacher.trained[name], theirs[name].lerp(ours[name] + move, 1 - momentum), atol=1e-5
        )


def test_ecotta_starts_as_the_source_and_steps_its_branches_on_entropy_and_their_changes(x):
    model, net = toy_model("batch", device="cpu", precision="float32"), toy_net("batch")
    method, draws = adapter(model, "ecotta"), torch.Generator().manual_seed(1)
    assert torch.allclose(method.logits(x), plain(net, x), atol=1e-3)
    for value in method.student.parameters:
        value.data += 0.02 * torch.randn(value.shape, generator=draws)
    start = {name: value.detach().clone().requires_grad_() for name, value in method.student.trained.items()}
    outputs, changes = [], []

    def joined(stage, before, output):
        w = {name.removeprefix(f"+{stage}."): value for name, value in start.items()}
        branch = functional.conv2d(before, w["kernel"], stride=before.shape[2] // output.shape[2], padding=1)
        branch = (
            nn.BatchNorm2d(len(w["gate"]), affine=False)(branch).movedim(1, 3) * w["branch_scale"] + w["branch_shift"]
        )
        return (output.movedim(1, 3) * w["scale"] + w["shift"] + w["gate"] * branch.relu()).movedim(3, 1)

    def beside(stage, output):
        if outputs:
            changes.append((joined(stage, outputs[-1].detach(), output.detach()) - output.detach()).abs().mean())
            output = joined(stage, outputs[-1], output)
        outputs.append(output)
        return output

    for stage in (each["module"] for each in net.feature_info):
        net.get_submodule(stage).register_forward_hook(lambda _, __, output, stage=stage: beside(stage, output))
    doubts = shannon(plain(net, x).softmax(1))
    assert 0 < (doubts < 0.4 * math.log(10)).sum() < 8
    loss = doubts[doubts < 0.4 * math.log(10)].mean() + 0.25 * sum(changes)
    step(method, x)
    for name, slope in zip(start, torch.autograd.grad(loss, list(start.values())), strict=True):
        assert (method.student.trained[name] - start[name] + LR * slope).norm() < 0.02 * LR * slope.norm() + 1e-6


@pytest.mark.parametrize("architecture", ["resnet18", "resnet26", "mobilenetv3_small_100"])
def test_mecta_and_ecotta_keep_less_for_the_backward_pass_than_tent(architecture):
    import timm

    model = Backbone(timm.create_model(architecture), ModelConfig(device="cpu", precision="float32", input_size=96))
    x = model.to_images(pictures(2, size=(96, 96)))

    def kept(name):
        method = adapter(model, name)
        method.flops(1, learn=True)  # counted now, and not while measuring
        return footprint.graph_bytes(lambda frames: method.logits(x[:frames], grad=True))

    assert max(kept("mecta"), kept("ecotta")) < 0.8 * kept("tent")


def test_teslas_edits_span_their_published_ranges(x):
    def edited(number, strength):
        return EDITS[number](x, torch.tensor(float(strength)))

    assert len(PAIRS) == 91
    assert all(torch.allclose(edited(number, 0.5), x, atol=1e-5) for number in range(9))
    assert torch.allclose(edited(2, 0.5 + 4 / 32 / 0.9)[..., :-4], x[..., 4:], atol=1e-5)
    assert torch.allclose(
        edited(4, 1)[..., 8:24, 8:24], image.rotate(x, 30, image.InterpolationMode.BILINEAR)[..., 8:24, 8:24], atol=1e-4
    )
    for number, adjust in enumerate([image.adjust_contrast, image.adjust_saturation, image.adjust_brightness], 5):
        assert torch.allclose(edited(number, 0), adjust(x, 0.1), atol=1e-3)
        assert torch.allclose(edited(number, 1), adjust(x, 1.9), atol=1e-3)
    assert torch.equal(edited(9, 0.25), torch.where(x >= 0.25, 1 - x, x))
    assert torch.equal(edited(10, 0), image.posterize(x, 4))


def test_tesla_hardens_its_view_then_follows_the_teachers_mean(model, net, x):
    method = adapter(model, "tesla", crops=2)
    draws, policy, means = same_draws(method), copy.deepcopy(method.policy), []
    for layer in (layer for layer in net.modules() if isinstance(layer, nn.LayerNorm)):
        read = 1 if layer in (net.blocks[1].norm2, net.norm) else None
        layer.register_forward_pre_hook(lambda _, given, read=read: means.append(given[0][:, :read].mean((1, 2))))
    pairs = policy.draw(8, draws, evenly=True)
    clean, hard = plain(net, x).softmax(1), plain(net, policy.edited(x, pairs)).softmax(1)
    each = (torch.stack(means[5:]) - torch.stack(means[:5])).square().mean(0) - shannon(hard)
    policy_loss = (each + each.detach() * policy.logits.softmax(0).log()[pairs]).mean()
    slopes = torch.autograd.grad(policy_loss, [policy.logits, policy.strengths])
    answer = step(method, x)
    for learnt, slope in zip([method.policy.logits, method.policy.strengths], slopes, strict=True):
        assert torch.allclose(learnt.grad, slope, atol=1e-4) and learnt.abs().max().item() == pytest.approx(0.1)

    views = [x, *(augment.resized_crops(x, draws, 0.8) for _ in range(2))]
    target = (clean + plain(net, views[1]).softmax(1) + plain(net, views[2]).softmax(1)).detach() / 3
    easy = plain(net, views[torch.randint(3, (), generator=draws)]).softmax(1)
    hard = plain(net, method.policy.edited(x, method.policy.draw(8, draws)).detach()).softmax(1)
    loss = (target * (target / hard).log() - easy * target.log()).sum(1).mean() - shannon(easy.mean(0))
    assert "head.weight" not in method.student.trained
    assert_first_step(method, net, loss, factor=1)
    tenth = {name: net.get_parameter(name).lerp(value, 0.1) for name, value in method.student.trained.items()}
    assert torch.allclose(answer, torch.func.functional_call(net, tenth, 2 * x - 1), atol=1e-3)
