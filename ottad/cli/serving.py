"""Commands that run the daemon, or plan to."""

import logging
import os
import signal

import click

from ottad.cli.options import BASE_MODEL, Settings, printable, with_settings, with_sources


@click.command()
@with_settings
@with_sources
def run(settings: Settings) -> None:
    """Run the daemon."""
    for number in (signal.SIGTERM, signal.SIGINT):  # until it has started, there is nothing to save
        signal.signal(number, lambda *_: os._exit(0))
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    from ottad.daemon.main import run_daemon

    status = run_daemon(settings.load)
    logging.shutdown()
    os._exit(status)  # unloading torch takes a second, and a hung reader would take for ever


@click.command()
@with_settings
@with_sources
def check(settings: Settings) -> None:
    """Check the config, model and budgets, and print the plan."""
    from ottad.bus import keys, mqtt
    from ottad.config.places import look_where_the_service_does
    from ottad.daemon.locating import locate

    of_service = look_where_the_service_does(settings.file)  # whose passwords only the unit has
    config = settings.load()
    for source in config.sources:
        locate(source, with_password=not of_service)
    if config.publish.curve:
        keys.check(config.publish.curve)
    if config.mqtt:
        mqtt.check(config.mqtt, with_password=not of_service)
    from tabulate import tabulate

    from ottad.daemon.description import describe
    from ottad.engine.opening import open_models, open_planner

    models = open_models(config)
    rows = describe(config, models, open_planner(config, models))
    click.echo(tabulate([(name, printable(text)) for name, text in rows], tablefmt="plain"))


@click.command()
@click.option("--model", default=BASE_MODEL, show_default=True, help="The timm model that the demo's is tuned from.")
def demo(model: str) -> None:
    """Watch ottad hold at night, where the frozen model fails."""
    from ottad.demo.show import demo

    demo(model)


@click.command()
@with_settings
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True)
def bench(settings: Settings, rounds: int) -> None:
    """Time this device, beside plain PyTorch."""
    config = settings.load()
    from tabulate import tabulate

    from ottad.bench import bench

    headers = ["batch", "", "frames/s", "over plain Tent"]
    click.echo(tabulate(bench(config, rounds), headers, floatfmt=["", "", ".1f", ".2f"]))
