"""Arguments and exit statuses. Commands import what they need when they run, so that clients start at once."""

import atexit
import gc
import io
import logging
import os
import sys
from typing import NoReturn

import click

from ottad.cli import clients, research, serving, setup
from ottad.cli.options import printable
from ottad.config.uris import redact
from ottad.errors import OttadError

_PRIORITIES = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3, logging.CRITICAL: 2}


class _Formatter(logging.Formatter):
    """One line for each record, so that text from outside can't forge another. The journal gets a priority."""

    def format(self, record: logging.LogRecord) -> str:
        prefix = f"<{_PRIORITIES.get(record.levelno, 6)}>" if "JOURNAL_STREAM" in os.environ else "ottad: "
        return prefix + printable(super().format(record).replace("\n", "; "))


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="ottad")
@click.pass_context
def ottad(context: click.Context) -> None:
    """Classify camera frames with a model that adapts to conditions, without labels."""
    if hasattr(clients, str(context.invoked_subcommand)):  # collecting garbage would be a quarter of their run
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # or torch's idle threads would hold cores that OpenVINO needs
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name need not be valid text
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("ottad").setLevel(logging.INFO)
    logging.getLogger("huggingface_hub").propagate = False  # it has a handler of its own


for _module in (serving, clients, setup, research):
    for _command in vars(_module).values():
        if isinstance(_command, click.Command):
            ottad.add_command(_command)


def main() -> None:
    try:
        ottad(prog_name="ottad", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.UsageError as error:  # it may quote a camera's URL that was put in the wrong place
        message = " ".join(map(redact, error.format_message().split(" ")))
        _fail(f"{message}\nsee `{error.ctx.command_path if error.ctx else 'ottad'} --help`", 2)
    except click.Abort:
        _fail("interrupted", 1)
    except OttadError as error:
        _fail(str(error), error.exit_status)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)


def _fail(message: str, status: int) -> NoReturn:
    click.echo("\n".join(f"ottad: {printable(line)}" for line in message.splitlines()), err=True)
    sys.exit(status)
