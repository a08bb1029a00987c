"""The batched environment interface, and its implementation for plants."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distill.core.spaces import Interface
from distill.loops.open_loop import OpenLoop
from distill.plants.courses import Course
from distill.plants.plant import Plant
from distill.sim.runs import SeededRun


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
    run: SeededRun | None = None  # a plant's own states, its sensors and their monitor

    @abstractmethod
    def reset(
        self,
        seeds: np.ndarray,
        horizon: int,
        states: np.ndarray | None = None,
        courses: Sequence[Course] = (),
    ) -> Tensor:
        """Start one episode per reset seed, from `states` where given. Return observations.

        A plant's signals follow the `courses`, in place of their random ones.
        """

    @abstractmethod
    def step(self, outputs: Tensor, gain: float = 1.0) -> Step:
        """Apply policy outputs [B, m]: clipped and then scaled by `gain`, or their argmax."""

    @abstractmethod
    def keep(self, rows: Tensor) -> None:
        """Drop all but those episodes from the batch."""

    def close(self) -> None:  # noqa: B027
        """Stop any worker processes."""


class PlantEnvironment(Environment):
    run: SeededRun

    def __init__(self, plant: Plant) -> None:
        self.interface, self.loop = plant.interface, OpenLoop(plant)
        self._unsafe_cost = cache(plant.unsafe_cost)

    def reset(
        self,
        seeds: np.ndarray,
        horizon: int,
        states: np.ndarray | None = None,
        courses: Sequence[Course] = (),
    ) -> Tensor:
        self.run, self._horizon = SeededRun(self.loop, seeds, states, courses), horizon
        return on_cpu(self.run.observation)

    def step(self, outputs: Tensor, gain: float = 1.0) -> Step:
        run = self.run
        with np.errstate(all="ignore"):
            action = gain * self.interface.actions.clip(outputs.numpy())
        reward = on_cpu(run.step(action, self._unsafe_cost(self._horizon)))
        self.steps_taken += len(action)
        left = on_cpu(run.monitor.ended, torch.bool)
        over = torch.full_like(left, run.steps >= self._horizon)
        return Step(on_cpu(run.observation), reward, left, over)

    def keep(self, rows: Tensor) -> None:
        self.run.keep(rows.numpy())


def on_cpu(values: np.ndarray, dtype: torch.dtype = torch.float64) -> Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu")
