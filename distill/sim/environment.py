"""The batched environment interface, and its implementation for plants."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from distill.core.errors import DistillError
from distill.core.spaces import Interface
from distill.sim.expressions import UNARY, Operations, evaluate
from distill.sim.plant import Plant


class Step(NamedTuple):
    observation: Tensor  # [B, n]
    reward: Tensor  # [B]
    terminated: Tensor  # [B]
    truncated: Tensor  # [B]


class Environment(Protocol):
    """A batch of episodes in float64. It never resets by itself."""

    interface: Interface
    device: torch.device
    plant: Plant | None
    batch: int  # the most episodes that one reset takes
    steps_taken: int

    def reset(self, seeds: np.ndarray, horizon: int, states: np.ndarray | None = None) -> Tensor:
        """Start one episode per reset seed, from `states` where given. Return observations."""

    def step(self, outputs: Tensor, gain: float = 1.0) -> Step:
        """Apply policy outputs [B, m]: clipped and then scaled by `gain`, or their argmax."""

    def keep(self, mask: Tensor) -> None:
        """Drop the episodes where `mask` is false from the batch."""

    def close(self) -> None:
        """Stop any worker processes."""


def torch_operations(device: torch.device, dtype: torch.dtype) -> Operations:
    constants: dict[float, Tensor] = {}

    def constant(value: float) -> Tensor:
        if value not in constants:
            constants[value] = torch.tensor(value, dtype=dtype, device=device)
        return constants[value]

    operations: dict[str, Callable[..., Tensor]] = {
        "const": constant,
        "inv": torch.reciprocal,
        "min": torch.minimum,
        "max": torch.maximum,
    }
    return operations | {name: getattr(torch, name) for name in ("add", "mul", "pow", *UNARY)}


class TorchPlant:
    """A plant's step on tensors, with any leading axes. The kernels are checked against it."""

    def __init__(self, plant: Plant, device: torch.device, dtype: torch.dtype) -> None:
        def tensor(values: np.ndarray) -> Tensor:
            return torch.tensor(values, dtype=dtype, device=device)

        self.plant = plant
        self._operations = torch_operations(device, dtype)
        self._gains, self._offset = (
            tensor(plant.transition[:, :-1].T),
            tensor(plant.transition[:, -1]),
        )
        self._limits = tensor(plant.interface.actions.low), tensor(plant.interface.actions.high)
        self._disturbed = torch.as_tensor(plant.disturbed, device=device)
        self._safe, self._scale = tensor(plant.safe), tensor(plant.scale)

    def advance(
        self, state: Tensor, outputs: Tensor, gain: Tensor | float, noise: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the next state [..., n] and the applied action [..., m]."""
        action = gain * outputs.clamp(*self._limits)
        both = torch.cat([state, action], dim=-1)
        affine = both @ self._gains + self._offset
        state = self.plant.add_nonlinear(affine, both.unbind(-1), self._operations)
        if noise is not None:
            state[..., self._disturbed] += noise
        return state, action

    def step(
        self, state: Tensor, outputs: Tensor, gain: Tensor | float, noise: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the next state [..., n] and the step's cost [...]."""
        state, action = self.advance(state, outputs, gain, noise)
        cost = evaluate(self.plant.cost, state.unbind(-1) + action.unbind(-1), self._operations)
        return state, cost.expand(state.shape[:-1])

    def margins(self, state: Tensor) -> Tensor:
        """Scaled room to the low and then the high faces [..., 2n]; -inf once not finite."""
        room = torch.cat([state - self._safe[0], self._safe[1] - state], -1) / self._scale.repeat(2)
        return room.where(state.isfinite().all(-1, keepdim=True), -torch.inf)


class PlantEnvironment:
    def __init__(self, plant: Plant, device: torch.device) -> None:
        self.plant: Plant | None = plant
        self.interface, self.device = plant.interface, device
        self.batch, self.steps_taken = 4096, 0
        self._plant, self._torch = plant, TorchPlant(plant, device, torch.float64)
        self._box = self._tensor(np.clip(plant.padded_safe, -1e300, 1e300))
        self._unsafe_costs: dict[int, float] = {}

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=torch.float64, device=self.device)

    def reset(self, seeds: np.ndarray, horizon: int, states: np.ndarray | None = None) -> Tensor:
        self._seeds, self._horizon, self._time = seeds, horizon, 0
        if horizon not in self._unsafe_costs:
            self._unsafe_costs[horizon] = self._plant.unsafe_cost(horizon)
        self._state = self._tensor(self._plant.starts(seeds) if states is None else states)
        return self._state

    def step(self, outputs: Tensor, gain: float = 1.0) -> Step:
        plant, noise = self._plant, None
        if len(plant.disturbed):
            noise = self._tensor(plant.noise(self._seeds, self._time))
        self._state, cost = self._torch.step(self._state, outputs, gain, noise)
        self._time += 1
        self.steps_taken += len(cost)
        left = ~((self._state >= self._box[0]) & (self._state <= self._box[1])).all(-1)
        if not cost.isfinite().all():
            if (cost.isnan() & ~left).any():
                raise DistillError(f"The cost of {plant.name} is NaN at a state in its safe box.")
            left = left | ~cost.isfinite()
            cost = cost.nan_to_num(0, 0, 0)
        cost = cost.clamp(-1e100, 1e100)  # so that statistics of a diverging plant stay finite
        cost = cost.where(~left, cost + self._unsafe_costs[self._horizon])
        return Step(self._state, -cost, left, torch.full_like(left, self._time >= self._horizon))

    def keep(self, mask: Tensor) -> None:
        self._state, self._seeds = self._state[mask], self._seeds[mask.cpu().numpy()]

    def close(self) -> None:
        pass
