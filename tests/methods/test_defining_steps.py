"""Each method's own step, against values worked out by hand or on plain timm and torch."""

import copy
import math

import numpy as np
import pytest
import torch
from torch.nn import functional

from ottad.adapt import anchors, augment, losses, memory
from ottad.adapt.weights import Student
from tests.methods.by_hand import LR, adapter, assert_first_step, plain, same_draws, shannon, step, unit_features
from tests.support import toy_model, toy_net
from tools.rig.pictures import pictures


def test_kalman_filter(model):
    student = Student(model, ["norm.bias"])
    kalman, source = anchors.Kalman(student, noise=0.05), model.source["norm.bias"]
    student.trained["norm.bias"].data += 1
    kalman.filter(student)
    # v = 0.05, b = 0.95, so h = 0.05 and the weight is 0.99 + 0.0005.
    assert torch.allclose(student.trained["norm.bias"] - source, torch.tensor(0.9905))
    assert kalman.variance == pytest.approx(0.0475)
    kalman.filter(student)
    # v = 0.09655475, b = 0.907740, h = 0.907740 * 0.0495 + 0.092260 * 0.9905 = 0.136316.
    assert torch.allclose(student.trained["norm.bias"] - source, torch.tensor(0.99 * 0.9905 + 0.00136316))
    kalman.filter(student)
    assert kalman.variance == pytest.approx(0.89 * (0.9801 * 0.0876467 + 0.05), rel=1e-5)  # b is at its floor


def test_eata_weighs_the_anchor_by_squared_gradients(model, net, x):
    method = adapter(model, "eata", fisher_frames=8)
    step(method, x)
    logits = plain(net, x)
    (grad,) = torch.autograd.grad(functional.cross_entropy(logits, logits.argmax(1)), net.norm.bias)
    assert method.student.distance() == 0
    method.student.trained["norm.bias"].data += 0.5
    assert method.fisher.penalty(method.student).item() == pytest.approx(0.25 * grad.square().sum().item(), rel=1e-3)


def test_rdumb_starts_afresh_after_its_period(model, x):
    method = adapter(model, "rdumb", period=16)
    step(method, x)
    assert method.student.distance() > 0
    step(method, x)
    assert method.student.distance() == 0 and method.mean.value is None and not method.descent.optimizer.state


def test_sar_reset_leaves_no_momentum(model, x):
    method = adapter(model, "sar", reset_below=100.0)
    step(method, x)
    assert method.updates == 1 and method.student.distance() == 0 and not method.descent.optimizer.state


def test_deyo(model, net, x):
    method = adapter(model, "deyo", drop=0.001)
    broken = plain(net, augment.shuffle_tiles(x, same_draws(method))).softmax(1).detach()
    step(method, x)
    p = plain(net, x).softmax(1)
    h, rows = shannon(p), range(8)
    drop = (p[rows, p.argmax(1)] - broken[rows, p.argmax(1)]).detach()
    weights = (0.4 * math.log(10) - h.detach()).exp() + drop.exp()
    assert_first_step(method, net, (weights * h)[(h < 0.5 * math.log(10)) & (drop > 0.001)].mean())


def test_shuffled_tiles_keep_every_pixel_of_a_frame_that_is_not_square():
    x = torch.rand(2, 3, 18, 33)
    shuffled = augment.shuffle_tiles(x, torch.Generator())
    assert not torch.equal(shuffled, x) and torch.equal(shuffled.flatten(2).sort().values, x.flatten(2).sort().values)


@pytest.mark.parametrize(("name", "epsilon"), [("conj-ce", 0), ("conj-poly", 8)])
def test_conjugate_solves_the_linear_system_and_answers_after_the_step(model, net, x, name, epsilon):
    method = adapter(model, name)
    answered = step(method, x)
    z = plain(net, x)
    p = z.softmax(1)
    y = torch.linalg.solve(torch.eye(10) + epsilon * (p.diag_embed() - p[:, :, None] * p[:, None]), p)
    assert_first_step(method, net, (z.logsumexp(1) - (y * z).sum(1) + epsilon * (y * (1 - p)).sum(1)).mean())
    assert torch.equal(answered, method.logits(x))


def test_memo_adapts_to_each_frame_alone(model, net, x):
    method = adapter(model, "memo", views=4)
    draws = same_draws(method)
    answered = step(method, x[:2])
    for frame, logits in zip(x[:2].split(1), answered, strict=True):
        own = copy.deepcopy(net)
        shannon(plain(own, augment.augmix(frame, 4, draws)).softmax(1).mean(0)).backward()
        torch.optim.SGD(own.parameters(), LR).step()
        assert torch.allclose(logits, plain(own, frame)[0], atol=2e-3)
    assert method.student.distance() == 0


