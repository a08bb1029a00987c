"""The batched environment interface, and its implementation for plants."""

from abc import ABC, abstractmethod
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distill.core.spaces import Interface
from distill.plants.courses import Course
from distill.plants.plant import Plant
from distill.sim.runs import Run


class Step(NamedTuple):
    observation: Tensor  # [B, n]
    reward: Tensor  # [B]
    terminated: Tensor  # [B]
    truncated: Tensor  # [B]
    success: np.ndarray | None = None  # [B], Gymnasium's `is_success`; NaN where it is not told


class Environment(ABC):
    """A batch of episodes in float64. It never resets by itself.

    It steps on the CPU, and its policy runs there too, since crossing to a GPU at every step would
    take longer than a network does.
    """

    interface: Interface
    device = torch.device("cpu")
    batch = 4096  # the most episodes that one reset takes
    threads: int | None = None  # how many torch may use while episodes run, where that is limited
    steps_taken = 0
    run: Run | None = None  # a plant's own states and their monitor

    @abstractmethod
    def reset(self, seeds: np.ndarray, horizon: int, states: np.ndarray | None = None) -> Tensor:
        """Start one episode per reset seed, from `states` where given. Return observations."""

    @abstractmethod
    def step(self, outputs: Tensor, gain: float = 1.0, disturbance: Course | None = None) -> Step:
        """Apply policy outputs [B, m]: clipped and then scaled by `gain`, or their argmax.

        A plant takes `disturbance` in place of its random one.
        """

    @abstractmethod
    def keep(self, rows: Tensor) -> None:
        """Drop all but those episodes from the batch."""

    def close(self) -> None:  # noqa: B027
        """Stop any worker processes."""


class PlantEnvironment(Environment):
    run: Run

    def __init__(self, plant: Plant) -> None:
        self.interface, self._plant = plant.interface, plant
        self._unsafe_cost = cache(plant.unsafe_cost)

    def reset(self, seeds: np.ndarray, horizon: int, states: np.ndarray | None = None) -> Tensor:
        self._seeds, self._horizon = seeds, horizon
        self.run = Run(self._plant, self._plant.starts(seeds) if states is None else states)
        return on_cpu(self.run.observation)

    def _disturbance(self, course: Course | None) -> np.ndarray | None:
        if not len(self._plant.disturbed):
            return None
        if course is None:
            return self._plant.noise(self._seeds, self.run.steps)
        chosen = course(np.array([self.run.steps])) * self._plant.noise_bound
        return chosen.repeat(len(self._seeds), axis=0)

    def step(self, outputs: Tensor, gain: float = 1.0, disturbance: Course | None = None) -> Step:
        run, charged = self.run, self.run.monitor.failures
        with np.errstate(all="ignore"):
            action = gain * self.interface.actions.clip(outputs.numpy())
        run.advance(action, self._disturbance(disturbance))
        reward = on_cpu(run.rewards(action, charged, self._unsafe_cost(self._horizon)))
        self.steps_taken += len(action)
        left = on_cpu(run.monitor.ended, torch.bool)
        over = torch.full_like(left, run.steps >= self._horizon)
        return Step(on_cpu(run.observation), reward, left, over)

    def keep(self, rows: Tensor) -> None:
        self._seeds = self._seeds[rows.numpy()]
        self.run.keep(rows.numpy())


def on_cpu(values: np.ndarray, dtype: torch.dtype = torch.float64) -> Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu")
