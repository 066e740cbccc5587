"""Passes through OpenVINO. Making a graph takes seconds, so the tests share a cache."""

import subprocess
import sys

import pytest
import torch

from ottad.backends import compiled, conversion
from ottad.engine import Engine
from ottad.model import norms
from tests.methods.suited import config_for
from tests.support import toy_model
from tools.rig.daemon import until
from tools.rig.pictures import pictures
from tools.rig.playing import configured, play


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def _toys_are_worth_it(monkeypatch, shelf, _own_directories):
    monkeypatch.setenv("CACHE_DIRECTORY", str(shelf))
    monkeypatch.setattr(compiled, "_LEAST_FLOPS", 0)
    monkeypatch.setattr(compiled, "_SLOWEST", 1000)


def pair(norm, threads=1):
    """A compiled model, an eager one, and some images."""
    ours, eager = (toy_model(norm, device="cpu", precision="float32") for _ in range(2))
    x, before = ours.to_images(pictures(7)), torch.get_num_threads()
    torch.set_num_threads(threads)
    ours.compile(x)
    torch.set_num_threads(before)
    return ours, eager, x


def eager_passes(model, monkeypatch):
    calls, backend = [], model._backend
    monkeypatch.setattr(model, "_backend", lambda: calls.append(1) or backend())
    return calls


def test_prompts_are_inputs_of_a_graph_of_their_own(monkeypatch):
    ours, eager, _ = pair("layer")
    engines = [Engine(model, config_for(eager, "foa", watchdog__enabled=False)) for model in (ours, eager)]
    play(engines[0], pictures(4))
    play(engines[1], pictures(4))
    calls = eager_passes(ours, monkeypatch)
    got, expected = (play(engine, pictures(4, seed=1))[0].logits for engine in engines)
    assert (
        not calls
        and torch.allclose(got, expected, atol=2e-3)
        and engines[0].allowance.flops == engines[1].allowance.flops
    )


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("norm", ["layer", "batch"])
def test_source_and_adapted_weights_give_eagers_answers_and_are_counted(norm, threads, monkeypatch):
    ours, eager, x = pair(norm, threads)
    weights = {name: ours.source[name] * 1.05 for name in norms.trainable_names(ours.net, "norm")}
    for _ in range(20):  # BatchNorm's are built in once they have lasted
        ours(x, weights)
    calls, before = eager_passes(ours, monkeypatch), ours.flops
    for frames in (x, x[:1]):
        for each in (None, weights):
            for got, expected in zip(ours(frames, each), eager(frames, each), strict=True):
                assert torch.allclose(got, expected, atol=2e-3)
    assert not calls and ours.flops - before == 16 * ours.forward_flops
    next(iter(weights.values())).data.mul_(-1)
    assert torch.allclose(ours(x, weights).logits, eager(x, weights).logits, atol=2e-3)


def test_a_rollback_is_exact():
    model, _, x = pair("layer")
    before, engine = (
        model(x).logits,
        Engine(model, configured(adapt__method="tent", adapt__lr=0.01, watchdog__enabled=False)),
    )
    play(engine, pictures(32))
    assert not torch.allclose(play(engine, pictures(7), learn=False)[0].logits, before, atol=1e-3)
    engine.rollback()
    assert torch.equal(play(engine, pictures(7))[0].logits, before)


def test_it_serves_while_a_cached_graph_loads_and_other_weights_get_their_own(monkeypatch):
    first, eager, x = pair("batch")
    monkeypatch.setattr(conversion, "convert", None)
    model = toy_model("batch", device="cpu", precision="float32")
    model.compile()
    until(lambda: torch.allclose(model(x).logits, eager(x).logits, atol=2e-3) and model.compiled.precision)
    eager.source[eager.statistic_names[0]] += 1
    assert conversion.graph_file(eager) != conversion.graph_file(first)


def test_a_network_that_cannot_be_converted_stays_eager_and_says_why(caplog):
    model = toy_model(classes=4, device="cpu")
    model.net.unpicklable = lambda: None
    model.compile(x := model.to_images(pictures(2)))
    assert "stays in eager PyTorch" in caplog.text and "lambda" in caplog.text
    assert model.compiled.precision is None and model(x).logits.isfinite().all()


def test_answers_that_differ_are_never_served(monkeypatch, caplog):
    monkeypatch.setattr(compiled, "_MOST_ERROR", {"f32": -1})
    model, eager, x = pair("layer")
    assert "answers differ" in caplog.text and torch.equal(model(x).logits, eager(x).logits)


@pytest.mark.hardware
@pytest.mark.parametrize(("error", "precision"), [(1, "bf16"), (1e-5, "f32")])
def test_bfloat16_is_used_only_if_it_passes_the_check(monkeypatch, error, precision):
    if not compiled.has_bfloat16():
        pytest.skip("needs a CPU with bfloat16")
    monkeypatch.setitem(compiled._MOST_ERROR, "bf16", error)
    model = toy_model(device="cpu")
    model.compile(model.to_images(pictures(2)))
    assert model.compiled.precision == precision


def test_no_telemetry_is_loaded():
    code = "import sys; from ottad.model import program; program.has_bfloat16(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "openvino" in loaded and not [name for name in loaded if name.startswith("openvino_telemetry")]