@pytest.mark.parametrize("name", ["cotta", "petal", "i-cotta", "i-petal"])
def test_cotta_follows_the_mean_of_the_teachers_views(model, net, x, name):
    method = adapter(model, name, threshold=1.0, views=3, restore=0.0)
    draws = same_draws(method)
    answered = step(method, x)
    target = torch.stack([plain(net, augment.strong(x, draws)) for _ in range(3)]).mean(0).detach()
    z = plain(net, x)
    both_ways = functional.cross_entropy(z, target.softmax(1)) + functional.cross_entropy(target, z.softmax(1))
    assert_first_step(method, net, both_ways / 2)
    assert torch.allclose(answered, z if name.startswith("i-") else target, atol=1e-4)
    share = 0 if name.startswith("i-") else 0.001
    assert method.teacher.distance() == pytest.approx(share * method.student.distance(), rel=0.02)


@pytest.mark.parametrize("share", [0.01, 0.5])
def test_random_restore_returns_its_share(model, share):
    student = Student(model, [name for name in model.source if "mlp" in name])
    for parameter in student.parameters:
        parameter.data += 1
    anchors.restore_at_random(student, share, torch.Generator())
    assert 1 - student.distance() ** 2 / sum(p.numel() for p in student.parameters) == pytest.approx(share, rel=0.2)


def test_petal_restores_the_least_used_weights_even_among_zeros(model):
    student = Student(model, ["norm.bias"])
    student.parameters[0].data += 1
    anchors.restore_least_used(student, [torch.arange(32.0) - 3], 3 / 32)
    assert (student.parameters[0] == student.source[0]).nonzero().flatten().tolist() == [2, 3, 4]
    anchors.restore_least_used(student, [(torch.arange(32) > 9).float()], 3 / 32)
    assert student.distance() ** 2 == pytest.approx(22)


def test_consistency(model, net, x):
    method = adapter(model, "i-consistency")
    target = plain(net, augment.strong(x, same_draws(method))).softmax(1).detach()
    step(method, x)
    assert_first_step(method, net, functional.cross_entropy(plain(net, x), target))


def test_roid_consistency_term(model, net, x):
    method = adapter(model, "roid")
    draws = same_draws(method)
    step(method, x)
    z = plain(net, x)
    p = z.softmax(1)
    a, c = 1 - p.detach().sum(1) / p.detach().norm(dim=1) / math.sqrt(10), -shannon(p.detach())
    a, c = ((v - v.min()) / (v.max() - v.min()) for v in (a, c))
    keep, q = a >= a.mean(), p.clamp(max=0.99)
    view = plain(net, augment.strong(x[keep], draws, soft=True))
    ratio = -(q * (q / (1 - q) + 1e-5).log()).sum(1)[keep]
    both = -(p[keep] * view.log_softmax(1) + view.softmax(1) * z[keep].log_softmax(1)).sum(1) / 2
    assert_first_step(method, net, ((3 * a * c).exp()[keep] * (ratio + both)).sum() / 8, factor=1.9 * 0.99)


def test_the_hybrid_freezes_its_teacher_and_the_student_answers(model, x):
    method = adapter(model, "cotta", freeze_teacher_after=8, teacher_momentum=0.5, threshold=1.0, views=1)
    step(method, x)
    frozen_at, expected = method.teacher.distance(), method.logits(x)
    assert torch.allclose(step(method, x), expected, atol=1e-4)
    assert method.teacher.distance() == frozen_at > 0


def test_rotta_memory_evicts_from_the_largest_class_and_keeps_surer_frames():
    store = memory.BalancedMemory(size=4, classes=3)  # a quota of 4/3, so two frames a class

    def offer(label, margin):
        store.offer(torch.zeros(1, 3, 2, 2), margin * functional.one_hot(torch.tensor([label]), 3).float())

    for label, margin in [(0, 9), (0, 2), (1, 9), (1, 9)]:
        offer(label, margin)
    offer(1, 0.1)  # its class is full of better frames
    assert store.labels == [0, 0, 1, 1] and store.ages == [5, 4, 3, 2]
    offer(2, 9)  # takes the place of the unsure frame
    assert store.labels == [0, 2, 1, 1] and store.ages == [6, 1, 4, 3]
    assert store.sample()[1].tolist() == pytest.approx([1 / (1 + math.exp(age / 4)) for age in store.ages])


