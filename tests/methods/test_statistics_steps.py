"""The defining steps of methods that move statistics or keep a store, against values worked out apart."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional

from ottad.adapt.memory import Reservoir
from ottad.adapt.renormalisation import Frugal, renormalised
from ottad.backends.footprint import graph_bytes
from ottad.model.moments import Moments
from ottad.model.norms import STORED
from tests.methods.by_hand import LR, adapter, assert_first_step, plain, shannon, step
from tests.support import toy_model, toy_net
from tools.rig.pictures import pictures


@pytest.fixture
def convolutional():
    return toy_model("batch", device="cpu", precision="float32")


def first_layer(x):
    """What the toy's first BatchNorm is given, and that layer."""
    net = toy_net("batch")
    return net.conv_stem(2 * x - 1).detach(), net.bn1


def stored(method):
    return method.student.stored["bn1.running_mean"], method.student.stored["bn1.running_var"]


def close(ours, theirs):
    return torch.allclose(ours, theirs, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("kept", [None, [0, 1, 2], [1]])
def test_renormalising_is_ioffes_formula_and_the_frugal_form_drops_what_it_should(kept):
    torch.manual_seed(0)
    layer, x, upstream = nn.BatchNorm2d(3), torch.randn(4, 3, 5, 5, requires_grad=True), torch.randn(4, 3, 5, 5)
    layer.weight.data.uniform_(1, 2)
    used, batch = Moments(torch.randn(3), torch.rand(3) + 0.5), Moments.of_batch(x)
    sigma, own_sigma = ((each.variance.detach() + layer.eps).sqrt() for each in (used, batch))
    r, d = own_sigma / sigma, (batch.mean.detach() - used.mean) / sigma
    theirs = functional.batch_norm(x, None, None, layer.weight * r, layer.bias + layer.weight * d, training=True)
    if kept is None:
        ours = renormalised(layer, x, batch, used)
    else:
        ours = Frugal.apply(x, layer.weight, layer.bias, layer, [batch.detached(), used], torch.tensor(kept))
    got, wanted = ([*torch.autograd.grad(y, [x, layer.weight, layer.bias], upstream)] for y in (ours, theirs))
    for dropped in {0, 1, 2} - {*(kept or range(3))}:
        own = upstream[:, dropped]
        wanted[0][:, dropped], wanted[1][dropped] = layer.weight[dropped] / sigma[dropped] * (own - own.mean()), 0
    assert close(ours, theirs) and all(map(close, got, wanted))


def test_delta_starts_at_the_first_batch_and_averages_deviations(convolutional, x):
    method = adapter(convolutional, "delta", lr=1e-9)
    step(method, x[:4]), step(method, x[4:])
    first, second = first_layer(x)[0].transpose(0, 1).chunk(2, 1)
    mean, variance = stored(method)
    assert close(mean, 0.95 * first.mean((1, 2, 3)) + 0.05 * second.mean((1, 2, 3)))
    deviations = [(each.var((1, 2, 3), correction=0) + 1e-5).sqrt() for each in (first, second)]
    assert close((variance + 1e-5).sqrt(), 0.95 * deviations[0] + 0.05 * deviations[1])


def test_delta_weighs_down_common_classes(model, net, x):
    method, shares = adapter(model, "delta"), torch.arange(1.0, 11) / 55
    method.shares.value = shares
    step(method, x)
    p = plain(net, x).softmax(1)
    weights = 1 / shares[p.argmax(1)]
    assert_first_step(method, net, (weights / weights.mean() * shannon(p)).mean(), factor=1)
    assert close(method.shares.value, 0.95 * shares + 0.05 * p.mean(0))


def test_gprebn_mixes_running_and_source_statistics(convolutional, x):
    method, (given, layer) = adapter(convolutional, "gprebn"), first_layer(x)
    mean = 0.91 * layer.running_mean + 0.09 * given.mean((0, 2, 3))
    variance = 0.91 * layer.running_var + 0.09 * given.var((0, 2, 3), correction=0)
    assert close(
        method.normalise("bn1", layer, given), functional.batch_norm(given, mean, variance, layer.weight, layer.bias)
    )


def test_mecta_forgets_by_the_divergence_and_saves_less_than_tent(convolutional, x):
    method, (given, layer) = adapter(convolutional, "mecta", rests_below=0), first_layer(x / 2)
    step(method, x / 2)
    batch = torch.distributions.Normal(given.mean((0, 2, 3)), (given.var((0, 2, 3), correction=0) + 1e-3).sqrt())
    before = torch.distributions.Normal(layer.running_mean, (layer.running_var + 1e-3).sqrt())
    distance = (
        torch.distributions.kl_divergence(batch, before) + torch.distributions.kl_divergence(before, batch)
    ).mean()
    assert close(stored(method)[0], before.mean + (1 - torch.exp(-distance)) * (batch.mean - before.mean))
    moved = method.student.trained["bn1.weight"] != layer.weight
    assert moved.sum() == len(moved) - int(0.7 * len(moved))
    ours, tents = (
        graph_bytes(lambda n, m=each: m.logits(x[:n], grad=True)) for each in (method, adapter(convolutional, "tent"))
    )
    assert ours < tents
    step(resting := adapter(convolutional, "mecta", rests_below=1), x)
    assert resting.student.distance() == 0


@pytest.mark.parametrize("norm", ["layer", "batch"])
def test_ersk_restarts_when_the_domain_changes(norm):
    model = toy_model(norm, device="cpu")
    method = adapter(model, "ersk", lr=1e-3, window=8, deviations=12)
    for seed in range(12):
        step(method, model.to_images(pictures(32, seed)))
        assert method.student.distance() > 0
    step(method, model.to_images(pictures(32)) / 20)
    assert method.student.distance() == 0


def test_dua_moves_statistics_ever_less_and_then_seldom(convolutional):
    method, black = adapter(convolutional, "dua", views=4, first=2, every=4), torch.zeros(5, 3, 32, 32)
    step(method, black)  # every view of a black frame is that frame
    given, layer = first_layer(black)
    left = (1 - 0.099) * (1 - 0.1 * 0.94**2 - 0.005) * (1 - 0.1 * 0.94**4 - 0.005)
    assert method.updates == 3 and close(stored(method)[0], given.mean((0, 2, 3)).lerp(layer.running_mean, left))


def test_mixnorm_mixes_in_each_frames_own_statistics(convolutional):
    flat = torch.tensor([0.2, 0.9]).view(2, 1, 1, 1).expand(2, 3, 32, 32)  # so a view is its frame
    for frame, ours in zip(flat, step(adapter(convolutional, "mixnorm", mix=0.3, rate=0), flat), strict=True):

        def mix(layer, given):
            layer.running_mean.lerp_(given[0].mean((0, 2, 3)), 0.3)
            layer.running_var.lerp_(given[0].var((0, 2, 3), correction=0), 0.3)

        for layer in (net := toy_net("batch")).modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.register_forward_pre_hook(mix)
        with torch.no_grad():
            assert (ours - plain(net, frame[None])[0]).norm() < 0.01 * ours.norm()


def test_neo_centres_on_all_features_so_far(model, net, x):
    method, features = adapter(model, "neo"), net.forward_head(net.forward_features(2 * x - 1), pre_logits=True)
    step(method, x[:3])
    assert close(step(method, x[3:]), net.head(features[3:] - features.mean(0)))


@pytest.mark.parametrize(("always", "newest"), [(True, 1), (False, 0.1)])
def test_a_reservoir_evens_out_its_classes_and_samples_a_large_one_fairly(always, newest):
    store, random = Reservoir(60, 3), torch.Generator().manual_seed(0)
    for number in range(2000):
        store.offer(torch.tensor(float(number >= 1800)), {0: 1, 1: 2}.get(number % 50, 0), random, always=always)
    assert Counter(store.labels) == {0: 20, 1: 20, 2: 20}
    assert store.images()[torch.tensor(store.labels) == 0].mean() == pytest.approx(newest, abs=0.11)


def test_note_corrects_only_for_a_frame_that_chance_does_not_explain(convolutional):
    layer, noise = nn.BatchNorm2d(1, eps=0.0), torch.tensor([-1.0, 1]).repeat(8).view(1, 1, 4, 4)
    normalise = adapter(convolutional, "note", instance_aware=True).normalising(STORED).own
    # Four standard errors of a mean over 16 places are 1.
    assert close(normalise("", layer, torch.cat([noise + 0.9, noise + 3])), torch.cat([noise + 0.9, noise + 1]))


def test_sotta_steps_from_uphill_on_its_sure_frames(model, net, x):
    method = adapter(model, "sotta", memory=8, least=0.7)
    step(method, x)
    sure, names = x[plain(net, x).softmax(1).amax(1) >= 0.7], [*method.student.trained]
    weights = [*map(net.get_parameter, names)]
    slopes = torch.autograd.grad(shannon(plain(net, sure).softmax(1)).mean(), weights)
    for weight, slope in zip(weights, slopes, strict=True):
        weight.data += 0.05 * slope / torch.cat(slopes).norm()
    uphill = torch.cat(torch.autograd.grad(shannon(plain(net, sure).softmax(1)).mean(), weights))
    moved = torch.cat([method.student.trained[name] - model.source[name] for name in names])
    assert 0 < len(sure) < 8 and close(torch.cat(method.descent.grads), uphill)
    assert close(moved, -LR * uphill / (uphill.abs() + 1e-8))
