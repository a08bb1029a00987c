"""The batched environment interface, and its implementations for plants."""

from functools import cache
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from distill.core.errors import DistillError
from distill.core.spaces import Interface
from distill.plants.disturbances import Push
from distill.plants.plant import Plant
from distill.sim.runs import MAX_COST, Run, rewards
from distill.sim.tensors import torch_operations


class Step(NamedTuple):
    observation: Tensor  # [B, n]
    reward: Tensor  # [B]
    terminated: Tensor  # [B]
    truncated: Tensor  # [B]


class Environment(Protocol):
    """A batch of episodes in float64. It never resets by itself."""

    interface: Interface
    device: torch.device
    batch: int  # the most episodes that one reset takes
    threads: int | None  # how many torch may use while episodes run, where that is limited
    steps_taken: int
    run: Run | None  # a plant's own states and its tally, where the observations do not tell all

    def reset(self, seeds: np.ndarray, horizon: int, states: np.ndarray | None = None) -> Tensor:
        """Start one episode per reset seed, from `states` where given. Return observations."""

    def step(self, outputs: Tensor, gain: float = 1.0, push: Push | None = None) -> Step:
        """Apply policy outputs [B, m]: clipped and then scaled by `gain`, or their argmax.

        A plant takes `push` in place of its random disturbance.
        """

    def keep(self, mask: Tensor) -> None:
        """Drop the episodes where `mask` is false from the batch."""

    def close(self) -> None:
        """Stop any worker processes."""


class PlantEnvironment:
    """For a plant that shows its states, and is only checked against its box at each sample.

    It stays on the device.
    """

    run: Run | None = None

    def __init__(self, plant: Plant, device: torch.device) -> None:
        self.interface, self.device = plant.interface, device
        self.batch, self.steps_taken = 4096, 0
        self.threads: int | None = None
        self._plant, self._operations = plant, torch_operations(device)
        self._unsafe_cost = cache(plant.unsafe_cost)

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=torch.float64, device=self.device)

    def _noise(self, push: Push | None) -> np.ndarray:
        if push is None:
            return self._plant.noise(self._seeds, self._time)
        chosen = push(np.array([self._time])) * self._plant.noise_bound
        return chosen.repeat(len(self._seeds), axis=0)

    def reset(self, seeds: np.ndarray, horizon: int, states: np.ndarray | None = None) -> Tensor:
        self._seeds, self._horizon, self._time = seeds, horizon, 0
        self._state = self._tensor(self._plant.starts(seeds) if states is None else states)
        return self._state

    def step(self, outputs: Tensor, gain: float = 1.0, push: Push | None = None) -> Step:
        plant, operations = self._plant, self._operations
        noise = self._tensor(self._noise(push)) if len(plant.disturbed) else None
        self._state, action = plant.step(self._state, outputs, gain, noise, operations)
        cost = plant.step_cost(self._state, action, operations).expand(len(action))
        left = ~plant.safe.holds(self._state, operations)
        self._time += 1
        self.steps_taken += len(cost)
        if not cost.isfinite().all():
            if (cost.isnan() & ~left).any():
                raise DistillError(f"The cost of {plant.name} is NaN at a state in its safe box.")
            left = left | ~cost.isfinite()
            cost = cost.nan_to_num(0, 0, 0)
        cost = cost.clamp(-MAX_COST, MAX_COST)
        cost = cost.where(~left, cost + self._unsafe_cost(self._horizon))
        return Step(self._state, -cost, left, torch.full_like(left, self._time >= self._horizon))

    def keep(self, mask: Tensor) -> None:
        self._state, self._seeds = self._state[mask], self._seeds[mask.cpu().numpy()]

    def close(self) -> None:
        pass


class WatchedEnvironment(PlantEnvironment):
    """For any plant. It steps on the CPU, where each episode takes the substeps it needs."""

    run: Run

    def reset(self, seeds: np.ndarray, horizon: int, states: np.ndarray | None = None) -> Tensor:
        self._seeds, self._horizon, self._time = seeds, horizon, 0
        self.run = Run(self._plant, self._plant.starts(seeds) if states is None else states)
        return self._tensor(self.run.observation)

    def step(self, outputs: Tensor, gain: float = 1.0, push: Push | None = None) -> Step:
        run, charged = self.run, self.run.tally.failures
        action = run.advance(outputs.cpu().numpy(), gain, self._noise(push))
        reward = self._tensor(rewards(run, action, charged, self._unsafe_cost(self._horizon)))
        self._time += 1
        self.steps_taken += len(action)
        left = torch.tensor(run.ended, device=self.device)
        over = torch.full_like(left, self._time >= self._horizon)
        return Step(self._tensor(run.observation), reward, left, over)

    def keep(self, mask: Tensor) -> None:
        rows = mask.cpu().numpy()
        self._seeds = self._seeds[rows]
        self.run.keep(rows)


def environment_of(plant: Plant, device: torch.device) -> PlantEnvironment:
    kind = WatchedEnvironment if plant.timed or plant.observations else PlantEnvironment
    return kind(plant, device)
