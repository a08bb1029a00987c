"""One worker process, as its parent sees it.

It is a plain child process. `multiprocessing` would import the user's script again in each, and
leave them running when the parent is killed.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cloudpickle

from distill.core import bundled
from distill.core.errors import DistillError, blame
from distill.core.progress import note
from distill.sim.gym.source import GymSource

ATTEMPTS = 4  # for one piece of work, before its workers' deaths are blamed on the environment
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, 64)


def recipe(host: Callable[[GymSource], Any], source: GymSource) -> bytes:
    """What a worker needs to make `host(source)`, whose `run` method then answers its requests."""
    with blame(f"{source.name} cannot be sent to a worker process; use one worker"):
        return cloudpickle.dumps((host, source.portable()))


def unwrap(reply: Any) -> Any:
    if isinstance(reply, DistillError):
        raise reply
    return reply


class Worker:
    """`host(source)` in a child process. Where that dies, a new one takes over its work."""

    def __init__(self, host: Callable[[GymSource], Any], source: GymSource) -> None:
        self._recipe, self._name = recipe(host, source), source.name
        self._requests: list[Any] = []  # those that the next reply depends on
        self._killed = False
        self._launch()

    def send(self, request: Any, continues: bool = False) -> None:
        """Returns without waiting. A request that `continues` builds on those before it."""
        if not continues:
            self._requests.clear()
        self._requests.append(request)
        self._write(request)

    def receive(self, where: str = "") -> Any:
        """The reply to the last request. `where` tells the user which work it was."""
        for attempt in range(ATTEMPTS):
            with suppress(OSError, EOFError, pickle.UnpicklingError):  # it died
                return self._replay() if attempt else self._read()
            if self._killed:
                break
        raise DistillError(f"{self._name} killed {ATTEMPTS} workers in a row{where}.")

    def kill(self) -> None:
        """End it for good. Safe while another thread waits in `receive`."""
        self._killed = True
        self._process.kill()

    def close(self) -> None:
        self._process.kill()
        with suppress(OSError), self._process:  # leaving the block closes its pipes and waits
            pass

    def _launch(self) -> None:
        launch = f"import sys; sys.path.append({str(bundled.PACKAGE.parent)!r}); "
        launch += f"from {__package__}.worker import main; main()"
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", launch],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | _ONE_THREAD,
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
        self._write((sys.path, self._recipe))

    def _replay(self) -> Any:
        note("A worker died. Its episodes are run again on a new one.")
        self.close()
        self._launch()
        for request in self._requests:
            self._write(request)
            reply = self._read()
        return reply

    def _write(self, message: Any) -> None:
        assert self._process.stdin is not None
        with suppress(OSError):  # reading will show that it is dead
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()

    def _read(self) -> Any:
        assert self._process.stdout is not None
        return unwrap(pickle.load(self._process.stdout))
