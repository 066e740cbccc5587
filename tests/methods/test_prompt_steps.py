"""The prompting methods' steps, against plain timm, transformers and torch."""

import copy
import math

import pytest
import torch
from torch.nn import functional

from ottad.adapt import augment
from ottad.adapt.additions import PROMPTS
from ottad.adapt.search import Evolution
from ottad.backends.backbone import Backbone
from ottad.backends.flops import count_flops
from ottad.config.schema import ModelConfig
from tests.methods.by_hand import LR, adapter, same_draws, shannon, step
from tests.methods.suited import NAMES, clip_folder, new_model
from tools.rig.pictures import pictures

CPU = torch.device("cpu")


def embedded(net, x):
    return net._pos_embed(net.patch_embed(2 * x - 1))


def with_prompts(tokens, prompts):
    return torch.cat([tokens[:, :1], prompts.expand(len(tokens), -1, -1), tokens[:, 1:]], 1)


def class_tokens(net, tokens):
    first = net.blocks[0](tokens)
    return torch.cat([net.blocks[1].norm1(first[:, 0]), net.norm(net.blocks[1](first)[:, 0])], 1)


@torch.no_grad()
def test_foa_answers_with_its_best_prompts_and_then_shifts_the_features(net, x):
    for layer in (layer for layer in net.modules() if isinstance(layer, torch.nn.LayerNorm)):
        layer.eps = 1e-5  # as the stage features have it, which only so small a network's variances notice
    model = Backbone(copy.deepcopy(net), ModelConfig(device="cpu", precision="float32"))
    method = adapter(model, "foa", candidates=5, alignment=40)
    source = class_tokens(net, embedded(net, model.to_images(pictures(32, seed=9))))
    usual = None
    for _ in range(2):
        search = method.search
        drawn = search.mean + search.step * torch.randn(5, 96, generator=same_draws(method)) @ search.factor.T
        sets = [*drawn.view(5, 3, 32), method.student.trained[PROMPTS][0].clone()]
        tried = [class_tokens(net, with_prompts(embedded(net, x), prompts)) for prompts in sets]
        losses = []
        for u in tried:
            gaps = torch.cat([u.mean(0) - source.mean(0), u.std(0) - source.std(0, correction=0)])
            losses.append(shannon(net.head(u[:, 32:]).softmax(1)).sum() + 40 * 8 / 64 * gaps.square().sum())
        ours = [method.loss(method.prompted(x, prompts[None])) for prompts in sets]
        assert torch.allclose(torch.stack(ours), torch.stack(losses), rtol=1e-3)
        best = int(torch.stack(losses).argmin())
        shift = 0 if usual is None else source[:, 32:].mean(0) - usual
        assert torch.allclose(step(method, x), net.head(tried[best][:, 32:] + shift), atol=1e-3)
        assert torch.equal(method.student.trained[PROMPTS][0], sets[best])
        usual = torch.cat(tried)[:, 32:].mean(0)


@pytest.mark.parametrize("name", ["foa", "neo"])
def test_some_methods_learn_with_no_backward_pass(model, x, name):
    method, saved = adapter(model, name), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        step(method, x)
    assert method.updates == 1 and not saved and method.cost(8).backward == 0


def test_the_searchs_first_generation():
    search = Evolution(2, CPU)
    search.tell(torch.tensor([[9.0, 9], [0, 1], [1, 0], [-9, 9]]), torch.tensor([3.0, 2, 1, 4]))
    first = math.log(2.5) / (math.log(2.5) + math.log(1.25))
    move, mass = torch.tensor([first, 1 - first]), 1 / (first**2 + (1 - first) ** 2)
    assert torch.allclose(search.mean, move)
    rate = (mass + 2) / (mass + 7)
    length = math.sqrt(rate * (2 - rate) * mass) * float(move.norm()) / 1.2543
    assert search.step == pytest.approx(math.exp(rate / (1 + rate) * (length - 1)), rel=1e-3)
    rate, one, many = (4 + mass / 2) / (6 + mass), 2 / (3.3**2 + mass), 2 * (mass - 2 + 1 / mass) / (16 + mass)
    covariance = (
        (1 - one - many) * torch.eye(2) + one * rate * (2 - rate) * mass * move.outer(move) + many * move.diag()
    )
    assert torch.allclose(search.factor @ search.factor.T, covariance, atol=1e-5)


