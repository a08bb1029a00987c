"""Where a search's episodes run: in this process, or on local workers.

Results come back in the order of the jobs, and a job's result does not depend on where it ran.
"""

import queue
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from distill.sim.gym.source import GymSource
from distill.sim.gym.workers.jobs import Job, Result, Runner
from distill.sim.gym.workers.process import Worker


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
        self._workers = [Worker(Runner, source) for _ in range(count)]
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(count)
        for worker in self._workers:
            self._idle.put(worker)

    def _run_one(self, job: Job) -> Result:
        worker = self._idle.get()
        try:
            worker.send(job)
            return worker.receive(f" at reset seed {job.seed}")
        finally:
            self._idle.put(worker)

    def run(self, jobs: Sequence[Job]) -> list[Result]:
        return list(self._threads.map(self._run_one, jobs))

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.close()
