"""What the commands share."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ottad.errors import UsageError

if TYPE_CHECKING:
    from ottad.config.schema import Config

PATH = click.Path(path_type=Path)
BASE_MODEL = "mobilenetv3_small_100.lamb_in1k"
SMALL_MODEL = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"


@dataclass(frozen=True)
class Settings:
    file: Path | None
    overrides: dict[str, Any]

    def load(self) -> "Config":
        from ottad.config.loader import load_config

        return load_config(self.file, self.overrides)

    def plus(self, overrides: dict[str, Any]) -> "Settings":
        """With the flags that were given."""
        return Settings(self.file, self.overrides | {k: v for k, v in overrides.items() if v not in (None, [])})


def items(values: list[str]) -> list[str]:
    """Of a flag that is repeatable, and takes commas."""
    return [item.strip() for value in values for item in value.split(",") if item.strip()]


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the config flags, and passes them on as `settings`."""

    @click.option("--config", "file", type=PATH, metavar="FILE", help="A YAML config.")
    @click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Override a dotted key. Repeatable.")
    @click.option("--model", help="Short for model.name.")
    @click.option("--method", help="Short for adapt.method.")
    @click.option("--batch-size", type=int, help="Short for budget.max_batch.")
    @wraps(command)
    def wrapped(
        file: Path | None,
        assignments: list[str],
        model: str | None,
        method: str | None,
        batch_size: int | None,
        **rest: Any,
    ) -> None:
        from ottad.config.loader import parse_overrides

        short = {"model.name": model, "adapt.method": method, "budget.max_batch": batch_size}
        command(settings=Settings(file, parse_overrides(assignments)).plus(short), **rest)

    return wrapped


def with_sources(command: Callable[..., None]) -> Callable[..., None]:
    """Adds `--source`. It goes under `with_settings`."""

    @click.option(
        "--source", "sources", multiple=True, metavar="URI", help="Replaces the config's sources. Repeatable."
    )
    @wraps(command)
    def wrapped(settings: Settings, sources: list[str], **rest: Any) -> None:
        first = {"sources": list(sources)} if sources else {}  # so that --set sources.0.rotate=90 can follow it
        command(settings=Settings(settings.file, first | settings.overrides), **rest)

    return wrapped


def printable(text: str) -> str:
    """Labels and file names may hold a terminal's control codes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def check_not_read(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Under any name, a link's included. `inputs` aren't listed unless an output exists."""
    existing = [output for output in outputs if output.exists()]
    for file in inputs if existing else ():
        if clash := next((output for output in existing if os.path.exists(file) and output.samefile(file)), None):  # noqa: PTH110
            raise UsageError(f"{clash} is one of this command's inputs, so it can't be an output too")


def check_writable(*paths: Path | None) -> None:
    """Before a long run, not after it."""
    for path in filter(None, paths):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise UsageError(f"can't write the file {path}; its folder should exist and be writable")
