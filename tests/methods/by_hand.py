"""For checking a method's step on plain timm and torch."""

import torch
from torch.nn import functional

from ottad.engine import Engine
from tests.methods.suited import config_for

LR = 0.05


def adapter(model, name, lr=LR, **options):
    return Engine(model, config_for(model, name, adapt__lr=lr, adapt__options=options)).adapter


def step(method, x):
    steps = method.step(x, True)
    logits = next(steps).logits.detach()
    next(steps, None)
    return logits


def shannon(p):
    return -(p * p.clamp(min=1e-30).log()).sum(-1)


def plain(net, x):
    return net(2 * x - 1)


def unit_features(net, x):
    return functional.normalize(net.forward_head(net.forward_features(2 * x - 1), pre_logits=True))


def assert_first_step(method, net, loss, factor=1.9):
    """Nesterov's first step is 1.9 times the rate."""
    names = list(method.student.trained)
    parameters = [net.get_parameter(name) for name in names]
    grads = torch.autograd.grad(loss, parameters, allow_unused=True, materialize_grads=True)
    moved = torch.cat([(method.student.trained[n] - p).flatten() for n, p in zip(names, parameters, strict=True)])
    expected = -factor * LR * torch.cat([grad.flatten() for grad in grads])
    assert expected.norm() > 1e-4
    assert (moved - expected).norm() < 0.01 * expected.norm()


def same_draws(method):
    return torch.Generator().set_state(method.random.get_state())
