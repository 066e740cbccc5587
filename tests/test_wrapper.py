import math
from unittest.mock import Mock

import cv2
import pytest
import torch
from PIL import Image

from ottad import Adaptive
from ottad.errors import UsageError
from ottad.model import runtime
from tests.support import toy_net
from tools.rig.pictures import pictures


def test_it_stands_in_for_the_model_and_leaves_it_alone():
    net, x = toy_net(), torch.rand(8, 3, 4, 4).repeat_interleave(8, 2).repeat_interleave(8, 3) * 2 - 1
    expected = net(x)
    with torch.inference_mode():
        adaptive = Adaptive(net, "tent", settings={"adapt.lr": 0.01})
        first, second = adaptive(x.clone()), adaptive(x.clone())
    assert torch.allclose(first, expected, atol=1e-4) and not torch.allclose(second, expected, atol=1e-2)
    assert torch.equal(net(x), expected) and next(net.parameters()).requires_grad


def test_images_of_any_size():
    big, small = pictures(1, size=(90, 70))[0], pictures(1, seed=1)[0]
    assert Adaptive(toy_net())([big, Image.fromarray(small).convert("L")]).shape == (2, 10)


def test_a_non_finite_frame_is_flagged_and_spoils_nothing():
    adaptive, x = Adaptive(toy_net("batch"), "tent"), torch.rand(4, 3, 32, 32)
    x[1, 0, 0, 0] = math.nan
    assert adaptive(x).isfinite().all() and adaptive.health[1] == "invalid" and adaptive.engine.updates == 1


def test_a_wrong_batch_is_named():
    with pytest.raises(UsageError, match=r"\(N, 3, 32, 32\), not \(3, 32, 32\)"):
        Adaptive(toy_net())(torch.rand(3, 32, 32))


def test_a_buffer_that_the_caller_refills_gets_new_answers():
    adaptive, buffer = Adaptive(toy_net(), "source"), pictures(1)[0]
    for frame in pictures(5, seed=1):
        buffer[:] = frame
        assert torch.allclose(adaptive([buffer]), Adaptive(toy_net(), "source")([frame])) and adaptive.health == ["ok"]


def test_the_host_process_is_left_alone(monkeypatch):
    net = toy_net()
    monkeypatch.setattr(runtime, "_GLIBC", allocator := Mock())
    before = torch.get_num_threads(), torch.get_rng_state().tolist(), cv2.getNumThreads()
    for method in ("auto", "cotta"):
        Adaptive(net, method)(pictures(4))
    assert not allocator.mock_calls
    assert (torch.get_num_threads(), torch.get_rng_state().tolist(), cv2.getNumThreads()) == before
