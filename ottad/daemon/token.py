"""The secret that shows frames on the live page."""

import secrets
from contextlib import suppress
from pathlib import Path

from ottad.files import write_atomically

_BYTES = 24


def page_token(state_dir: Path) -> str:
    """Kept for the daemon's account alone, so that a bookmark outlives a restart. Delete the file for a new one."""
    path = state_dir / "page-token"
    with suppress(OSError, ValueError):
        if len(kept := bytes.fromhex(path.read_text())) == _BYTES and not path.stat().st_mode & 0o077:
            return kept.hex()
    token = secrets.token_hex(_BYTES)
    with suppress(OSError):  # on a full disk it lasts for this run
        write_atomically(path, token.encode(), private=True)
    return token
