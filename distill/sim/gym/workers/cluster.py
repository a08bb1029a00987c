"""Episodes on a Ray cluster. Every node needs distill and the environment installed."""

import logging
import os
import socket
from collections.abc import Sequence
from typing import Any

from distill.core.errors import DistillError, blame, import_extra
from distill.sim.gym.source import GymSource
from distill.sim.gym.workers.jobs import Job, Result, Runner
from distill.sim.gym.workers.process import ATTEMPTS, recipe, unwrap
from distill.sim.gym.workers.worker import Host

LOST_AFTER = 60  # seconds


class RayPool:
    """One actor per CPU of the cluster, or `count` of them. They end with this process."""

    def __init__(self, source: GymSource, address: str, count: int | None) -> None:
        runner = recipe(Runner, source)
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        self._ray = ray = import_extra("ray", "ray", "--ray")
        self._ours = not ray.is_initialized()
        if self._ours:
            with blame(f"Cannot reach a Ray cluster at {address}"):
                _knock(address)
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        cpus = int(ray.available_resources().get("CPU", 0))
        if not cpus:
            self._actors = []
            self.close()
            raise DistillError(f"The Ray cluster at {address} has no free CPU.")
        self._cpus = ray.cluster_resources().get("CPU", 0)
        remote = ray.remote(num_cpus=1, max_restarts=-1, max_task_retries=ATTEMPTS)(Host)
        self._actors = [remote.remote(runner) for _ in range(min(count or cpus, cpus))]

    def run(self, jobs: Sequence[Job]) -> list[Result]:
        results: dict[int, Result] = {}
        waiting, idle = list(enumerate(jobs))[::-1], list(self._actors)
        running: dict[Any, tuple[int, Any]] = {}
        with blame("The Ray cluster failed"):
            while waiting or running:
                while waiting and idle:
                    (index, job), actor = waiting.pop(), idle.pop()
                    running[actor.answer.remote(job)] = index, actor
                done = self._next_done(list(running))
                index, actor = running.pop(done)
                results[index] = unwrap(self._ray.get(done))
                idle.append(actor)
        return [results[index] for index in range(len(jobs))]

    def _next_done(self, running: list[Any]) -> Any:
        """An actor whose node is lost waits for a free CPU, which a full cluster never has."""
        while not (done := self._ray.wait(running, timeout=LOST_AFTER)[0]):
            if self._ray.cluster_resources().get("CPU", 0) < self._cpus:
                raise DistillError(
                    f"The Ray cluster has lost a node, and no episode has ended in {LOST_AFTER} s. "
                    "Run the same command with --resume to go on with what is left."
                )
        return done[0]

    def close(self) -> None:
        for actor in self._actors:
            self._ray.kill(actor)
        if self._ours:
            self._ray.shutdown()


def _knock(address: str) -> None:
    """Ray itself retries a wrong address for many minutes."""
    if address != "auto":
        host, _, port = address.removeprefix("ray://").rpartition(":")
        if not host or not port.isdigit():
            raise ValueError("expected HOST:PORT, ray://HOST:PORT or auto")
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
