"""Each part of `auto` by itself, with no data from outside."""

from types import SimpleNamespace
from typing import get_args

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from ottad.auto import phase, symptoms
from ottad.auto.alignment import Alignment
from ottad.auto.conditions import Conditions, Novelty, Persistence
from ottad.auto.corrections import Trial
from ottad.auto.gathering import MOST_FRAMES, Gathering
from ottad.auto.second_opinion import SecondOpinion
from ottad.auto.site import Site
from ottad.backends.eager import Pass
from ottad.demo import footage
from ottad.engine import Engine
from tests import yard
from tools.rig.pictures import sample_photos
from tools.rig.playing import configured, play, tops

CLASSES = 200


def images(frames):
    return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2) / 255


def random(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.fixture(scope="module")
def clear():
    return list(footage.shots(sample_photos(), 16))[::4]


def test_a_scene_counts_once_and_then_a_little_now_and_then(clear):
    weights = Novelty().weigh(images([clear[0]] * 17 + [clear[2]])).tolist()
    assert weights == [1, *[0] * 7, 0.25, *[0] * 7, 0.25, 1]


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("narrow", lambda x: 0.4 + x / 8),
        ("veiled", lambda x: 0.6 + 0.4 * x),
        ("noisy", lambda x: (x + 0.1 * random(*x.shape)).clamp(0, 1)),
        ("soft", lambda x: functional.avg_pool2d(x, 11, 1)),
        ("blocky", lambda x: functional.interpolate(functional.avg_pool2d(x, 4), scale_factor=4)),
    ],
)
def test_each_defect_raises_its_own_symptom(clear, name, spoil):
    x, column = images(clear[:8]), symptoms.NAMES.index(name)
    assert (symptoms.measure(spoil(x)) - symptoms.measure(x))[:, column].mean() > 1.2


def test_conditions_tell_a_jump_from_a_creep_and_from_noise():
    def watch(levels):
        conditions, noise = Conditions(), 0.3 * random(len(levels), 6)
        rows = (noise + levels[:, None]).split(4)
        return [(conditions.observe(part, torch.ones(4)), conditions.drifted()) for part in rows]

    assert not any(map(any, watch(torch.zeros(400))))
    assert sum(jumped for jumped, _ in watch(3.0 * (torch.arange(400) >= 200))) == 1
    jumps, drifts = zip(*watch(torch.linspace(0, 3, 400)), strict=True)
    assert not any(jumps) and any(drifts)


def test_a_symptom_of_one_class_is_no_condition():
    half_the_time = 4.0 * (torch.arange(32) % 2)[:, None].expand(-1, 6)
    assert not any(Persistence().observe(half_the_time)) and Persistence().observe(half_the_time + 3)[0]


class Judge:
    """A model whose evidence is its frame's contrast, or falls with it."""

    classes = CLASSES

    def __init__(self, power):
        self.power, self.passes = power, 0

    def __call__(self, x, **_):
        self.passes += len(x)
        return SimpleNamespace(logits=torch.eye(CLASSES)[: len(x)] * x.std((1, 2, 3))[:, None] ** self.power)


@pytest.mark.parametrize(("power", "chosen"), [(1, "stretch"), (-1, None)])
def test_a_filter_is_adopted_only_if_the_model_gains_and_within_its_passes(clear, power, chosen):
    x, trial = 0.4 + images(clear[:12]) / 8, Trial(judge := Judge(power))
    trial.note([3.0, 0, 0, 0, 0, 0], drifted=False)
    trial.run(x, symptoms.measure(x), torch.ones(12), passes=21)
    assert (trial.chosen, judge.passes) == (chosen, 20)


def test_a_site_tells_varied_classes_from_a_few_and_takes_out_what_they_share():
    calibration = SimpleNamespace(confidence=1.0, logit_floor=torch.zeros(CLASSES), logit_mean=torch.zeros(CLASSES))
    own, bias = 7 * torch.eye(CLASSES)[:96], 8 * torch.eye(CLASSES)[-1]
    varied, few = Site(CLASSES, torch.device("cpu")), Site(CLASSES, torch.device("cpu"))
    varied.observe(own + bias, calibration)
    few.observe(own[torch.arange(96) % 4], calibration)
    assert (varied.mix, varied.unsure, few.mix, few.unsure) == ("varied", True, "few", False)
    assert varied.recentred(own + bias, calibration).argmax(1).tolist() == list(range(96))
    close = 0.1 * random(2, CLASSES)
    close[:, 150], close[0, 2], close[1, :4] = 1.5, 1, -1
    assert few.with_regulars(close, calibration).argmax(1).tolist() == [2, 150]


def test_alignment_pulls_features_to_the_calibrations_mean_and_spread():
    calibration = SimpleNamespace(tap_mean=torch.zeros(4), tap_std=torch.ones(4))
    scale, shift, alignment = torch.full((4,), 3.0, requires_grad=True), torch.ones(4, requires_grad=True), Alignment()
    optimizer = torch.optim.SGD([scale, shift], 2e-4)
    for _ in range(100):
        alignment.observe(features := random(32, 4) * scale + shift)
        optimizer.zero_grad()
        alignment.loss(torch.zeros(32, 2), features, calibration).backward()
        optimizer.step()
    assert features.mean(0).abs().max() < 0.01 and (features.std(0, correction=0) - 1).abs().max() < 0.01


@given(st.lists(st.sampled_from(get_args(phase.Happening))))
def test_the_weights_are_the_sources_exactly_when_no_update_has_followed_a_restart(happenings):
    now, updated = "source", False
    for happening in happenings:
        now, updated = phase.after(now, happening), {"update": True, "restart": False}.get(happening, updated)
        assert (now in phase.ACTIVITIES) == updated


def test_gathering_is_bounded_and_keeps_a_rare_class():
    gathering, frames = Gathering(), yard.day(50)[0]
    for _ in range(20):
        logits = 9 * functional.one_hot((torch.arange(50) == 0).long(), 2).float()
        gathering.offer(frames, Pass(logits, logits, logits))
    bank = gathering.bank()
    assert len(bank.pixels) <= MOST_FRAMES and bank.labels.sum() == 20


def test_a_blinded_model_cannot_outvote_rehearsed_weights_and_a_seeing_one_can():
    def revised(frozen_labels):
        logits = 3 * functional.one_hot(torch.tensor([0, 1, 1, 1]), 2).float()
        opinion.revise(torch.tensor(frozen_labels), logits, [0, 1, 2, 3], 9, fixed_view=True)
        return logits.argmax(1).tolist()

    def frozen(labels):
        return SimpleNamespace(logits=20 * functional.one_hot(labels, 2).float())

    frozen.classes = 2
    opinion = SecondOpinion(frozen)
    opinion.notice(torch.zeros(8))
    assert revised([0, 1, 1, 0]) == [0, 1, 1, 0]
    opinion.notice(torch.full((8,), 5.0))
    assert revised([0, 0, 0, 0]) == [0, 1, 1, 1]


def test_it_gains_in_fog_with_a_real_model(vit, clear):
    def answers(frames, method):
        return tops(play(Engine(vit, configured(adapt__method=method)), [frame[16:-16, 16:-16] for frame in frames]))

    right, foggy = answers(clear, "source"), list(footage.foggy(clear))
    assert (answers(foggy, "auto") == right).mean() > (answers(foggy, "source") == right).mean() + 0.1
