"""The defining steps of the survey's losses, views and input changes, on plain timm and torch."""

import torch
from torch.nn import functional

from ottad.adapt import augment
from tests.methods.by_hand import LR, adapter, assert_first_step, plain, same_draws, shannon, step, unit_features


def kl(p, q):
    return (p * (p.log() - q.log())).sum(-1)


def near(ours, theirs):
    return (ours - theirs).norm() < 0.01 * theirs.norm()


def test_realm_steps_on_barrons_loss(model, net, x):
    step(method := adapter(model, "realm"), x)
    entropies = shannon(plain(net, x).softmax(1))
    assert_first_step(method, net, (1.85 / 0.15 * ((entropies / 0.185 + 1) ** 0.075 - 1)).mean())


def test_ttc_weighs_the_mean_with_the_mirror_image_and_accumulates(model, net, x):
    method, p = (
        adapter(model, "ttc", accumulate=16),
        (plain(net, x).softmax(1) + plain(net, x.flip(3)).softmax(1).detach()) / 2,
    )
    assert near(step(method, x).exp(), p) and method.student.distance() == 0
    step(method, x)
    weights = shannon(p).detach() ** -0.5
    assert_first_step(method, net, (weights / weights.mean() * shannon(p)).mean())


def test_ecl_pushes_down_the_classes_that_a_frame_is_not(model, net, x):
    step(method := adapter(model, "ecl"), x)
    p, terms = plain(net, x).softmax(1), []
    bars = p.detach().quantile(0.75, dim=0)
    for row in p:
        terms += [
            -(1 - row[c].item() / bars[c]) * (1 - row[c]).log()
            for c in range(10)
            if row[c] < bars[c] and c != row.argmax()
        ]
    assert_first_step(method, net, sum(terms) / 8)


def test_musla_steps_the_norm_layers_and_then_the_classifier(model, net, x):
    logits = step(method := adapter(model, "musla"), x)
    p = plain(net, x).softmax(1)
    assert_first_step(method, net, shannon(p).mean() - shannon(p.mean(0)))
    errors = logits.softmax(1) - (0.9 * functional.one_hot(logits.argmax(1), 10) + 0.01)
    assert near(method.head["bias"] - net.head.bias, -1.9 * LR * errors.mean(0))


def test_tsd_distils_into_prototypes_and_draws_neighbours_together(model, net, x):
    step(method := adapter(model, "tsd", cohesion=2), x)
    unit, p = unit_features(net, x), plain(net, x).softmax(1)
    bank = torch.cat([functional.normalize(net.head.weight), unit]).detach()
    scores = torch.cat([net.head(net.head.weight).softmax(1), p]).detach()
    means = torch.stack([bank[scores.argmax(1) == label].sum(0) for label in range(10)])
    y, (cosines, rows) = (unit @ functional.normalize(means).T).softmax(1), (unit.detach() @ bank.T).topk(3)
    distilled = -(p.detach() * y.log()).sum(1)[y.argmax(1) == p.argmax(1)].mean()
    loss = distilled + 2 * (cosines * (p[:, None] - scores[rows]).square().sum(2)).mean()
    assert near(method.student.trained["pos_embed"].grad, *torch.autograd.grad(loss, net.pos_embed))


def test_pad_draws_agreeing_views_to_their_classes_weights(model, net, x):
    method = adapter(model, "pad", restore=0)
    for frame in x.split(1):
        views = augment.augmix(frame, 8, same_draws(method))
        said, votes, label = step(method, frame), plain(net, views).argmax(1), plain(net, frame).argmax()
        assert (votes == said.argmax()).sum() == votes.bincount().max()
        if (votes == label).sum() > 4:
            break
        assert method.student.distance() == 0
    row = functional.normalize(net.head.weight[label].detach(), dim=0)
    assert_first_step(method, net, (unit_features(net, views) - row).abs().sum(1).mean())


