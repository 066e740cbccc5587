"""What a source's URI means, and how to keep its password out of sight."""

import os
import re
from pathlib import Path
from urllib.parse import quote, unquote

from ottad.config import places
from ottad.errors import UsageError

SCHEMES = ("rtsp", "rtsps", "http", "https")
_STARTS = ", ".join([*SCHEMES, "tcp", "ipc"])
NAME = re.compile(r"[\w.-]{1,64}")
# The password runs to the last `@`, so it may hold `@`, `/` and `#` unescaped.
_URL = re.compile(r"(?P<scheme>\w+)://(?:(?P<user>[^:/]*)(?::(?P<password>.*))?@)?(?P<rest>.*)", re.DOTALL)
# What reads as a host and a path, inside what was taken for the user and password.
_HOST_IN_LOGIN = re.compile(
    r"([^/?#]*@)?(([\w-]+(\.[\w-]+)+|localhost|\[.*\]|[\w.-]+:\d+)(:\d+)?[/?#]|[\w-]+(/.*)?\?.*=)"
)


def is_device(uri: str) -> bool:
    return uri.isdecimal() or uri.startswith(("/dev/video", "/dev/v4l/", "gstreamer:"))


def is_push(uri: str) -> bool:
    return uri.startswith(("tcp://", "ipc://"))


def is_live(uri: str) -> bool:
    return is_device(uri) or _URL.fullmatch(uri) is not None


def redact(uri: str) -> str:
    """What may be shown of a URI. It holds for mistyped ones too: some cameras take passwords in the path."""
    if uri.startswith("gstreamer:"):
        return "gstreamer:..."
    if uri.startswith("ipc://") and "@" not in uri:
        return uri
    if url := _URL.fullmatch(uri):
        # What follows an `@` may be the rest of a password whose host was left out, so then no host is shown.
        host = re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/[^@]*)?", uri.partition("://")[2])
        return f"{url['scheme']}://{host[1] if host else '...'}"
    return "..." if re.search(r":.*@|\?.*=|(^|/)(rtsp|http)s?[:;]", uri, re.IGNORECASE) else uri


def normalise(uri: str, base: Path) -> str:
    """Check a URL's scheme, or anchor a relative path at `base`."""
    uri = uri.strip()
    if uri.startswith("file://"):
        uri = unquote(uri.removeprefix("file://"))
    if not uri:
        raise ValueError("is empty")
    if is_push(uri):
        return places.checked_endpoint(uri)
    if url := _URL.fullmatch(uri):
        if url["scheme"].lower() not in SCHEMES:
            raise ValueError(f"should be a path, a camera's number, or a URL that starts with {_STARTS}")
        if url["user"] is not None and _HOST_IN_LOGIN.match(uri[url.start("user") : url.start("rest")]):
            raise ValueError("could name two hosts; write an `@` in the path as %40, and a `/` in the password as %2F")
        return url["scheme"].lower() + uri[url.end("scheme") :]
    return uri if is_device(uri) else str(places.anchored(uri, base))


def may_hold_password(uri: str) -> bool:
    """Some cameras take theirs in the path, and so may a GStreamer pipeline."""
    return uri.startswith("gstreamer:") or _URL.fullmatch(uri) is not None


def without_login(uri: str) -> str:
    return f"{url['scheme']}://{url['rest']}" if (url := _URL.fullmatch(uri)) else uri


def default_name(uri: str, position: int, taken: set[str]) -> str:
    plain_file = not is_live(uri) and redact(uri) == uri
    name = (plain_file and "-".join(NAME.findall(Path(uri).stem))[:56]) or f"cam{position}"
    while name in taken:
        name += f"-{position}"
    return name


def read_password(where: str, variable: str | None, credential: str | None) -> str | None:
    """The password that the `password_env` or `password_credential` key under `where` points to."""
    if variable:
        if variable not in os.environ:
            raise UsageError(f"`{where}.password_env` should name an environment variable that is set")
        return os.environ[variable]
    if credential:
        try:
            return Path(os.environ["CREDENTIALS_DIRECTORY"], credential).read_text(encoding="utf-8").rstrip("\r\n")
        except (KeyError, OSError):
            raise UsageError(f"`{where}.password_credential` should name a LoadCredential= of the unit") from None
    return None


def with_password(uri: str, password: str | None) -> str:
    """The URL to open, with `password`, or the one it already has, escaped."""
    url = _URL.fullmatch(uri)
    if not url or url["user"] is None:
        if password is not None:
            raise UsageError(f"{redact(uri)} has a password but no user; write it as rtsp://USER@HOST/PATH")
        return uri
    password = unquote(url["password"] or "") if password is None else password
    return f"{url['scheme']}://{quote(unquote(url['user']), safe='')}:{quote(password, safe='')}@{url['rest']}"
