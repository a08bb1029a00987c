"""Copies of an environment that step together, for policies that stay in the main process."""

import time
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from distill.core.errors import DistillError, blame
from distill.sim.gym.driving import action_caster, start_episode, without_a_past
from distill.sim.gym.source import GymSource

_STEPS_PER_MAKE = 50  # roughly, on MuJoCo and on classic control alike


class Reset(NamedTuple):
    slots: np.ndarray  # which copies; every array of a request has one row for each
    seeds: np.ndarray
    states: np.ndarray | None
    horizon: int
    outlasts: bool = True  # whether that is longer than the environment's own


class Advance(NamedTuple):
    slots: np.ndarray
    actions: np.ndarray


Request = Reset | Advance
# Observations. After a step, also rewards, terminated, truncated and `is_success` or NaN.
Reply = tuple[np.ndarray, ...]


class Bank:
    def __init__(self, source: GymSource) -> None:
        self._source = source
        self.envs: list[gym.Env] = [source.make()]
        self._cast = action_caster(self.envs[0])
        self.seconds, self._steps = 0.0, 0  # spent in stepping so far

    def step_seconds(self) -> float:
        """What one copy's step takes. Before the first, it is guessed from making a second copy."""
        if self._steps:
            return self.seconds / self._steps
        began = time.perf_counter()
        self._grow(len(self.envs) + 1)
        return (time.perf_counter() - began) / _STEPS_PER_MAKE

    def run(self, request: Request) -> Reply:
        return self._reset(request) if isinstance(request, Reset) else self._advance(request)

    def _grow(self, count: int) -> None:
        self.envs += [self._source.make() for _ in range(count - len(self.envs))]
        if len({id(env.unwrapped) for env in self.envs}) < len(self.envs):
            raise DistillError(f"{self._source.name} must make a new environment at each call.")

    def _reset(self, request: Reset) -> Reply:
        slots, seeds, states, _, outlasts = request
        self._grow(len(slots))
        for slot in slots:
            self.envs[slot] = without_a_past(self.envs[slot], self._source)
        starts = zip(slots, seeds, [None] * len(slots) if states is None else states, strict=True)
        with blame(f"{self._source.name} failed in reset"):
            return (np.array([start_episode(self.envs[i], s, outlasts, x) for i, s, x in starts]),)

    def _advance(self, request: Advance) -> Reply:
        began, count = time.perf_counter(), len(request.slots)
        with blame(f"{self._source.name} failed in step"):
            pairs = zip(request.slots.tolist(), request.actions, strict=True)
            results = [self.envs[slot].step(self._cast(action)) for slot, action in pairs]
            observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
            reply = (
                np.array(observations, float).reshape(count, -1),
                np.array(rewards, float).reshape(count),
                np.array(terminated, bool).reshape(count),
                np.array(truncated, bool).reshape(count),
                np.array([_success(info) for info in infos]),
            )
        self.seconds += time.perf_counter() - began
        self._steps += count
        return reply


def _success(info: dict[str, Any] | None) -> float:
    told = info.get("is_success") if info else None
    return np.nan if told is None else float(np.all(told))
