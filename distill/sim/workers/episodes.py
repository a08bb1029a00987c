"""The unit of work: one episode of one linear controller."""

from typing import NamedTuple

import numpy as np

from distill.core.errors import DistillError, blame
from distill.sim.gym_source import GymSource, action_caster, describe, start_episode


class Job(NamedTuple):
    """Parameters and a seed, which fix the whole episode wherever it runs."""

    matrix: np.ndarray
    seed: int
    horizon: int
    state: np.ndarray | None = None
    keep_states: bool = False


class Result(NamedTuple):
    total: float  # NaN where the environment diverged
    length: int
    terminated: bool
    moments: np.ndarray  # Σ z zᵀ over z = (observation, 1)
    states: np.ndarray | None


class Runner:
    def __init__(self, source: GymSource) -> None:
        self._env, self._name = source.make(), source.name
        self._actions = describe(self._env, source.name).actions
        self._cast = action_caster(self._env)

    def run(self, job: Job) -> Result:
        env, apply, cast, matrix = self._env, self._actions.apply, self._cast, job.matrix
        seen = np.ones((job.horizon, job.matrix.shape[1]))
        total, length, terminated = 0.0, 0, False
        with blame(f"{self._name} failed at reset seed {job.seed}"), np.errstate(all="ignore"):
            observation = start_episode(env, job.seed, job.horizon, job.state)
            for length, row in enumerate(seen, 1):  # noqa: B007
                row[:-1] = observation.flat if hasattr(observation, "flat") else observation
                observation, reward, terminated, truncated, _ = env.step(cast(apply(matrix @ row)))
                total += float(reward)
                if terminated or truncated or total != total:
                    break
            seen = seen[:length]
            # einsum keeps away from BLAS, whose rounding may depend on its number of threads.
            moments = np.einsum("ti,tj->ij", seen, seen)
        if not (np.isfinite(moments).all() and np.isfinite(total)):
            total, moments, seen = np.nan, np.zeros_like(moments), seen[:0]
        return Result(
            total, length, bool(terminated), moments, seen[:, :-1] if job.keep_states else None
        )

    def try_run(self, job: Job) -> Result | DistillError:
        """For Ray, which would wrap a raised error in its traceback."""
        try:
            return self.run(job)
        except DistillError as error:
            return DistillError(str(error))
