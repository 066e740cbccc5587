import copy

import pytest
import timm
import torch
from torch import nn

from ottad.backends.backbone import Backbone
from ottad.backends.flops import count_flops
from ottad.config.schema import ModelConfig
from ottad.model import norms, runtime
from tests.support import toy_model
from tools.rig.pictures import pictures

FAMILIES = ["vit_tiny_patch16_224", "deit_tiny_distilled_patch16_224", "test_vit3", "resnet18", "convnext_atto"]
FAMILIES += [
    "mobilenetv3_small_050",
    "swin_tiny_patch4_window7_224",
    "levit_128s",
    "test_nfnet",
    "test_efficientnet_gn",
]


def backbone(net):
    return Backbone(copy.deepcopy(net), ModelConfig(device="cpu", precision="float32"))


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_and_gradients_are_timms(name, monkeypatch):
    monkeypatch.setattr(runtime, "has_avx512", lambda _: True)  # oneDNN's layers run on any CPU, if no faster
    torch.manual_seed(0)
    net = timm.create_model(name, num_classes=7).eval()
    for module in net.modules():
        if isinstance(module, nn.BatchNorm2d):
            for statistic in (module.weight.data, module.running_var, module.running_mean):
                statistic.uniform_(0.5, 1)
    for parameter in (p for n, p in net.named_parameters() if "head" in n):
        parameter.data.normal_(0.1, 0.1)
    model = backbone(net)
    x = torch.rand(2, 3, model.input.height, model.input.width)
    mean, std = (torch.tensor(net.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    expected = net((x - mean) / std)
    assert torch.allclose(model(x).logits, expected, atol=1e-4 * expected.abs().max().item())
    weights = {key: model.source[key].clone().requires_grad_() for key in norms.trainable_names(net, "all")}
    seen = model(x, weights, grad=True, stage_features=True)
    assert seen.features.shape == (2, model.head()[0].shape[1]) and seen.stage_features.shape[1] > 0
    ours = torch.autograd.grad(seen.logits.square().sum(), list(weights.values()), materialize_grads=True)
    theirs = torch.autograd.grad(expected.square().sum(), list(net.parameters()), materialize_grads=True)
    ours, theirs = (torch.cat([grad.flatten() for grad in grads]) for grads in (ours, theirs))
    assert (ours - theirs).norm() < 2e-3 * theirs.norm()


@pytest.mark.hardware
@pytest.mark.skipif(not runtime.half_type(torch.device("cpu")), reason="needs a CPU with bfloat16")
@pytest.mark.parametrize("norm", ["layer", "batch", "group"])
@pytest.mark.parametrize("which", ["norm", "all"])
def test_cheaper_gradients_are_close_and_leave_predictions_exact(norm, which):
    def gradient_and_logits(precision):
        model = toy_model(norm, device="cpu", precision=precision)
        weights = {key: model.source[key].clone().requires_grad_() for key in norms.trainable_names(model.net, which)}
        logits = model(model.to_images(pictures(8)), weights, grad=True).logits
        grads = torch.autograd.grad(logits.square().sum(), list(weights.values()))
        return torch.cat([grad.flatten() for grad in grads]), logits

    (cheap, logits), (exact, expected) = map(gradient_and_logits, ["auto", "float32"])
    assert torch.equal(logits, expected) and 0 < (cheap - exact).norm() < 0.02 * exact.norm()


def test_flops_of_a_vit_by_hand():
    model = backbone(timm.create_model("vit_tiny_patch16_224"))
    tokens, width = 197, 192
    block = 12 * tokens * width**2 + 2 * tokens**2 * width
    last = 3 * tokens * width**2 + 9 * width**2 + 2 * tokens * width  # only the class token goes on
    patches, head = 196 * 768 * width, width * 1000
    assert model.forward_flops == 2 * (patches + 11 * block + last + head)
    attention = 11 * 2 * tokens**2 * width + 2 * tokens * width  # both of its operands need gradients
    backward = model.backward_flops(norms.trainable_names(model.net, "norm"))
    assert backward == model.forward_flops + 2 * (attention - patches)


@pytest.mark.parametrize("name", ["resnet18", "mobilenetv3_small_100"])
def test_flops_of_a_convolutional_network_layer_by_layer(name):
    def count(layer, _, output):
        if isinstance(layer, nn.Conv2d | nn.Linear):
            multiply_adds.append(output.numel() * layer.weight[0].numel())

    net, multiply_adds = timm.create_model(name).eval(), []
    with nn.modules.module.register_module_forward_hook(count):
        net(torch.zeros(1, 3, 224, 224))
    assert backbone(net).forward_flops == 2 * sum(multiply_adds)


def test_a_depthwise_backward_costs_twice_its_forward():
    layer, x = nn.Conv2d(32, 32, 3, padding=1, groups=32), torch.zeros(1, 32, 8, 8, requires_grad=True)
    assert count_flops(lambda: layer(x).sum().backward()) == 3 * 2 * 32 * 8 * 8 * 9


def test_only_passes_that_run_are_counted():
    model = toy_model()
    x, weights = model.to_images(pictures(3)), {"norm.bias": model.source["norm.bias"].clone().requires_grad_()}
    assert not model(x, weights).logits.requires_grad
    logits = model(x, weights, grad=True).logits
    assert model.flops == 6 * model.forward_flops
    logits.sum().backward()
    assert model.flops == 6 * model.forward_flops + 3 * 2 * 32 * 10


def test_low_leaves_out_the_last_stage():
    assert norms.trainable_names(timm.create_model("vit_tiny_patch16_224"), "low")[-1] == "blocks.8.norm2.bias"
    assert norms.trainable_names(timm.create_model("resnet18"), "low")[-1].startswith("layer3.")


def test_batch_statistics_fall_back_where_there_is_no_variance():
    model = toy_model("batch")  # its last stage is 1 by 1
    for frames in (pictures(1), pictures(1) * 4):
        assert model(model.to_images(frames), None, norms.BATCH).logits.isfinite().all()


@pytest.mark.parametrize("norm", ["layer", "batch"])
def test_a_call_during_another_sees_only_its_own_weights(norm):
    model = toy_model(norm)
    x, inner = model.to_images(pictures(3)), []
    weights = {key: 2 * model.source[key] for key in norms.trainable_names(model.net, "norm")}
    expected = model(x).logits, model(x, weights, norms.BATCH).logits

    def interrupt(*_):
        hook.remove()
        inner.append(model(x).logits)

    hook = nn.modules.module.register_module_forward_hook(interrupt)
    outer = model(x, weights, norms.BATCH).logits
    assert torch.equal(inner[0], expected[0]) and torch.equal(outer, expected[1])
    assert not any("forward" in vars(module) for module in model.net.modules())
