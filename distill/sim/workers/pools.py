"""Where a search's episodes run: in this process, or on local workers.

Results come back in the order of the jobs, and a job's result does not depend on where it ran.
"""

import queue
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from distill.core.errors import DistillError
from distill.core.progress import note
from distill.sim.gym_source import GymSource
from distill.sim.workers.episodes import Job, Result, Runner
from distill.sim.workers.process import ATTEMPTS, Died, Worker, recipe


class Pool(Protocol):
    def run(self, jobs: Sequence[Job]) -> list[Result]: ...

    def close(self) -> None: ...


class InProcess:
    def __init__(self, source: GymSource) -> None:
        self._runner = Runner(source)

    def run(self, jobs: Sequence[Job]) -> list[Result]:
        return [self._runner.run(job) for job in jobs]

    def close(self) -> None:
        pass


class Processes:
    def __init__(self, source: GymSource, count: int) -> None:
        self._recipe, self._name, self._closed = recipe(Runner, source), source.name, False
        self._all: list[Worker] = []
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(count)
        for _ in range(count):
            self._idle.put(self._spawn())

    def _spawn(self) -> Worker:
        self._all.append(worker := Worker(self._recipe))
        return worker

    def _run_one(self, job: Job) -> Result:
        worker = self._idle.get()
        try:
            for _ in range(ATTEMPTS):
                try:
                    worker.send(job)
                    return worker.receive()
                except Died:
                    if self._closed:
                        raise
                    note("A worker died. Its episode is run again on a new one.")
                    worker.close()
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
            worker.close()
