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
from pathlib import Path
from typing import Any

import cloudpickle

from distill.core.errors import DistillError, blame
from distill.sim.gym_source import GymSource

ATTEMPTS = 4  # for one piece of work, before its workers' deaths are blamed on the environment
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class Died(Exception):
    """The worker ended before it replied."""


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
    def __init__(self, recipe: bytes) -> None:
        launch = f"import sys; sys.path.append({str(Path(__file__).parents[3])!r}); "
        launch += f"from {__package__}.worker import main; main()"
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", launch],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | _ONE_THREAD,
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
        self.send((sys.path, recipe))

    def send(self, request: Any) -> None:
        """Returns without waiting for the reply. If the worker is dead, `receive` says so."""
        assert self._process.stdin is not None
        with suppress(OSError):
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()

    def receive(self) -> Any:
        assert self._process.stdout is not None
        try:
            reply = pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise Died from error
        return unwrap(reply)

    def kill(self) -> None:
        """Safe while another thread waits in `receive`."""
        self._process.kill()

    def close(self) -> None:
        self.kill()
        with suppress(OSError), self._process:  # leaving the block closes its pipes and waits
            pass
