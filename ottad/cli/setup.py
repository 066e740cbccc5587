"""Commands that make the files a site needs."""

import json
from itertools import chain
from pathlib import Path

import click

from ottad.cli.options import (
    BASE_MODEL,
    PATH,
    Settings,
    check_not_read,
    check_writable,
    items,
    printable_lines,
    with_settings,
    with_sources,
)
from ottad.errors import UsageError


@click.command()
@click.argument("out", type=PATH, default="ottad.yaml")
@with_settings
@with_sources
@click.option("--checkpoint", help="Short for model.checkpoint.")
@click.option("--labels", help="Short for model.labels.")
def init(settings: Settings, out: Path, checkpoint: str | None, labels: str | None) -> None:
    """Write a commented config for your cameras and model to OUT."""
    from ottad.config.template import commented
    from ottad.config.uris import may_hold_password

    config = settings.plus({"model.checkpoint": checkpoint, "model.labels": labels}).load()
    if out.exists():
        raise UsageError(f"{out} exists; remove it, or name another file")
    check_writable(out)
    out.touch(0o640 if any(may_hold_password(source.uri) for source in config.sources) else 0o644)
    out.write_text(commented(config), encoding="utf-8")
    click.echo(f"wrote {out}; next: ottad check --config {out}")


@click.command()
@click.argument("folders", metavar="DIR...", type=PATH, nargs=-1, required=True)
@click.option("--out", type=PATH, required=True, metavar="FOLDER")
@with_settings
@click.option("--base", default=BASE_MODEL, show_default=True, help="The timm model to start from.")
@click.option("--source", metavar="NAME", help="Cut frames as this source of the config, or SOURCE/REGION, does.")
@click.option("--precut", is_flag=True, help="The images are rotated and cropped already.")
def train(settings: Settings, folders: list[Path], out: Path, base: str, source: str | None, precut: bool) -> None:
    """Make a model from each DIR's class folders, and from frames filed on the page."""
    from ottad.config.feeds import choose_feed
    from ottad.config.places import look_where_the_service_does
    from ottad.config.taught import folders_for

    if "model.name" in settings.overrides:
        raise UsageError("`train` writes its model to --out. To start from another model, give --base")
    look_where_the_service_does(settings.file, models=False)
    feed = choose_feed(config := settings.load(), source, precut=precut)
    from ottad.train.run import train

    click.echo(printable_lines(str(train([*folders, *folders_for(config, feed)], out, feed, base))))
    click.echo(printable_lines(f"\nWrote {out}. Use it with --model {out}, or reload a daemon that does."))


@click.command()
@click.argument("place", metavar="DIR", type=PATH)
@click.option("--out", type=PATH, required=True, metavar="FILE")
@with_settings
@click.option("--source", metavar="NAME", help="Cut frames as this source of the config, or SOURCE/REGION, does.")
@click.option("--precut", is_flag=True, help="The images are rotated and cropped already.")
@click.option("--methods", "names", multiple=True, metavar="NAMES", help="Warm these up too, with commas.")
def calibrate(settings: Settings, place: Path, out: Path, source: str | None, precut: bool, names: list[str]) -> None:
    """Record good conditions from the unlabelled images or video in DIR."""
    from ottad.config.feeds import Setup, choose_feed

    config = settings.load()
    check_writable(out)
    feed = choose_feed(config, source, precut=precut)
    from ottad.calibrate import calibrate, describe
    from ottad.config.schema import AdaptConfig
    from ottad.engine import open_model
    from ottad.files import write_atomically
    from ottad.model.loading import model_files
    from ottad.replay import inputs

    pictures = inputs.media_under(place) if place.is_dir() else [place]
    check_not_read([out], chain(filter(None, [settings.file]), model_files(feed.config.model), pictures))
    model = open_model(feed.config)
    users = {name: AdaptConfig(method=name) for name in items(names)} | {config.adapt.method: config.adapt}
    calibration = calibrate(model, place, feed, [*users.values()])
    write_atomically(out, calibration.to_bytes(model), private=True)
    key = "`adapt.calibration`" if feed.setup == Setup.of(config) else "the source's or region's `calibration`"
    click.echo(f"wrote {out}, from {int(calibration.scenes)} different scenes; set {key} to it")
    click.echo(printable_lines(describe(calibration, model)))
    if calibration.warmed:
        click.echo(f"It also holds a warm-up for {', '.join(calibration.warmed)}.")


@click.command()
@with_settings
def fetch(settings: Settings) -> None:
    """Download the models, so that the daemon can start offline."""
    config = settings.load()
    from ottad.config.feeds import feeds_of
    from ottad.model.loading import load_network

    for model in {feed.setup.model: feed.config.model for feed in feeds_of(config)}.values():
        load_network(model)
        click.echo(f"{model.name} is ready")


@click.command()
@click.argument("folder", type=PATH)
@with_settings
@click.option("--source", help="Whose state: SOURCE, or SOURCE/REGION. Needed if there are several.")
def export(settings: Settings, folder: Path, source: str | None) -> None:
    """Write the saved, adapted weights to FOLDER, for timm."""
    from ottad.config.places import look_where_the_service_does

    look_where_the_service_does(settings.file)
    config = settings.load()
    from ottad.export import export, saved_engine

    engine = saved_engine(config, source)
    export(engine, folder)
    click.echo(f"wrote {folder}; load it with timm.create_model({f'local-dir:{folder}'!r}, pretrained=True)")
    if not engine.adapter.answering.distance():
        click.echo("No weights have been adapted, so these are the source's.")
    for extra in engine.adapter.beyond_weights():
        click.echo(f"In use, but not part of the export: {extra}.")


@click.command()
@click.argument("name")
@click.option("--dir", "folder", type=PATH, default=".", help="Where to write them.")
def keys(name: str, folder: Path) -> None:
    """Make a CURVE key pair, NAME.key and NAME.key_secret."""
    from ottad.bus.keys import make_keys

    public, secret = make_keys(folder, name)
    click.echo(f"wrote {public}, to share, and {secret}, to keep")


@click.command()
@click.argument("kind", type=click.Choice(["config", "messages"]))
def schema(kind: str) -> None:
    """Print the JSON Schema of the config or of the messages."""
    from ottad.bus.messages import json_schema
    from ottad.config.schema import Config

    click.echo(json.dumps(Config.model_json_schema() if kind == "config" else json_schema(), indent=2))
