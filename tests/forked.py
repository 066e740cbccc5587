"""`ottad run` and other jobs, forked from a process that has imported torch already, which saves most of a start."""

import multiprocessing
import os
import subprocess
import sys


def context():
    forkserver = multiprocessing.get_context("forkserver")
    forkserver.set_forkserver_preload(["ottad.daemon.web", "ottad.cli", __name__])
    return forkserver


def save_for_ever(folder, started):
    import torch

    from ottad.engine.store import Store

    store = Store(folder, {})
    for step in range(10**9):
        store.save("cam", {"step": step, "weights": torch.full((30_000,), float(step))})
        if step == 0:
            started.send(True)


def _main(arguments, log, env, prelude):
    from ottad import cli

    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1), os.dup2(descriptor, 2)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = ["ottad", *arguments]
    exec(prelude, {})
    cli.main()


class Forked:
    """As much of `subprocess.Popen` as the tests use. `prelude` is code to run first."""

    def __init__(self, arguments, log, env, prelude=""):
        job = [*map(str, arguments)], log, dict(env or os.environ), prelude
        self._process = context().Process(target=_main, args=job)
        self._process.start()
        self.pid, self.kill, self.terminate = self._process.pid, self._process.kill, self._process.terminate

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("ottad", timeout)
        return self.poll()

    def send_signal(self, number):
        os.kill(self.pid, number)
