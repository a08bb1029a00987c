"""The episodes of a search on a Gymnasium task: where they run, and the budget they share."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np

from distill.core.errors import warn
from distill.laws.law import Law
from distill.sim.gym.workers.agreement import Disagreement, check_agreement
from distill.sim.gym.workers.cluster import RayPool
from distill.sim.gym.workers.jobs import Job, Result
from distill.sim.gym.workers.pools import InProcess, Pool, Processes
from distill.sim.gym.workers.process import default_workers
from distill.task.task import GymTask


class OutOfSteps(Exception):
    """A batch of episodes could overrun the budget, so it was not started."""


@dataclass
class Simulator:
    """A search keeps `best` up to date, so that an interruption finds it there."""

    task: GymTask
    pool: Pool
    budget: int
    best: Law
    highest: float = -np.inf  # of any episode's return
    shortest: int = 100  # steps to which an episode may be cut, which leave time for a gait to form

    @property
    def spent(self) -> int:
        return self.task.env.steps_taken

    @property
    def left(self) -> int:
        return self.budget - self.spent

    def shortened(self, share: float) -> int:
        """The steps of an episode that is cut to that share of the horizon."""
        return min(max(round(share * self.task.horizon), self.shortest), self.task.horizon)

    def run(
        self,
        laws: Law | Sequence[Law],
        seeds: np.ndarray,
        horizon: int,
        states: Sequence[np.ndarray | None] | None = None,
        keep_states: bool = False,
    ) -> list[Result]:
        """Run each of P laws from the same `seeds` [E], or from its own row of them [P, E]."""
        rows = np.broadcast_to(seeds, (len(laws), seeds.shape[-1]))
        outlasts = horizon > self.task.interface.horizon
        jobs = [
            Job(law.numpy(), int(seed), horizon, state, keep_states, outlasts)
            for law, row in zip(laws, rows, strict=True)
            for seed, state in zip(row, states or [None] * len(row), strict=True)
        ]
        if len(jobs) * horizon > self.left:
            raise OutOfSteps(f"could take {len(jobs) * horizon:,}, and {self.left:,} were left")
        results = self.pool.run(jobs)
        self.task.env.steps_taken += sum(result.length for result in results)
        self.highest = np.fmax.reduce(returns_of(results), initial=self.highest)
        return results


def returns_of(results: Sequence[Result]) -> np.ndarray:
    return np.array([result.total for result in results])


def mean_return(returns: Sequence[float] | np.ndarray) -> float:
    """Minus infinity where an episode diverged."""
    return float(np.nan_to_num(np.mean(returns), nan=-np.inf, neginf=-np.inf))


@contextmanager
def open_pool(task: GymTask, ray: str | None) -> Iterator[Pool]:
    task.env.close()  # its own workers would only sit idle
    source, workers = task.source, task.workers or default_workers()
    if workers == 1 and not ray:
        yield InProcess(source)
        return
    pool: Pool = RayPool(source, ray, task.workers) if ray else Processes(source, workers)
    with closing(pool):
        try:
            if source.scripted:
                check_agreement(pool, source, task.interface)
        except Disagreement as error:
            if ray:
                raise
            warn(f"Episodes run in one process. {error}")
            pool = InProcess(source)
        yield pool
