"""Commands that talk to a running daemon."""

import json
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ottad.cli.options import PATH, Settings, printable, with_settings

if TYPE_CHECKING:
    from ottad.bus.messages import Message


@click.command()
@click.option("--config", "file", type=PATH, metavar="FILE", help="Take the endpoint from this config.")
@click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Override a dotted key. Repeatable.")
@click.option("--endpoint", help="Default: publish.endpoint.")
@click.option("--topic", "topics", multiple=True, help="Such as prediction, change/door or event. Repeatable.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON Lines, each with its topic added.")
@click.option("--count", type=click.IntRange(1), help="Stop after this many messages.")
@click.option("--newest", is_flag=True, help="If you read slowly, skip to the newest answer of each view.")
@click.option("--server-key", type=PATH, help="For CURVE: the daemon's .key file.")
@click.option("--secret-key", type=PATH, help="For CURVE: your .key_secret file.")
def subscribe(
    file: Path | None,
    assignments: list[str],
    endpoint: str | None,
    topics: list[str],
    as_json: bool,
    count: int | None,
    **how: Any,
) -> None:
    """Print the daemon's messages."""
    from ottad.bus.subscriber import Gap, Subscriber
    from ottad.config.loader import load_config, parse_overrides

    if endpoint is None:
        endpoint = load_config(file, parse_overrides(assignments)).publish.endpoint
        endpoint = endpoint.replace("//*:", "//127.0.0.1:")
    with Subscriber(endpoint, topics, **how) as subscriber, suppress(KeyboardInterrupt):
        for message in islice(subscriber, count):
            if isinstance(message, Gap):
                click.echo(f"ottad: lost {message.missed} messages on {printable(message.topic)}", err=True)
            elif as_json:
                click.echo(json.dumps({"topic": message.topic, **message.model_dump()}))
            else:
                click.echo(printable(f"{time.strftime('%H:%M:%S')} {message.topic:24} {_gist(message)}"))


def _gist(message: "Message") -> str:
    from ottad.bus.messages import Change, Event, Prediction, Status

    match message:
        case Prediction():
            top = ", ".join(f"{each.label} {each.score:.0%}" for each in message.top[:3])
            notes = ", ".join(filter(None, [message.health, message.correction, f"v{message.model_version}"]))
            which = " ".join(filter(None, [f"#{message.frame}", message.file, message.tag]))
            return f"{which} {top} ({notes}{'' if message.reliable else ', unreliable'})"
        case Change() if message.active:
            return f"now {', '.join(message.active)}"
        case Change():
            return f"{message.previous.label if message.previous else '(start)'} -> {message.current.label}"
        case Event():
            return ": ".join(filter(None, [message.source, message.region, message.reason]))
        case Status():
            sources = ", ".join(f"{name} {each.state} and {each.activity}" for name, each in message.sources.items())
            return f"{message.health}, {message.rates['frames_per_s']} frames/s; {sources}"
    return ""


def _ask(settings: Settings, command: Any, source: str | None = None) -> dict[str, Any]:
    from ottad.bus.control import Request, ask
    from ottad.config import places

    config = settings.load()
    endpoint = places.control_endpoint(config.control.endpoint, config.state.dir, client=True)
    return ask(endpoint, Request(command=command, source=source))


def _doubted_regions(source: dict[str, Any]) -> dict[str, str]:
    return {name: region["unreliable"] for name, region in source.get("regions", {}).items() if region["unreliable"]}


@click.command()
@with_settings
@click.option("--json", "as_json", is_flag=True, help="Print the status message.")
def status(settings: Settings, as_json: bool) -> None:
    """Show what the daemon is doing."""
    state = _ask(settings, "status")
    if as_json:
        click.echo(json.dumps(state))
        return
    lines = [f"{state['health']}: {state['method']} on {state['model']} ({state['device']})"]
    for name, source in state["sources"].items():
        drops = "".join(f", {count} dropped ({reason})" for reason, count in source["drops"].items())
        condition = "blind" if source.get("blind") else source["state"]
        lines += [
            f"{name}: {condition}, {source['frames_per_s']} frames/s, {source['published']} published{drops}",
            f"  {source['activity']}: {source['why']}",
            *([f"  unreliable: {source['unreliable']}"] if source.get("unreliable") else []),
            *(f"  {region} unreliable: {why}" for region, why in _doubted_regions(source).items()),
            f"  watchdog {source['watchdog']}, {source['updates']} updates, {source['rollbacks']} rollbacks",
        ]
    for name, use in state["budget"].items():
        limit, note = f" of {use['limit']:g}" if use["limit"] else "", f" ({use['note']})" if use.get("note") else ""
        lines.append(f"{name}: {use['used']:.4g}{limit}{note}")
    if state.get("page"):
        lines.append(f"page: {state['page']}")
    click.echo("\n".join(map(printable, lines)))


@click.command()
@with_settings
def freeze(settings: Settings) -> None:
    """Stop updating the weights."""
    click.echo(_ask(settings, "freeze")["done"])


@click.command()
@with_settings
def resume(settings: Settings) -> None:
    """Update the weights again."""
    click.echo(_ask(settings, "resume")["done"])


@click.command()
@with_settings
@click.option("--source", help="Only this source, by name.")
def rollback(settings: Settings, source: str | None) -> None:
    """Go back to the source weights."""
    click.echo(_ask(settings, "rollback", source)["done"])