def test_ttpr_draws_three_views_to_their_mean(model, net, x):
    method = adapter(model, "ttpr", steps=1)
    views = augment.one_edit(torch.cat([x, x]), same_draws(method))
    step(method, x)
    p = [plain(net, each).softmax(1) for each in (x, *views.chunk(2))]
    decay = 5e-4 / 2 * sum(each.square().sum() for each in net.parameters())
    assert_first_step(method, net, (shannon(p[0]) + sum(kl(each, sum(p) / 3) for each in p)).mean() + decay, factor=1)


def test_tipi_steps_on_the_worst_small_change(model, net, x):
    method = adapter(model, "tipi", epsilon=0.05, sureness=0.01)
    start = (0.1 * torch.rand(x.shape, generator=same_draws(method)) - 0.05).requires_grad_()
    step(method, x)
    p = plain(net, x).softmax(1)
    (slope,) = torch.autograd.grad(kl(net(2 * x - 1 + start).softmax(1), p.detach()).mean(), start)
    worst = (start + 0.05 * slope.sign()).clamp(-0.05, 0.05).detach()
    assert_first_step(
        method, net, (kl(net(2 * x - 1 + worst).softmax(1), p.detach()) + 0.01 * shannon(p)).mean(), factor=1
    )


def test_spa_lets_a_frame_teach_two_degraded_views(model, net, x):
    method = adapter(model, "spa")
    noise = torch.randn(x.shape[1:], generator=(random := same_draws(method)))
    masked = augment.without_some_low_frequencies(x, random, 0.2)
    step(method, x)
    before, after = (torch.fft.fft2(each - 0.5) for each in (x, masked))
    gone = (after.abs() < 1e-3) & (before.abs() > 0.01)
    assert (after - before)[~gone].abs().max() < 0.02 and not gone[..., 4:-3, :].any() and 7 < gone.sum() / 24 < 13
    roots = torch.full((2, 2), 0.4**0.5, requires_grad=True)
    share, p = torch.kron(roots**2, torch.ones(16, 16)), plain(net, x).softmax(1).detach()
    views = [net(z).softmax(1) for z in (2 * masked - 1, ((1 - share) * (2 * x - 1) + share * noise).clamp(-1, 1))]
    loss = sum(kl(p, q)[p.amax(1) > q.amax(1)].mean() for q in views)
    climbed = roots + 100 * LR * torch.autograd.grad(loss, roots, retain_graph=True)[0]
    assert near(method.roots[0, 0], (climbed * (0.4 / climbed.square().mean()).sqrt()).clamp(-1, 1))
    assert_first_step(method, net, loss, factor=1)


def test_slr_starts_as_the_frozen_model_and_trains_its_input(model, net, x):
    method, shift = adapter(model, "slr"), torch.zeros(3, 1, 1, requires_grad=True)
    p = plain(net, x + shift).softmax(1)
    assert near(step(method, x).softmax(1), p)
    q, mean = p.clamp(max=0.99), 0.09 + 0.1 * p.mean(0)
    loss = -0.025 * (q * (q / (1 - q) + 1e-5).log()).sum(1).mean() + kl(mean, torch.tensor(0.1))
    assert near(method.net["shift"].grad, *torch.autograd.grad(loss, shift))


def test_dn_trains_patches_alone_and_anchors_one_at_a_jump(model, net, x):
    method = adapter(model, "dn", side=8, teacher_momentum=0.9)
    view = augment.strong(x, same_draws(method)).requires_grad_()
    step(method, x)
    loss = functional.cross_entropy(plain(net, view), plain(net, x).softmax(1).detach())
    slopes = torch.stack(torch.autograd.grad(loss, view)[0].sum(0)[:, 12:20, 8:24].chunk(2, 2))
    assert near(method.patches, -LR * slopes.sign()) and near(method.teacher, -0.1 * LR * slopes.sign())
    method.notice(method.confidence - 0.3)
    assert near(method.weights, LR * slopes[1].abs() / (LR**2 + 0.01)) and near(method.anchor, method.patches[1])
