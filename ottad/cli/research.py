"""Commands that compare methods on recorded streams."""

import inspect
import shlex
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from itertools import chain
from pathlib import Path
from typing import Any

import click

from ottad.cli.options import (
    PATH,
    SMALL_MODEL,
    Settings,
    check_not_read,
    check_writable,
    items,
    printable_lines,
    with_settings,
)
from ottad.errors import UsageError


def _with_stream(command: Callable[..., None]) -> Callable[..., None]:
    """Adds flags that are short for keys under `replay`."""

    @click.option("--protocol", help="camera, continual, reset, gradual, mixed or correlated.")
    @click.option("--fps", type=float, help="Play as a camera at this rate would.")
    @click.option("--source", metavar="NAME", help="Cut frames as this source of the config, or SOURCE/REGION, does.")
    @click.option("--precut", is_flag=True, default=None, help="The images are rotated and cropped already.")
    @click.option("--spans", metavar="FILE", help="A video's labels: a CSV of start, end and label.")
    @click.option("--loops", type=int, help="Times through the stream.")
    @click.option("--corrupt", multiple=True, metavar="NAMES", help="Corruptions to apply, with commas, or all.")
    @click.option("--severity", type=int, help="From 1 to 5.")
    @click.option("--domains", multiple=True, metavar="NAMES", help="Play only these, with commas.")
    @click.option("--limit", type=int, help="At most this many frames of each domain.")
    @click.option("--seed", type=int, help="Short for adapt.seed.")
    @wraps(command)
    def wrapped(settings: Settings, seed: int | None, **rest: Any) -> None:
        plain = ("protocol", "fps", "source", "precut", "spans", "loops", "severity", "limit")
        flags = {f"replay.{name}": rest.pop(name) for name in plain}
        flags |= {f"replay.{name}": items(rest.pop(name)) for name in ("corrupt", "domains")}
        command(settings=settings.plus(flags | {"adapt.seed": seed}), **rest)

    return wrapped


@click.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@with_settings
@_with_stream
@click.option("--json", "summary", type=PATH, metavar="FILE", help="Write the results.")
@click.option("--predictions", type=PATH, metavar="FILE", help="Write a CSV with a row for each frame.")
@click.option("--report", "page", type=PATH, metavar="FILE", help="Write an HTML page.")
def replay(settings: Settings, data: Path, summary: Path | None, predictions: Path | None, page: Path | None) -> None:
    """Score a method on labelled DATA, beside the frozen model."""
    config = settings.load()
    outputs = [path for path in (summary, predictions, page) if path]
    check_writable(*outputs)
    if len({path.resolve() for path in [data, *outputs]}) <= len(outputs):
        raise UsageError("DATA, --json, --predictions and --report should all be different files")
    from ottad.replay import inputs, report, scores
    from ottad.replay.footage import feed_for
    from ottad.replay.run import Replay

    check_not_read(outputs, chain(filter(None, [settings.file]), inputs.replay_files(data, feed_for(config).config)))
    player = Replay.open(data, config)
    with ExitStack() as stack:
        result = player.run(
            stack.enter_context(predictions.open("w", newline="", encoding="utf-8")) if predictions else None
        )
    click.echo(printable_lines(scores.table(result)))
    if summary:
        summary.write_text(result.model_dump_json(indent=1), encoding="utf-8")
    if page:
        page.write_text(report.render([result], data.name), encoding="utf-8")


@click.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--out", type=PATH, required=True, metavar="DIR", help="Results go here. Use it again to resume.")
@with_settings
@_with_stream
@click.option("--methods", "names", multiple=True, metavar="NAMES", help="With commas, or all.")
@click.option("--seeds", multiple=True, metavar="SEEDS", help="With commas.")
@click.option("--vary", multiple=True, metavar="KEY=A,B", help="Try each value of a dotted key. Repeatable.")
@click.option("--keep-weights", is_flag=True, default=None, help="Keep each run's adapted weights, for export.")
@click.option("--jobs", type=click.IntRange(1), default=1, show_default=True, help="Local processes.")
@click.option("--cluster", metavar="ADDRESS", help="A Dask scheduler to run on instead.")
def sweep(
    settings: Settings, data: Path, out: Path, names: list[str], seeds: list[str], vary: list[str], **where: Any
) -> None:
    """Replay DATA for many methods, seeds and settings."""
    from ottad.config.loader import parse_overrides

    every = items(names) == ["all"]
    settings = settings.plus({"sweep.keep_weights": where.pop("keep_weights"), "sweep.only_suited": every or None})
    settings.load()
    from ottad import methods
    from ottad.replay import report, scores
    from ottad.replay.sweep import expand, sweep

    grid: dict[str, list[Any]] = {"adapt.method": methods.names() if every else items(names)}
    grid |= {"adapt.seed": items(seeds)}
    grid |= parse_overrides(text.replace("=", "=[", 1) + "]" for text in vary)
    grid = {key: values for key, values in grid.items() if values}
    runs = expand(data, settings.file, settings.overrides, grid, out)
    done = sweep(runs, out, **where)
    results = [result for _, result in done]
    (out / "report.html").write_text(report.render(results, data.name), encoding="utf-8")
    (out / "results.jsonl").write_text("".join(r.model_dump_json() + "\n" for r in results), encoding="utf-8")
    click.echo(printable_lines(scores.comparison(results)))
    for run, _ in done:
        if kept := run.kept_config(out):
            click.echo(printable_lines(f"{run.name}: ottad export FOLDER --config {shlex.quote(str(kept))}"))


@click.command("methods")
@click.argument("name", required=False)
def list_methods(name: str | None) -> None:
    """List the methods, or show one's options."""
    from tabulate import tabulate

    from ottad import methods

    if name:
        method = methods.find(name)
        for ancestor in reversed(method.__mro__):
            if ancestor.__doc__ and ancestor.__name__ not in ("object", "Stateful", "Adapter", "Intransigent"):
                click.echo(inspect.cleandoc(ancestor.__doc__) + "\n")
        if method.approximate:
            click.echo("An approximation: no official code was found. docs/methods.md lists our choices.\n")
        click.echo(
            tabulate([(key, value) for key, (_, value) in method.options().items()], ["adapt.options", "default"])
        )
        return
    from ottad.catalogue import catalogue

    rows = catalogue(SMALL_MODEL, "resnet18")
    click.echo(tabulate(rows, ["method", "paper", "needs", "trains", "cost"], floatfmt=".2f", missingval="-"))
    click.echo(
        "\nCost: counted FLOPs over plain inference on ViT-Ti/16, or on ResNet-18 for a method that needs a CNN,\n"
        "with an update on every batch and every frame kept. The CoTTA and PETAL forms add their views while the\n"
        "source is unsure. `tpt` costs its views, and CLIP's text encoder about three times for each class.\n"
        "`low`: norm layers but the last quarter. `body`: all but the head. `added`: the method's own parameters."
    )
