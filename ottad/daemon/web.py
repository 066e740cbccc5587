"""The HTTP side: the live page, teaching, metrics and health."""

import base64
import io
import ipaddress
import json
import secrets
import socket
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from typing import Any
from urllib.parse import parse_qs, urlsplit

import numpy as np
from PIL import Image
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest

from ottad.bus.messages import Prediction
from ottad.config import places
from ottad.config.schema import HttpConfig
from ottad.daemon.metrics import StatusCollector
from ottad.daemon.monitor import Monitor
from ottad.daemon.outputs import Preview
from ottad.daemon.readers import Reader
from ottad.daemon.service import Service
from ottad.errors import OttadError
from ottad.files import as_text
from ottad.types import Pixels
from ottad.views import WHOLE, view_name

_MOST_CONNECTIONS = 32
_MOST_BODY_BYTES = 4096
_ASSETS = {"/": ("index.html", "html"), "/page.css": ("page.css", "css")}
_ASSETS |= {f"/{name}": (name, "javascript") for name in ("page.js", "teach.js")}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class WebServer(ThreadingHTTPServer):
    def __init__(self, config: HttpConfig, token: str, monitor: Monitor, service: Service, stack: ExitStack) -> None:
        assert config.listen
        host, port = places.host_and_port(config.listen)
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise OttadError(f"can't listen on `http.listen` {config.listen}: {error.strerror}") from None
        self.token, self.monitor, self.outputs, self.review = token, monitor, service.outputs, service.review
        reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.address = f"http://[{reachable}]:{port}/" if ":" in reachable else f"http://{reachable}:{port}/"
        self.link = f"{self.address}?token={token}"
        self.hosts = {"localhost", host.lower(), *map(str.lower, config.hosts)}
        self.registry = CollectorRegistry()
        self.registry.register(StatusCollector(monitor.status))
        ProcessCollector(registry=self.registry)
        self._slots = threading.BoundedSemaphore(_MOST_CONNECTIONS)
        stack.callback(self.server_close)
        threading.Thread(target=self.serve_forever, args=[None], name="http", daemon=True).start()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._slots.acquire(blocking=False)

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        try:
            super().process_request_thread(request, client_address)
        finally:
            self._slots.release()

    def live(self, *, pictures: bool) -> dict[str, Any]:
        status, history = self.monitor.status(), self.monitor.history.copy()
        latest, previews = self.outputs.latest.copy(), self.outputs.previews.copy()
        whole = [name for name, source in status.sources.items() if name in previews and not source.regions]
        readers = self.monitor.overviews().items()
        return {
            "status": status.model_dump(),
            "pictures": pictures,
            "frames": {name: _preview(previews[name], latest.get(name), pictures=pictures) for name in whole},
            "overviews": {name: _overview(reader, latest, pictures=pictures) for name, reader in readers},
            "history": {name: [past[name].used for past in history] for name in status.budget},
            "events": [event.model_dump() for event in self.outputs.events.copy()],
            "review": self.to_teach() if pictures and self.review.folder else None,
        }

    def to_teach(self) -> dict[str, Any]:
        candidate, waiting = self.review.show()
        about = {"waiting": waiting, "filed": self.review.filed, "folder": str(self.review.folder)}
        if candidate is None:
            return about
        frame, said = candidate.frame, {"answer": candidate.answer, "reliable": candidate.reliable}
        seen = {"view": frame.view, "captured_at": frame.captured_at, "picture": _data_url(frame.pixels)}
        return about | said | seen | {"id": candidate.id, "labels": candidate.labels}


