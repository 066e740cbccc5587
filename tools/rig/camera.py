"""A camera on loopback."""

import socket
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cv2

from tools.rig.pictures import pictures


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class MjpegCamera:
    """An HTTP camera on loopback that can stop, hang with its sockets open, and change resolution."""

    def __init__(self, fps=20, size=(64, 48), frames=None, authorization=None, tls=None):
        self.port, self.fps, self.hung, self.authorization = free_port(), fps, False, authorization
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}/video"
        self._tls, self.challenge = tls, 'Basic realm="camera"'
        self._server, self.connections = None, 0
        self.show(frames or pictures(40, size=size))

    def show(self, frames):
        self.jpegs = [cv2.imencode(".jpg", frame[..., ::-1])[1].tobytes() for frame in frames]

    def start(self):
        camera = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                camera.connections += 1
                allowed = camera.authorization in (None, self.headers["Authorization"])
                self.send_response(200 if allowed else 401)
                self.send_header("WWW-Authenticate", camera.challenge)
                self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
                self.end_headers()
                number, due = 0, time.monotonic()
                with suppress(OSError):
                    while allowed and camera._server is self.server:
                        if not camera.hung:
                            jpeg = camera.jpegs[(number := number + 1) % len(camera.jpegs)]
                            head = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(jpeg)
                            self.wfile.write(head + jpeg + b"\r\n")
                        due = max(due + 1 / camera.fps, time.monotonic() - 0.1)
                        time.sleep(max(0, due - time.monotonic()))

            def log_message(self, *_):
                pass

        self.hung, self._server = False, ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        if self._tls:
            self._server.socket = self._tls.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=[0.1], daemon=True).start()
        return self

    def hang(self):
        self.hung = True

    def stop(self):
        if server := self._server:
            self._server = None
            server.shutdown()
            server.server_close()

    __enter__ = start

    def __exit__(self, *_):
        self.stop()
