"""Models, pictures, servers and a daemon for the tests and the tools to share."""

import json
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import cv2
import numpy as np
import psutil
import yaml

from ottad.bus.messages import Event, Prediction, Status
from ottad.bus.subscriber import Subscriber
from ottad.config.loader import load_config

ROOT = Path(__file__).parents[1]
OTTAD = [sys.executable, "-m", "ottad"]
VIT = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
LABELS = ["<b>open</b>", "closed", "blocked"]
PASSWORD_CORE = "hunter2zq"
PASSWORD = f"p@ss/{PASSWORD_CORE}#1"
SIDE = 32
TOY_VIT = {"img_size": SIDE, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2}


def toy_net(norm="layer", classes=10):
    """Random, but with a head that makes it sure of some frames and unsure of others."""
    import timm
    import torch

    torch.manual_seed(0)
    name, arguments = {
        "layer": ("vit_tiny_patch16_224", TOY_VIT),
        "batch": ("test_efficientnet", {}),
        "group": ("test_efficientnet_gn", {}),
    }[norm]
    net = timm.create_model(name, num_classes=classes, **arguments)
    net.pretrained_cfg |= {"input_size": (3, SIDE, SIDE), "mean": (0.5,) * 3, "std": (0.5,) * 3}
    with torch.no_grad():
        x = torch.from_numpy(np.stack(pictures(64))).permute(0, 3, 1, 2) / 127.5 - 1
        for _ in range(30 if norm == "batch" else 0):
            net(x)
        head = net.eval().get_classifier()
        head.weight *= 4 / net(x).std(0)[:, None]
        head.bias -= net(x).mean(0)
    return net


def toy_model(norm="layer", classes=10, **config):
    from ottad.backends.backbone import Backbone
    from ottad.config.schema import ModelConfig

    return Backbone(toy_net(norm, classes), ModelConfig(**{"name": "toy"} | config))


def save_toy(folder, labels=LABELS):
    from safetensors.torch import save_file

    net = toy_net(classes=len(labels))
    about = {"architecture": "vit_tiny_patch16_224", "num_classes": len(labels), "label_names": labels}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(
        json.dumps(about | {"model_args": TOY_VIT, "pretrained_cfg": net.pretrained_cfg})
    )
    save_file(net.state_dict(), folder / "model.safetensors")
    return f"local-dir:{folder}"


def pictures(count, seed=0, size=(SIDE, SIDE)):
    """Smooth random colour fields, all different."""
    random = np.random.default_rng(seed)
    fields = random.random((count, 4, 4, 3)) * 160 + random.random((count, 1, 1, 3)) * 95
    return [cv2.resize(field.astype(np.uint8), size, interpolation=cv2.INTER_CUBIC) for field in fields]


def write_images(folder, frames):
    folder.mkdir(parents=True, exist_ok=True)
    for number, frame in enumerate(frames):
        cv2.imwrite(str(folder / f"{number}.png"), frame[..., ::-1])
    return folder


def write_clip(path, count, size=(64, 48)):
    from ottad.demo.footage import write_video

    write_video(path, pictures(count, size=size))
    return path


def configured(**dotted):
    """`adapt__lr=1` stands for the key `adapt.lr`."""
    return load_config(None, {key.replace("__", "."): value for key, value in dotted.items()})


def play(engine, frames, batch=16, **how):
    """Each batch's answers."""
    said = []
    for start in range(0, len(frames), batch):
        some = frames[start : start + batch]
        said.append(engine.predict(engine.model.to_images(some), ["ok"] * len(some), **how))
        engine.update()
    return said


def tops(said):
    return np.concatenate([answers.logits.argmax(1).numpy() for answers in said])


