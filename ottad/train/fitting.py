"""Tuning a network on a few pictures, each seen differently every time."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ottad.model import norms
from ottad.model.network import Network, classifier
from ottad.train.variety import Variety
from ottad.types import Pixels

_LANES, _LANE_BATCH = 2, 16
_RATE, _HEAD_RATE, _DECAY = 7e-4, 3e-3, 0.02
_WARM_UP = 0.08
_SMOOTHING = 0.1
_STATISTICS_PACE = 0.04
_KEPT_AS_THEY_ARE = 1 / 11  # the first tensors, whose gradients cost the most and matter the least
_FOLDER_POWER = 0.3  # of its pictures, for a folder's share of a class: a few taught frames must count


class Fitting:
    """It changes `model.net` in place. Each half of a batch has a thread, since small layers share out badly."""

    def __init__(self, model: Network, pictures: Sequence[Pixels], labels: Any, origins: Any, variety: Variety) -> None:
        self._model, self._pictures, self._variety = model, pictures, variety
        self._labels, self._origins = labels, origins
        self._random = np.random.default_rng(0)
        self.votes = np.zeros((len(pictures), model.classes))  # the scores that each got before it was learned from
        parameters, head = [*model.net.parameters()], [*classifier(model.net).parameters()]
        body = [each for each in parameters[int(_KEPT_AS_THEY_ARE * len(parameters)) :] if each not in {*head}]
        for each in head:
            each.zero_()
        self._trained = [*body, *head]
        groups = [{"params": body, "peak": _RATE}, {"params": head, "peak": _HEAD_RATE}]
        self._optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=_DECAY, fused=True)
        for layer in norms.batch_norms(model.net).values():
            layer.momentum = _STATISTICS_PACE

    def run(self, rows: Any, steps: int, pace: float, progress: Callable[[], object]) -> None:
        """Learn from these rows, at a rate that rises to `pace` times the usual and falls to nothing."""
        order = self._random.choice(rows, (steps, _LANES, _LANE_BATCH), p=self._chances(rows))
        with self._lanes() as (pool, nets):
            for step, halves in enumerate(order):
                done = (step + 1) / (steps + 1)
                for group in self._optimizer.param_groups:
                    group["lr"] = pace * group["peak"] * min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP))
                scores, gradients = zip(*pool.map(self._study, nets, halves, self._random.spawn(_LANES)), strict=True)
                for parameter, *parts in zip(self._trained, *gradients, strict=True):
                    parameter.grad = torch.empty_like(parameter).copy_(sum(parts[1:], parts[0]))
                self._optimizer.step()
                np.add.at(self.votes, halves.ravel(), np.concatenate(scores))
                progress()

    def _chances(self, rows: Any) -> Any:
        """Every class comes up as often, however few its pictures."""
        labels = self._labels[rows]
        folders = list(zip(labels.tolist(), self._origins[rows].tolist(), strict=True))
        sizes = Counter(folders)
        weights = np.array([sizes[folder] ** (_FOLDER_POWER - 1) for folder in folders])
        weights /= np.bincount(labels, weights)[labels]
        return weights / weights.sum()

    @contextmanager
    def _lanes(self) -> Iterator[tuple[ThreadPoolExecutor, list[nn.Module]]]:
        """Copies of the network that share its parameters, and keep statistics of their own."""
        net, threads = self._model.net.train(), torch.get_num_threads()
        for parameter in self._trained:
            parameter.requires_grad_()
        nets = [net, *(copy.deepcopy(net, {id(each): each for each in net.parameters()}) for _ in range(_LANES - 1))]
        torch.set_num_threads(max(1, threads // _LANES))
        try:
            with ThreadPoolExecutor(min(threads, _LANES)) as pool:
                yield pool, nets
        finally:
            torch.set_num_threads(threads)
            net.eval().requires_grad_(False).zero_grad()
        for name in self._model.statistic_names:
            net.get_buffer(name).copy_(torch.stack([each.get_buffer(name) for each in nets]).mean(0))

    def _study(self, net: nn.Module, rows: Any, random: np.random.Generator) -> tuple[Any, Sequence[Tensor]]:
        x = self._variety(self._model.to_images([self._pictures[row] for row in rows]), random)
        logits = net(self._model.normalise(x))
        labels = torch.from_numpy(self._labels[rows]).to(logits.device)
        loss = functional.cross_entropy(logits, labels, label_smoothing=_SMOOTHING) / _LANES
        gradients = torch.autograd.grad(loss, self._trained, materialize_grads=True)
        return logits.detach().softmax(1).cpu().numpy(), gradients

    @torch.no_grad()
    def scores(self) -> Any:
        """Of every picture as it is."""
        model, starts = self._model, range(0, len(self._pictures), 32)
        batches = (model.normalise(model.to_images(self._pictures[start : start + 32])) for start in starts)
        return torch.cat([model.net(x).softmax(1).cpu() for x in batches]).numpy()
