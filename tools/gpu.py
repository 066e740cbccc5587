"""ottad on a GPU, with and without CUDA graphs, beside plain PyTorch. It needs no network and no data.

    python -m tools.gpu

Weights are random, which changes no timing. `auto` serves rehearsed weights on dark frames, every one different.
"""

import click
import timm
import torch
from tabulate import tabulate

from ottad.backends.backbone import Backbone
from ottad.bench import Step, engine_step, on_pixels, plain_loop, race
from ottad.config.schema import ModelConfig
from ottad.engine import Engine
from ottad.model import runtime
from ottad.types import Pixels
from tools.common import rehearsed
from tools.rig.pictures import pictures
from tools.rig.playing import configured

MODELS = ("vit_tiny_patch16_224", "vit_small_patch16_224", "resnet18", "mobilenetv3_small_100")
_CLASSES = 4


def engine_for(name: str, method: str, *, graphs: bool = True) -> Engine:
    model = Backbone(timm.create_model(name, num_classes=_CLASSES), ModelConfig(device="cuda"))
    model.graphs.enabled = graphs
    return Engine(model, configured(adapt__method=method, watchdog__enabled=False))


def contenders(name: str, days: list[Pixels]) -> dict[str, Step]:
    net = timm.create_model(name, num_classes=_CLASSES).cuda()
    return {
        "plain": on_pixels(net, plain_loop(net, tent=False)),
        "source, eager": engine_step(engine_for(name, "source", graphs=False)),
        "source": engine_step(engine_for(name, "source")),
        "auto": engine_step(rehearsed(engine_for(name, "auto"), days)),
        "plain Tent": on_pixels(net, plain_loop(net, tent=True)),
        "tent, eager": engine_step(engine_for(name, "tent", graphs=False)),
        "tent": engine_step(engine_for(name, "tent")),
    }


@click.command(help=__doc__)
@click.option("--model", "models", multiple=True, default=MODELS)
@click.option("--rounds", default=5)
def main(models: list[str], rounds: int) -> None:
    runtime.tune_process(torch.device("cuda"), None, tight_memory=False)
    days = pictures(64, size=(224, 224))
    nights, rows = [frame // 10 for frame in days], []
    for name in models:
        for batch in (1, 16):
            rows.append({"model": name, "batch": batch, **race(contenders(name, days), nights, batch, rounds, 16)})
    click.echo(f"Frames a second on {torch.cuda.get_device_name()}, with torch {torch.__version__}\n")
    click.echo(tabulate(rows, "keys", "github", floatfmt=".0f"))


if __name__ == "__main__":
    main()