def cli(*arguments):
    """Runs a command in this process, and returns its standard output. Errors are raised."""
    from click.testing import CliRunner

    from ottad.cli import ottad

    result = CliRunner().invoke(ottad, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def command(*arguments, **how):
    return subprocess.run([*OTTAD, *map(str, arguments)], capture_output=True, text=True, timeout=240, **how)


class Photos:
    """Labelled 224-pixel photos from a folder of ImageNet class folders."""

    def __init__(self, folder):
        from timm.data import ImageNetInfo

        self.files = sorted(folder.glob("*/*"))
        index = {wnid: number for number, wnid in enumerate(ImageNetInfo().label_names())}
        self.labels = np.array([index[file.parent.name] for file in self.files])

    def one(self, number, corruption=None):
        from imagecorruptions import corrupt
        from PIL import Image

        pixels = np.asarray(Image.open(self.files[number]).convert("RGB"))
        top, left = ((side - 224) // 2 for side in pixels.shape[:2])
        pixels = np.ascontiguousarray(pixels[top : top + 224, left : left + 224])
        np.random.seed(number)
        return corrupt(pixels, corruption_name=corruption, severity=5) if corruption else pixels

    def shuffled(self, count, corruption=None, seed=0):
        order = np.random.RandomState(seed).permutation(len(self.files))[:count]
        return [self.one(number, corruption) for number in order], self.labels[order]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


class Daemon:
    """A real `ottad run`, and everything that a subscriber has heard from it."""

    def __init__(self, folder, config, env=None, launcher=OTTAD):
        self.folder, self.file, self.log_file = folder, folder / "ottad.yaml", folder / f"{time.time_ns()}.log"
        self.endpoint = f"ipc://{folder}/out"
        self.write(config)
        self.messages, self._closing = [], False
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        with self.log_file.open("w") as log:
            self.process = subprocess.Popen([*launcher, "run", "--config", self.file], stdout=log, stderr=log, env=env)

    def write(self, config):
        base = {
            "publish": {"endpoint": self.endpoint, "wait_for_subscriber": True},
            "control": {"endpoint": f"ipc://{self.folder}/control"},
            "state": {"dir": str(self.folder / "state")},
            "http": {"listen": "off"},
        }
        self.config = config | {name: section | config.get(name, {}) for name, section in base.items()}
        self.file.write_text(yaml.safe_dump(json.loads(json.dumps(self.config, default=str))))

    def _listen(self):
        with Subscriber(self.endpoint, timeout_s=0.2) as subscriber:
            while True:
                last = self._closing
                for message in subscriber:
                    self.messages.append(message)
                if last:
                    return

    def predictions(self, source=None):
        return [m for m in self.messages if isinstance(m, Prediction) and source in (None, m.source)]

    def events(self, kind):
        return [m for m in self.messages if isinstance(m, Event) and m.kind == kind]

    def statuses(self):
        return [m for m in self.messages if isinstance(m, Status)]

    @property
    def log(self):
        return self.log_file.read_text(errors="replace")

    def until(self, condition, timeout_s=60):
        def met():
            assert self.process.poll() is None, self.log
            return condition()

        return until(met, timeout_s)

    def ask(self, *arguments):
        return command(*arguments, "--config", self.file)

    def resident_bytes(self):
        """Of the whole process tree. A child that hasn't yet become a decoder still shows its parent's pages."""
        with suppress(psutil.Error):
            main = psutil.Process(self.process.pid)
            return sum(
                each.memory_info().rss
                for each in [main, *(c for c in main.children() if c.cmdline() != main.cmdline())]
            )
        return 0

    def peak_bytes(self):
        peak = 0
        while self.process.poll() is None:
            peak = max(peak, self.resident_bytes())
            time.sleep(0.01)
        return peak

    def finish(self, timeout_s=180):
        """The exit status, once all its messages are in."""
        status = self.process.wait(timeout_s)
        self._closing = True
        self._listener.join()
        return status

    def stop(self):
        self.process.terminate()
        return self.finish(5)

    def close(self):
        self.process.kill()
        self.finish()
        assert PASSWORD_CORE not in self.log + repr(self.messages)


class MjpegCamera:
    """An HTTP camera on loopback that can stop, hang with its sockets open, and change resolution."""

    def __init__(self, fps=20, size=(64, 48), frames=None, authorization=None):
        self.port, self.fps, self.hung, self.authorization = free_port(), fps, False, authorization
        self.url = f"http://127.0.0.1:{self.port}/video"
        self._server = None
        self.show(frames or pictures(40, size=size))

    def show(self, frames):
        self.jpegs = [cv2.imencode(".jpg", frame[..., ::-1])[1].tobytes() for frame in frames]

    def start(self):
        camera = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                allowed = camera.authorization in (None, self.headers["Authorization"])
                self.send_response(200 if allowed else 401)
                self.send_header("WWW-Authenticate", 'Basic realm="camera"')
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
