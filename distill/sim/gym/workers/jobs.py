"""The unit of work: one episode of one law."""

from typing import NamedTuple

import gymnasium as gym
import numpy as np

from distill.core.errors import blame
from distill.laws.law import Law
from distill.sim.gym.driving import action_caster, start_episode, without_a_past
from distill.sim.gym.source import GymSource


class Job(NamedTuple):
    """A law and a seed, which fix the whole episode wherever it runs."""

    law: Law
    seed: int
    horizon: int
    state: np.ndarray | None = None
    keep_states: bool = False
    outlasts: bool = True  # whether the horizon is longer than the environment's own


class Result(NamedTuple):
    total: float  # NaN where the environment diverged
    length: int
    terminated: bool
    moments: np.ndarray  # Σ z zᵀ over z = (observation, 1)
    states: np.ndarray | None


class Runner:
    def __init__(self, source: GymSource) -> None:
        self._env, self._source = source.make(), source
        self._states = gym.spaces.flatdim(self._env.observation_space)
        self._cast = action_caster(self._env)

    def run(self, job: Job) -> Result:
        self._env = env = without_a_past(self._env, self._source)
        cast, law, name = self._cast, job.law, self._source.name
        seen = np.ones((job.horizon, self._states + 1))
        total, length, terminated = 0.0, 0, False
        with blame(f"{name} failed at reset seed {job.seed}"), np.errstate(all="ignore"):
            observation = start_episode(env, job.seed, job.outlasts, job.state)
            for length, row in enumerate(seen[:, :-1], 1):  # noqa: B007
                row[:] = observation.flat if hasattr(observation, "flat") else observation
                observation, reward, terminated, truncated, _ = env.step(cast(law(row)))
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
