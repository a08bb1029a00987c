"""The batched environment interface, and its implementations for plants."""

from abc import ABC, abstractmethod
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distill.core.errors import refuse_now
from distill.core.operations import like
from distill.core.seeds import DISTURBANCE, keys_of
from distill.core.spaces import Interface
from distill.plants.disturbances import Push
from distill.plants.plant import Plant
from distill.sim.runs import MAX_COST, Run, rewards
from distill.sim.tensors import torch_operations, uniform


class Step(NamedTuple):
    observation: Tensor  # [B, n]
    reward: Tensor  # [B]
    terminated: Tensor  # [B]
    truncated: Tensor  # [B]
    success: np.ndarray | None = None  # [B], Gymnasium's `is_success`; NaN where it is not told


class Environment(ABC):
    """A batch of episodes in float64. It never resets by itself.

    The defaults are for one that steps on the CPU. Its policy then runs there too, on any device,
    since crossing to a GPU at every step would take longer than a network does.
    """

    interface: Interface
    device = torch.device("cpu")
    batch = 4096  # the most episodes that one reset takes
    threads: int | None = None  # how many torch may use while episodes run, where that is limited
    stride = 1  # steps from one `look` to the next. Until then an ended episode stands still.
    steps_taken = 0
    run: Run | None = None  # a plant's own states and tally, where the observations do not tell all

    @abstractmethod
    def reset(self, seeds: np.ndarray, horizon: int, states: np.ndarray | None = None) -> Tensor:
        """Start one episode per reset seed, from `states` where given. Return observations."""

    @abstractmethod
    def step(self, outputs: Tensor, gain: float = 1.0, push: Push | None = None) -> Step:
        """Apply policy outputs [B, m]: clipped and then scaled by `gain`, or their argmax.

        A plant takes `push` in place of its random disturbance.
        """

    def refuse(self, condition: Tensor, message: str) -> None:
        """Raise an error where the condition holds, by the next `look` at the latest."""
        refuse_now(condition, message)

    def look(self, done: Tensor) -> np.ndarray:
        """Read which episodes [B] are done."""
        return done.numpy()

    @abstractmethod
    def keep(self, rows: Tensor) -> None:
        """Drop all but those episodes from the batch, just after a `look`."""

    def close(self) -> None:  # noqa: B027
        """Stop any worker processes."""


class PlantEnvironment(Environment):
    """For a plant that shows its states, and is only checked against its box at each sample.

    It stays on the device, and waits for it only to `look`.
    """

    stride = 32

    def __init__(self, plant: Plant, device: torch.device) -> None:
        self.interface, self.device = plant.interface, device
        self._plant, self._operations = plant, torch_operations(device)
        self._unsafe_cost = cache(plant.unsafe_cost)

    def reset(self, seeds: np.ndarray, horizon: int, states: np.ndarray | None = None) -> Tensor:
        self._horizon, self._time = horizon, 0
        states = self._plant.starts(seeds) if states is None else states
        self._state = torch.tensor(states, dtype=torch.float64, device=self.device)
        self._keys = torch.tensor(keys_of(seeds, DISTURBANCE), device=self.device)
        self._left = torch.zeros_like(self._keys, dtype=torch.bool)
        self._idle = torch.zeros_like(self._keys)  # steps since each left
        self._refusals: dict[str, Tensor] = {}
        return self._state

    def _noise(self, push: Push | None) -> Tensor:
        """It is made for a whole stride at once."""
        bound, times = self._plant.noise_bound, range(self._time, self._time + self.stride)
        if self._time % self.stride == 0:
            if push is None:
                shares = uniform(self._keys, times, len(bound))
            else:
                shares = self._state.new_tensor(push(np.array(times)))[:, None]
            self._coming = shares * like(shares, bound)
        return self._coming[self._time % self.stride]

    def step(self, outputs: Tensor, gain: float = 1.0, push: Push | None = None) -> Step:
        plant, operations, before = self._plant, self._operations, self._left
        noise = self._noise(push) if len(plant.disturbed) else None
        state, action = plant.step(self._state, outputs, gain, noise, operations)
        cost = plant.step_cost(state, action, operations).expand(len(action))
        inside = plant.safe.holds(state, operations) & ~before
        unknown = (cost.isnan() & inside).any()
        self.refuse(unknown, f"The cost of {plant.name} is NaN at a state in its safe box.")
        self._state = self._state.where(before[:, None], state)
        self._left, self._idle = ~(inside & (cost.abs() < torch.inf)), self._idle + before
        self._time += 1
        self.steps_taken += len(cost)
        cost = cost.nan_to_num(0, 0, 0).clamp(-MAX_COST, MAX_COST)
        cost = (cost + self._unsafe_cost(self._horizon)).where(self._left, cost)
        over = torch.full_like(before, self._time >= self._horizon)
        return Step(self._state, (-cost).masked_fill(before, 0), self._left, over)

    def refuse(self, condition: Tensor, message: str) -> None:
        self._refusals[message] = condition | self._refusals.get(message, condition)

    def look(self, done: Tensor) -> np.ndarray:
        extra = torch.stack([self._idle.sum(), *self._refusals.values()])
        read = torch.cat([done, extra]).cpu().numpy()
        idle, *conditions = read[len(done) :].tolist()
        self.steps_taken, self._idle = self.steps_taken - idle, torch.zeros_like(self._idle)
        for condition, message in zip(conditions, self._refusals, strict=True):
            refuse_now(condition, message)
        return read[: len(done)].astype(bool)

    def keep(self, rows: Tensor) -> None:
        self._state, self._keys = self._state[rows], self._keys[rows]
        self._left, self._idle = self._left[rows], self._idle[rows]


class WatchedEnvironment(Environment):
    """For any plant. It steps on the CPU, where each episode takes the substeps it needs."""

    run: Run

    def __init__(self, plant: Plant) -> None:
        self.interface, self._plant = plant.interface, plant
        self._unsafe_cost = cache(plant.unsafe_cost)

    def reset(self, seeds: np.ndarray, horizon: int, states: np.ndarray | None = None) -> Tensor:
        self._seeds, self._horizon = seeds, horizon
        self.run = Run(self._plant, self._plant.starts(seeds) if states is None else states)
        return on_cpu(self.run.observation)

    def _noise(self, push: Push | None) -> np.ndarray:
        if push is None:
            return self._plant.noise(self._seeds, self.run.steps)
        chosen = push(np.array([self.run.steps])) * self._plant.noise_bound
        return chosen.repeat(len(self._seeds), axis=0)

    def step(self, outputs: Tensor, gain: float = 1.0, push: Push | None = None) -> Step:
        run, charged = self.run, self.run.tally.failures
        action = run.advance(outputs.numpy(), gain, self._noise(push))
        reward = on_cpu(rewards(run, action, charged, self._unsafe_cost(self._horizon)))
        self.steps_taken += len(action)
        left = on_cpu(run.ended, torch.bool)
        over = torch.full_like(left, run.steps >= self._horizon)
        return Step(on_cpu(run.observation), reward, left, over)

    def keep(self, rows: Tensor) -> None:
        self._seeds = self._seeds[rows.numpy()]
        self.run.keep(rows.numpy())


def on_cpu(values: np.ndarray, dtype: torch.dtype = torch.float64) -> Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu")


def environment_of(plant: Plant, device: torch.device) -> Environment:
    if plant.timed or plant.observations:
        return WatchedEnvironment(plant)
    return PlantEnvironment(plant, device)