def test_the_search_finds_the_bottom_of_a_narrow_turned_valley():
    search, random = Evolution(8, CPU), torch.Generator().manual_seed(0)
    valley = torch.linalg.qr(torch.randn(8, 8, generator=random)).Q * torch.logspace(0, 2, 8)
    for _ in range(250):
        points = search.ask(16, random)
        search.tell(points, ((points - 3) @ valley).square().sum(1))
    assert torch.allclose(search.mean, torch.full((8,), 3.0), atol=1e-3)


def test_dept_steps_on_labels_diversity_and_its_prompts_likeness(model, net, x):
    method = adapter(model, "dept")
    start, draws = method.student.trained[PROMPTS].detach().clone().requires_grad_(), same_draws(method)

    def run(view, prompts):
        tokens, made = embedded(net, view), []
        for block, own in zip(net.blocks, prompts, strict=True):
            tokens = block(with_prompts(tokens, own))
            made.append(tokens[:, 1:5])
            tokens = torch.cat([tokens[:, :1], tokens[:, 5:]], 1)
        return net.head(net.norm(tokens[:, 0])), made

    labels = run(augment.flip(x, draws), start)[0].argmax(1)
    logits, ours = run(augment.contrastive(x, draws), start)
    theirs = run(augment.contrastive(x, draws), start.detach())[1]
    loss = functional.cross_entropy(logits, labels) - shannon(logits.softmax(1).mean(0))
    for weight, a, b in zip(torch.tensor([1.0, 2]).softmax(0), ours, theirs, strict=True):
        pairs = [1 - functional.cosine_similarity(a[:, i], a[:, j]) for i in range(4) for j in range(i)]
        loss += weight * (
            0.1 * (1 - functional.cosine_similarity(a, b.detach(), 2)).mean() - 0.05 * torch.cat(pairs).mean()
        )
    step(method, x)
    assert [*method.student.trained] == ["head.weight", "head.bias", PROMPTS]
    for now, then in zip(method.student.parameters, [*net.head.parameters(), start], strict=True):
        expected = -1.9 * LR * (torch.autograd.grad(loss, then, retain_graph=True)[0] + 1e-4 * then)
        assert (now - then - expected).norm() < 1e-3 * expected.norm()


@pytest.fixture(scope="module")
def clip():
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(clip_folder())
    sentences = [f"a photo of a {name.replace('_', ' ')}." for name in NAMES]
    text = tokenizer(sentences, padding=True, return_tensors="pt")
    net, model = (
        transformers.CLIPModel.from_pretrained(clip_folder()),
        new_model("clip", device="cpu", precision="float32"),
    )
    return model, net, lambda x: net(**text, pixel_values=model.normalise(x)).logits_per_image


def test_clip_scores_class_names_as_transformers_does(clip, x):
    model, _, scores = clip
    assert [names[0] for names in model.aliases] == NAMES
    assert torch.allclose(model(x).logits, scores(x), atol=1e-4)


def test_tpt_tunes_the_context_on_the_surest_views_of_each_frame_alone(clip, x):
    model, net, scores = clip
    method, expected = adapter(model, "tpt", lr=5e-3, views=10, kept=0.3), []
    draws, change = same_draws(method), torch.zeros(9, 32, requires_grad=True)

    def reword(_, __, words):
        return words + functional.pad(change, (0, 0, 1, words.shape[1] - 10))

    with net.text_model.embeddings.token_embedding.register_forward_hook(reword):
        for frame in x[:2].split(1):
            p = scores(torch.cat([frame, *(augment.resized_crops(frame, draws, 0.08) for _ in range(9))])).softmax(1)
            (slope,) = torch.autograd.grad(shannon(p[shannon(p).argsort()[:3]].mean(0)), change)
            change.data = -5e-3 * (slope / (slope.abs() + 1e-8) + 0.01 * method.context.detach())
            expected.append(scores(frame))
            change.data.zero_()
    assert (torch.cat(expected) - scores(x[:2])).abs().max() > 0.1
    assert torch.allclose(step(method, x[:2]), torch.cat(expected), atol=5e-3)


@pytest.mark.parametrize(
    ("name", "kind"), [("foa", "layer"), ("dept", "layer"), ("vida", "layer"), ("ecotta", "batch"), ("tpt", "clip")]
)
def test_what_is_added_is_charged_as_torch_counts_it(x, name, kind):
    model = new_model(kind, device="cpu", precision="float32")
    method = adapter(model, name, **({"views": 1} if name == "tpt" else {}))
    step(method, x)
    before = model.flops
    with model._backend() as backend, backend.countable():
        model._idle.append(backend)
        counted = count_flops(lambda: step(method, x))
    assert model.flops - before == pytest.approx(counted, rel=0.1)
