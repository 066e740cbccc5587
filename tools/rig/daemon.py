"""A real `ottad run`, and a subscriber to it."""

import json
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil
import yaml

from ottad.bus.messages import Event, Prediction, Status
from ottad.bus.subscriber import Subscriber

OTTAD = [sys.executable, "-m", "ottad"]


def command(*arguments, **how):
    return subprocess.run([*OTTAD, *map(str, arguments)], capture_output=True, text=True, timeout=240, **how)


def spawn(arguments, log, env):
    with log.open("a") as file:
        return subprocess.Popen([*OTTAD, *arguments], stdout=file, stderr=file, env=env)


def until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


class Daemon:
    """A real `ottad run`, and everything that a subscriber has heard from it."""

    def __init__(self, folder, config, env=None, launch=spawn):
        self.folder, self.file, self.log_file = folder, folder / "ottad.yaml", folder / f"{time.time_ns()}.log"
        self.endpoint = f"ipc://{folder}/out"
        self.write(config)
        self.messages, self._closing = [], False
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        self.log_file.touch()
        self.process = launch(["run", "--config", self.file], self.log_file, env)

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
