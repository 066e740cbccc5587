"""Where a source's frames are to come from, checked before anything is started."""

import os
import ssl
from pathlib import Path

from ottad.config import uris
from ottad.config.schema import SourceConfig
from ottad.errors import UsageError
from ottad.stream import images
from ottad.stream.opening import Opening

_IF_EMPTY = "Set `watch: true` to wait for uploads, or give each video as a source of its own"


def locate(source: SourceConfig, *, with_password: bool = True) -> Opening | list[Path]:
    """A video or camera, or the images to read. A missing file is a usage error."""
    if uris.is_live(source.uri):
        keys = (source.password_env, source.password_credential) if with_password else (None, None)
        uri = uris.with_password(source.uri, uris.read_password(f"sources.{source.name}", *keys))
        return Opening(uri, source.timeout_s, _certificate(source), source.size, source.fps, source.format)
    path, shown = Path(source.uri), uris.redact(source.uri)
    try:
        if source.watch:
            os.scandir(path).close()
            return []
        if path.is_dir():
            if files := images.files_under(path):
                return files
            raise UsageError(f"source `{source.name}`: {shown} has no images. {_IF_EMPTY}")
        path.stat()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", "not a path")
        raise UsageError(
            f"source `{source.name}`: `uri` {shown}: {cause}. A URL starts with rtsp:// or http://"
        ) from None
    return [path] if path.suffix.lower() in images.SUFFIXES else Opening(source.uri)


def _certificate(source: SourceConfig) -> str | None:
    if source.certificate is None:
        return None
    try:
        ssl.create_default_context(cafile=source.certificate)
    except OSError as error:
        cause = "it has no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise UsageError(f"source `{source.name}`: `certificate` {source.certificate}: {cause}") from None
    return str(source.certificate)