@pytest.mark.parametrize("name", ["rotta", "i-rotta"])
def test_rotta_moves_its_statistics_only_when_it_rehearses(name):
    model, net = toy_model("batch", device="cpu", precision="float32"), toy_net("batch")
    method, x = adapter(model, name, memory=8), model.to_images(pictures(8))
    step(method, x[:7])
    assert method.updates == 0 and torch.equal(method.teacher.stored["bn1.running_mean"], net.bn1.running_mean)
    step(method, x[7:])
    batch_mean = net.conv_stem(2 * method.store.sample()[0] - 1).mean((0, 2, 3))
    assert method.updates == 1
    assert torch.allclose(
        method.teacher.stored["bn1.running_mean"], 0.95 * net.bn1.running_mean + 0.05 * batch_mean, atol=1e-6
    )


@pytest.mark.parametrize("name", ["i-contrastive", "adacontrast", "i-adacontrast"])
def test_contrastive_losses(model, net, x, name):
    method = adapter(model, name, queue=32)
    draws, (queue, queue_labels) = same_draws(method), (column.clone() for column in method.keys.columns)
    step(method, x)
    labels = plain(net, augment.flip(x, draws)).argmax(1)
    first, second = augment.contrastive(x, draws), augment.contrastive(x, draws)
    query, key = unit_features(net, first), unit_features(net, second).detach()
    own = ((query * key).sum(1) / 0.07).exp()
    others = ((query @ queue.T / 0.07).exp() * (labels[:, None] != queue_labels)).sum(1)
    loss = -(own / (own + others)).log().mean()
    if name != "i-contrastive":
        z = plain(net, first)
        decay = 0.5e-4 * sum(parameter.square().sum() for parameter in net.parameters())
        loss = loss + functional.cross_entropy(z, labels) - shannon(z.softmax(1).mean(0)) + decay
    assert_first_step(method, net, loss)
    assert torch.equal(method.keys.newest(8)[1], labels)


def test_adacontrast_labels_are_voted_by_neighbours(model, x):
    method = adapter(model, "adacontrast", warm_up=1, neighbours=2)
    seen = model(x[:1])
    unit = functional.normalize(seen.features)
    method.bank.push(torch.cat([unit, unit, -unit]), functional.one_hot(torch.tensor([7, 7, 3]), 10).float())
    assert method.vote(seen).tolist() == [7]


def test_t3a(model, net, x):
    answered = step(adapter(model, "t3a", supports=2), x)
    features = net.forward_head(net.forward_features(2 * x - 1), pre_logits=True)
    supports = torch.cat([net.head.weight, features])
    p = net.head(supports).softmax(1)
    h = -(p * net.head(supports).log_softmax(1)).sum(1)
    for label in range(10):
        best = sorted((i for i in range(18) if p[i].argmax() == label), key=lambda i: h[i])[:2]
        prototype = functional.normalize(functional.normalize(supports[best]).sum(0), dim=0)
        assert torch.allclose(answered[:, label], features @ prototype, atol=1e-4)


def test_tast(model, x):
    method = adapter(model, "tast", heads=2, neighbours=3)
    w = {name: value.detach().clone().numpy() for name, value in method.ensemble.weights.items()}
    answered = step(method, x)
    supports, labels = method.bank.features.numpy(), method.bank.labels.numpy()
    expected = np.zeros((8, 10))
    for head in range(2):
        g = w["after"][head] * ((supports * w["before"][head]) @ w["mix"].T)
        means = np.stack([g[labels == label].mean(0) if label in labels else 0 * g[0] for label in range(10)])
        cosines = g @ means.T / np.outer(np.linalg.norm(g, axis=1), np.linalg.norm(means, axis=1) + 1e-12)
        p = np.exp(10 * cosines) / np.exp(10 * cosines).sum(1, keepdims=True)
        likeness = model(x).features.numpy() @ supports.T / np.linalg.norm(supports, axis=1)
        expected += p[np.argsort(-likeness)[:, :3]].mean(1) / 2
    assert np.allclose(answered.exp(), expected, atol=1e-4)
    assert np.isclose(supports, model(x).features[0].numpy(), atol=1e-5).all(1).any()  # as long as it was
    assert not np.allclose(method.ensemble.weights["mix"].detach(), w["mix"])


def test_soft_likelihood_ratio_by_hand():
    logits = torch.tensor([[0.75, 0.25]]).log()
    assert losses.soft_likelihood_ratio(logits).item() == pytest.approx(-0.5 * math.log(3), abs=1e-4)
