"""A plant, parsed once. Episodes, kernels and proofs all run this one description."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from distill.core import seeds as randomness
from distill.core.operations import NUMPY, Operations
from distill.core.spaces import Interface
from distill.plants.dynamics import Dynamics
from distill.plants.expressions import Node
from distill.plants.intervals import INTERVALS
from distill.plants.requirements import SafeBox

MAX_UNSAFE_COST = 1e15
_MAX_HULL_STEPS = 10_000


@dataclass(frozen=True, eq=False)
class Plant:
    """With a `dt`, `dynamics` is the rate of change, and without one it is the next state."""

    interface: Interface
    description: str
    text: str  # of its file
    dynamics: Dynamics  # as written
    initial: np.ndarray  # [2, n], low and high
    safe: SafeBox
    cost: Node
    stated_unsafe_cost: float | None = None
    path: str | None = None  # of its file, absolute

    @property
    def name(self) -> str:
        return self.interface.name

    @property
    def linear(self) -> bool:
        return not self.dynamics.nonlinear

    @property
    def disturbed(self) -> np.ndarray:
        return self.dynamics.disturbed

    @cached_property
    def transition(self) -> Dynamics:
        """From one sample to the next."""
        dt = self.interface.dt
        return self.dynamics.euler(dt) if dt else self.dynamics

    def step(
        self,
        state: Any,
        outputs: Any,
        gain: Any = 1.0,
        noise: Any = None,
        operations: Operations = NUMPY,
    ) -> tuple[Any, Any]:
        """The next state [..., n], and the action [..., m]: `outputs` clipped, times `gain`."""
        action = operations["scale"](gain, self.interface.actions.clip(outputs, operations))
        return self.transition(state, action, noise, operations), action

    def step_cost(self, state: Any, action: Any, operations: Operations = NUMPY) -> Any:
        """The cost of a step, from the state that it ends in. It may be one constant for all."""
        entries = operations["entries"]
        return self.cost.compute([*entries(state), *entries(action)], operations)

    def starts(self, seeds: np.ndarray) -> np.ndarray:
        """The starting state [B, n] of each reset seed."""
        return self.within_initial(
            randomness.uniform(seeds, randomness.START, 0, self.interface.states)
        )

    def within_initial(self, unit: np.ndarray) -> np.ndarray:
        """Map [-1, 1] onto the initial box, with its faces hit exactly."""
        low, high = self.initial
        return np.clip(low * (1 - unit) / 2 + high * (1 + unit) / 2, low, high)

    def corners(self, most: int, rng: np.random.Generator) -> np.ndarray:
        """Every corner of the initial box, or `most` random ones where it has more."""
        low, high = self.initial
        if 2 ** int((low < high).sum()) > most:
            return self.within_initial(rng.choice([-1.0, 1.0], (most, len(low))))
        return np.array(list(itertools.product(*map(np.unique, self.initial.T))))

    def noise(self, seeds: np.ndarray, steps: np.ndarray | int) -> np.ndarray:
        """The disturbance [*steps.shape, B, len(disturbed)] that each reset seed meets."""
        unit = randomness.uniform(seeds, randomness.DISTURBANCE, steps, len(self.disturbed))
        return unit * self.noise_bound

    @property
    def noise_bound(self) -> np.ndarray:
        """The most [len(disturbed)] that one step's disturbance adds."""
        return self.transition.disturbance[self.disturbed]

    def unsafe_cost(self, horizon: int) -> float:
        """The cost of leaving the safe box: by default, more than a safe episode can cost."""
        if self.stated_unsafe_cost is not None:
            return self.stated_unsafe_cost
        with np.errstate(all="ignore"):
            limits = self.interface.actions.limits
            low, high = self.step_cost(self._safe_hull(horizon), limits, INTERVALS)
            bound = horizon * (max(high, 0) - min(low, 0)) + 1
        return float(bound) if bound < MAX_UNSAFE_COST else MAX_UNSAFE_COST

    def _safe_hull(self, horizon: int) -> np.ndarray:
        """A box [2, n] around every state of an episode that stays safe."""
        actions, safe = self.interface.actions, self.safe.bounds
        if np.isfinite(safe).all() or not actions.bounded or horizon > _MAX_HULL_STEPS:
            return safe
        box = hull = self.initial
        noise = np.outer([-1, 1], self.noise_bound)
        for _ in range(horizon):
            box = self.transition(box, actions.limits, noise, INTERVALS).clip(*safe)
            hull = np.stack([np.minimum(hull[0], box[0]), np.maximum(hull[1], box[1])])
        return hull