class _Handler(BaseHTTPRequestHandler):
    server: WebServer
    timeout = 5

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            self._reply(200, CONTENT_TYPE_LATEST, generate_latest(self.server.registry))
        elif path in ("/health", "/healthz"):
            health = self.server.monitor.status().health
            self._reply(
                503 if health == "stalled" else 200, "application/json", json.dumps({"health": health}).encode()
            )
        elif not self._addressed_to_us():
            self._reply(403, "text/plain", b"Open this page by IP address, or add its name to `http.hosts`.\n")
        elif path == "/live.json":
            self._reply(200, "application/json", json.dumps(self.server.live(pictures=self._has_token())).encode())
        elif path in _ASSETS:
            name, kind = _ASSETS[path]
            self._reply(200, f"text/{kind}; charset=utf-8", (files("ottad.daemon") / "page" / name).read_bytes())
        else:
            self._reply(404, "text/plain", b"There are /, /health and /metrics.\n")

    def do_POST(self) -> None:
        """`{"id": ..., "label": ...}` files the frame on show, a null label skips it, and `{"undo": true}` undoes."""
        review, length = self.server.review, self.headers.get("Content-Length", "")
        if not (self._addressed_to_us() and self._has_token()):
            self._reply(403, "text/plain", b"Open the link that `ottad status` prints.\n")
        elif self.path.partition("?")[0] != "/review" or not review.folder:
            self._reply(404, "text/plain", b"There is only /review, and only with `review.enabled`.\n")
        elif not (length.isdecimal() and len(length) < 9 and int(length) <= _MOST_BODY_BYTES):
            self._reply(413, "text/plain", b"Send a Content-Length of at most %d.\n" % _MOST_BODY_BYTES)
        else:
            try:
                asked = json.loads(self.rfile.read(int(length)))
                review.undo() if asked.get("undo") else review.file(asked["id"], asked["label"])
            except (ValueError, KeyError, AttributeError, RecursionError):
                self._reply(400, "text/plain", b"Send a JSON object with `id` and `label`.\n")
            except (OttadError, OSError) as error:
                self._reply(409, "text/plain; charset=utf-8", as_text(f"Not filed: {error}\n").encode())
            else:
                self._reply(200, "application/json", json.dumps(self.server.to_teach()).encode())

    def _has_token(self) -> bool:
        """Not in a cookie, which the browser would also send to other accounts' ports."""
        given = parse_qs(self.path.partition("?")[2]).get("token", [""])[0]
        given = given or self.headers.get("Authorization", "").partition(" ")[2]
        return secrets.compare_digest(given.encode(), self.server.token.encode())

    def _addressed_to_us(self) -> bool:
        """Another site can point its own name at this address, and the browser would then let it read the frames."""
        try:
            host = urlsplit(f"//{self.headers.get('Host', '')}").hostname or ""
            return host in self.server.hosts or ipaddress.ip_address(host) is not None
        except ValueError:
            return False

    def _reply(self, code: int, kind: str, body: bytes) -> None:
        with suppress(ConnectionError):
            self.send_response(code)
            for name, value in {"Content-Type": kind, "Content-Length": str(len(body)), **_HEADERS}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Requests would flood the journal."""


def _preview(preview: Preview, prediction: Prediction | None, *, pictures: bool) -> dict[str, Any]:
    pixels = preview.pixels
    if pictures and prediction and prediction.correction and preview.seen is not None:
        # In NumPy: torch would start a second pool of compute threads.
        pixels = (preview.seen.cpu().numpy().transpose(1, 2, 0) * 255).astype(np.uint8)
    return {"seen": _data_url(pixels) if pictures else None, "prediction": prediction and prediction.model_dump()}


def _overview(reader: Reader, latest: dict[str, Prediction], *, pictures: bool) -> dict[str, Any]:
    """One picture for all of a source's views, and what the model sees of it in each."""
    assert reader.overview is not None
    views = []
    for region in [region.name for region in reader.source.regions] or [WHOLE]:
        prediction = latest.get(view_name(reader.source.name, region))
        said = prediction.model_dump(include={"top", "active", "captured_at", "reliable"}) if prediction else None
        views.append({"name": region, "roi": reader.cutters[region].kept(*reader.overview.shape[:2]), "said": said})
    return {"picture": _data_url(reader.overview) if pictures else None, "views": views}


def _data_url(pixels: Pixels) -> str:
    Image.fromarray(pixels).save(jpeg := io.BytesIO(), "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()
