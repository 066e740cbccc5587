"""CURVE key files, and the allow-list."""

import os
from contextlib import ExitStack
from pathlib import Path

import zmq
from zmq.auth import create_certificates, load_certificate

from ottad.config.schema import CurveConfig
from ottad.errors import UsageError


def make_keys(folder: Path, name: str) -> tuple[Path, Path]:
    """The public file and the secret one, which only its owner can read."""
    public, secret = folder / f"{name}.key", folder / f"{name}.key_secret"
    if public.exists() or secret.exists():
        raise UsageError(f"{folder} already has keys named {name}")
    folder.mkdir(parents=True, exist_ok=True)
    secret.touch(0o600)
    create_certificates(os.fspath(folder), name)
    return public, secret


def read_public(path: Path) -> bytes:
    return _read(path)[0]


def read_pair(path: Path) -> tuple[bytes, bytes]:
    public, secret = _read(path)
    if secret is None:
        raise UsageError(f"{path} has no secret key; give the .key_secret file")
    return public, secret


def _read(path: Path) -> tuple[bytes, bytes | None]:
    try:
        return load_certificate(path)
    except (OSError, ValueError):
        raise UsageError(f"{path} is not a readable key file from `ottad keys`") from None


def check(config: CurveConfig) -> None:
    read_pair(config.secret_key)
    if not [read_public(path) for path in config.clients.glob("*.key")]:
        raise UsageError(f"`publish.curve.clients`: {config.clients} has no .key files, so nobody could listen")


def admit_only_listed(socket: zmq.Socket, config: CurveConfig, stack: ExitStack) -> None:
    """Without an authenticator, CURVE admits anyone who knows the server's public key."""
    from zmq.auth.thread import ThreadAuthenticator  # it imports asyncio

    check(config)
    authenticator = ThreadAuthenticator(socket.context)
    authenticator.start()
    stack.callback(authenticator.stop)
    authenticator.configure_curve(location=config.clients)
    socket.curve_publickey, socket.curve_secretkey = read_pair(config.secret_key)
    socket.curve_server = True
