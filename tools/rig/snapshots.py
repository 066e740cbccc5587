"""A camera on loopback that gives one picture for each request."""

import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cv2


def encoded(frame, kind=".jpg"):
    return cv2.imencode(kind, frame[..., ::-1])[1].tobytes()


class SnapshotCamera(ThreadingHTTPServer):
    """It gives `replies` in turn: bytes, or an HTTP status. `asked` has the time of each request."""

    def __init__(self, replies, authorization=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.replies, self.authorization, self.asked = replies, authorization, []
        self.url = f"http://127.0.0.1:{self.server_port}/snapshot.jpg"
        threading.Thread(target=self.serve_forever, args=[0.1], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        camera, reply = self.server, 401
        if camera.authorization in (None, self.headers["Authorization"]):
            reply = camera.replies[len(camera.asked) % len(camera.replies)]
            camera.asked.append(time.monotonic())
        status, body = (reply, b"") if isinstance(reply, int) else (200, reply)
        self.send_response(status)
        self.send_header("WWW-Authenticate", 'Basic realm="camera"')
        self.send_header("Content-Type", "image/png" if body.startswith(b"\x89PNG") else "image/jpeg")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
