"""How frames that a person has filed lie on disk: in class folders, marked as cut already."""

from pathlib import Path
from urllib.parse import unquote

from ottad.config.feeds import Feed, feeds_of
from ottad.config.schema import Config

SUFFIX = ".taught.png"
_ESCAPED = {ord(each): f"%{ord(each):02X}" for each in "%/\0"}


def folder_name(label: str) -> str:
    """A label may hold anything, and must stay one visible folder."""
    name = label.translate(_ESCAPED)
    return f"%{ord(name[0]):02X}{name[1:]}" if name.startswith((".", "_", "@")) else name


def label_of(folder: str, file: Path) -> str:
    return unquote(folder) if is_taught(file) else folder


def is_taught(file: Path) -> bool:
    return file.name.endswith(SUFFIX)


def folders_for(config: Config, feed: Feed) -> list[Path]:
    """Those of every view that has this feed's model."""
    if not config.review.enabled:
        return []
    folders = [config.review_dir / each.name for each in feeds_of(config) if each.setup.model == feed.setup.model]
    return [folder for folder in folders if any(folder.glob(f"*/*{SUFFIX}"))]
