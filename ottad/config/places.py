"""Where sockets and state live."""

import os
from pathlib import Path

SERVICE_CONTROL = Path("/run/ottad/control")
SERVICE_CONFIG = Path("/etc/ottad")
SERVICE_STATE = Path("/var/lib/ottad")
SERVICE_MODELS = Path("/var/cache/ottad/huggingface")
MAX_SOCKET_PATH = 107


def _from_systemd(variable: str) -> Path | None:
    first = os.environ.get(variable, "").split(":")[0]
    return Path(first) if first else None


def anchored(path: str | Path, base: Path) -> Path:
    """A user's path. Unlike Path's own `expanduser`, an unknown `~name` is only a name."""
    return base / os.path.expanduser(path)  # noqa: PTH111


def state_directory() -> Path:
    home = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
    return _from_systemd("STATE_DIRECTORY") or home / "ottad"


def cache_directory() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return _from_systemd("CACHE_DIRECTORY") or home / "ottad"


def look_where_the_service_does(config: Path | None, *, models: bool = True) -> bool:
    """Whether this is the service's config. If so, take its state and models, as the unit does."""
    if config is None or not config.absolute().is_relative_to(SERVICE_CONFIG):
        return False
    if SERVICE_STATE.exists():
        os.environ.setdefault("STATE_DIRECTORY", str(SERVICE_STATE))
    if models and SERVICE_MODELS.exists():
        os.environ |= {"HF_HOME": str(SERVICE_MODELS), "HF_HUB_OFFLINE": "1"}
    return True


def control_endpoint(configured: str | None, state_dir: Path, *, client: bool = False) -> str:
    """The control socket. A client that finds none of its own user's tries the system service's."""
    if configured:
        return configured
    session = os.environ.get("XDG_RUNTIME_DIR")
    path = (_from_systemd("RUNTIME_DIRECTORY") or (Path(session, "ottad") if session else state_dir)) / "control"
    if client and not path.exists() and SERVICE_CONTROL.parent.exists():
        path = SERVICE_CONTROL
    return f"ipc://{path.absolute()}"


def socket_path(endpoint: str) -> Path:
    path = endpoint.removeprefix("ipc://")
    if path == endpoint or path[:1] in ("", "@", "*"):
        raise ValueError("should be ipc:// and a file's path, as in ipc:///run/ottad/control")
    if len(os.fsencode(path)) > MAX_SOCKET_PATH:
        raise ValueError(f"has a path over {MAX_SOCKET_PATH} bytes, the most that a socket's can be")
    return Path(path)


def host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError("should have an address and a port from 1 to 65535, as in 127.0.0.1:9555")
    return host.strip("[]"), int(port)


def checked_endpoint(endpoint: str) -> str:
    """For a ZeroMQ socket to listen on."""
    if endpoint.startswith("tcp://") and "@" not in endpoint:
        host_and_port(endpoint.removeprefix("tcp://"))
    elif endpoint.startswith("ipc://"):
        socket_path(endpoint)
    else:
        raise ValueError("should start with tcp:// or ipc://, as in tcp://127.0.0.1:5555")
    return endpoint
