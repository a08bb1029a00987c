"""The episodes of a search on a Gymnasium task: where they run, and the budget they share."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from distill.analysis.task import Task
from distill.core.errors import DistillError, warn
from distill.core.schema import Schema
from distill.sim.gym_source import GymSource
from distill.sim.workers.agreement import Disagreement, check_agreement
from distill.sim.workers.cluster import RayPool
from distill.sim.workers.episodes import Job, Result
from distill.sim.workers.journal import Journal
from distill.sim.workers.pools import InProcess, Pool, Processes
from distill.sim.workers.process import default_workers

DEFAULT_BUDGET = 1_000_000


class Compute(Schema):
    """How a long search runs. None of this changes a result."""

    ray: str | None = None
    resume: bool = False


class OutOfSteps(Exception):
    """A batch of episodes could overrun the budget, so it was not started."""

    def __init__(self, needed: int) -> None:
        super().__init__(needed)
        self.needed = needed


class Simulator:
    def __init__(self, task: Task, pool: Pool, budget: int) -> None:
        self._env, self._pool, self.budget = task.env, pool, budget

    @property
    def spent(self) -> int:
        return self._env.steps_taken

    @property
    def left(self) -> int:
        return self.budget - self.spent

    def run(
        self,
        matrices: Tensor,
        seeds: np.ndarray,
        horizon: int,
        states: Sequence[np.ndarray | None] | None = None,
        keep_states: bool = False,
    ) -> list[Result]:
        """Run each of `matrices` [P, m, n + 1] from its own row of `seeds` [P, E]."""
        starts = states or [None] * seeds.shape[1]
        jobs = [
            Job(matrix, int(seed), horizon, state, keep_states)
            for matrix, row in zip(matrices.cpu().numpy(), seeds, strict=True)
            for seed, state in zip(row, starts, strict=True)
        ]
        if len(jobs) * horizon > self.left:
            raise OutOfSteps(len(jobs) * horizon)
        results = self._pool.run(jobs)
        self._env.steps_taken += sum(result.length for result in results)
        return results


def warn_of_no_search(simulator: Simulator, stop: OutOfSteps) -> None:
    warn(
        f"The budget of {simulator.budget:,} steps was too small to search on return: the next "
        f"episodes could take {stop.needed:,}, and {simulator.left:,} were left. Raise --budget, "
        "or lower --population or --horizon."
    )


def journal_path(output: Path) -> Path:
    return output.with_name(output.name + ".resume")


@contextmanager
def open_simulator(
    task: Task, compute: Compute, budget: int | None, output: Path | None, identity: dict[str, Any]
) -> Iterator[Simulator]:
    task.env.close()  # its own workers would only sit idle
    with ExitStack() as stack:
        pool = _open_pool(task, compute, stack)
        if output is not None:
            described = json.dumps(identity, sort_keys=True, default=str)
            pool = stack.enter_context(closing(Journal(pool, journal_path(output), described)))
        yield Simulator(task, pool, budget or DEFAULT_BUDGET)


def _open_pool(task: Task, compute: Compute, stack: ExitStack) -> Pool:
    source, workers = task.source, task.workers or default_workers()
    assert isinstance(source, GymSource)
    if workers == 1 and not compute.ray:
        return InProcess(source)
    pool = RayPool(source, compute.ray, task.workers) if compute.ray else Processes(source, workers)
    stack.callback(pool.close)
    try:
        if source.scripted:
            check_agreement(pool, source, task.interface)
    except Disagreement as error:
        if compute.ray:
            raise
        warn(f"Episodes run in one process. {error}")
        return InProcess(source)
    return pool


def check_compute(compute: Compute, output: Path | None, long_run: bool) -> None:
    """Never write over an unfinished run, and never resume one unasked."""
    if not long_run:
        if compute.ray or compute.resume:
            flag = "--ray" if compute.ray else "--resume"
            warn(f"{flag} has no effect here. It is for goal return on Gymnasium tasks.")
    elif output is None:
        if compute.resume:
            raise DistillError("resume needs the output file of the run to go on with.")
    elif journal_path(output).exists() and not compute.resume:
        raise DistillError(
            f"{journal_path(output)} holds an unfinished run. "
            "Go on with it by adding --resume, or delete it to start again."
        )
    elif compute.resume and not journal_path(output).exists():
        warn(f"There is no {journal_path(output)} to resume, so the run starts from the beginning.")
