"""Where episodes run: in this process, on local workers, or on a Ray cluster.

Results come back in the order of the jobs, and a job's result does not depend on where it ran.
"""

import os
import pickle
import queue
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import cloudpickle

from distill.core.errors import DistillError, blame
from distill.core.progress import note
from distill.sim.gym_source import GymSource
from distill.sim.workers.episodes import Job, Result, Runner

ATTEMPTS = 4  # for one episode, before its workers' deaths are blamed on the environment


class Pool(Protocol):
    def run(self, jobs: Sequence[Job]) -> list[Result]: ...

    def close(self) -> None: ...


def local_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def unwrap(reply: Result | DistillError) -> Result:
    if isinstance(reply, DistillError):
        raise reply
    return reply


class InProcess:
    def __init__(self, source: GymSource) -> None:
        self._runner = Runner(source)

    def run(self, jobs: Sequence[Job]) -> list[Result]:
        return [self._runner.run(job) for job in jobs]

    def close(self) -> None:
        pass


class Processes:
    """Plain child processes rather than `multiprocessing`, which would import the user's script
    again in each, and leave them running when the parent is killed."""

    def __init__(self, source: GymSource, count: int) -> None:
        with blame(f"{source.name} cannot be sent to a worker process; use one worker"):
            self._greeting = pickle.dumps((sys.path, cloudpickle.dumps(source)))
        self._name, self._closed = source.name, False
        self._all: list[subprocess.Popen[bytes]] = []
        self._idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(count)
        for _ in range(count):
            self._idle.put(self._spawn())

    def _spawn(self) -> subprocess.Popen[bytes]:
        package_root = str(Path(__file__).parents[3])
        launch = f"import sys; sys.path.append({package_root!r}); "
        launch += f"from {__package__}.worker import main; main()"
        one_thread = dict.fromkeys(
            ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"
        )
        worker = subprocess.Popen(
            [sys.executable, "-P", "-c", launch],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | one_thread,
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
        self._all.append(worker)
        assert worker.stdin is not None
        worker.stdin.write(self._greeting)
        return worker

    def _run_one(self, job: Job) -> Result:
        worker = self._idle.get()
        try:
            for _ in range(ATTEMPTS):
                assert worker.stdin is not None and worker.stdout is not None
                try:
                    pickle.dump(job, worker.stdin)
                    worker.stdin.flush()
                    return unwrap(pickle.load(worker.stdout))
                except (OSError, EOFError, pickle.UnpicklingError):
                    if self._closed:
                        raise
                    note("A worker died. Its episode is run again on a new one.")
                    _stop(worker)
                    worker = self._spawn()
            raise DistillError(
                f"{self._name} killed {ATTEMPTS} workers in a row at reset seed {job.seed}."
            )
        finally:
            self._idle.put(worker)

    def run(self, jobs: Sequence[Job]) -> list[Result]:
        return list(self._threads.map(self._run_one, jobs))

    def close(self) -> None:
        self._closed = True
        for worker in self._all:
            worker.kill()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._all:
            _stop(worker)


def _stop(worker: subprocess.Popen[bytes]) -> None:
    worker.kill()
    with suppress(OSError), worker:  # leaving the block closes its pipes and waits for it
        pass
