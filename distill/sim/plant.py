"""A plant, parsed once. The torch step, the kernels and the proofs all read this."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from distill.core import seeds as randomness
from distill.core.spaces import Interface
from distill.sim.expressions import NUMPY, Node, Operations, evaluate
from distill.sim.intervals import INTERVALS

# The safe box includes its edge. A state counts as on the edge up to this share of `scale`.
EDGE = 1e-10
MAX_UNSAFE_COST = 1e15


@dataclass(frozen=True, eq=False)
class Plant:
    """One step is `x' = transition · (x, u, 1) + nonlinear(x, u) + noise`, with u clipped.

    The Euler step is already folded into all three parts.
    """

    interface: Interface
    description: str
    source: str  # the text of its file
    transition: np.ndarray  # [n, n + m + 1]
    nonlinear: dict[int, Node]  # by state
    disturbance: np.ndarray  # [n], the bound on the noise
    initial: np.ndarray  # [2, n], low and high
    safe: np.ndarray  # [2, n]
    cost: Node
    stated_unsafe_cost: float | None = None
    path: str | None = None  # of its file, absolute

    @property
    def name(self) -> str:
        return self.interface.name

    @property
    def linear(self) -> bool:
        return not self.nonlinear

    @property
    def disturbed(self) -> np.ndarray:
        """The indices of the states that noise acts on."""
        return np.flatnonzero(self.disturbance)

    @cached_property
    def scale(self) -> np.ndarray:
        """The unit of each state's safety margin [n].

        It is half the safe box, or for a one-sided box the room from the middle start to the bound.
        """
        room = np.abs(self.safe - self.initial.mean(0))
        half = np.diff(self.safe, axis=0)[0] / 2
        scale = np.where(np.isfinite(half), half, room.min(0))
        return np.where(np.isfinite(scale) & (scale > 0), scale, 1.0)

    @cached_property
    def padded_safe(self) -> np.ndarray:
        """The safe box [2, n] with room for rounding at its edge."""
        return self.safe + EDGE * self.scale * np.array([[-1], [1]])

    def contains(self, states: np.ndarray) -> np.ndarray:
        low, high = self.padded_safe
        return ((states >= low) & (states <= high) & np.isfinite(states)).all(-1)

    def broken_bound(self, state: np.ndarray) -> str:
        """The bound that `state` is furthest past, such as `angle <= 0.5`."""
        names = self.interface.state_names
        if not np.isfinite(state).all():
            return f"{names[np.argmin(np.isfinite(state))]} is finite"
        excess = np.stack([self.safe[0] - state, state - self.safe[1]]) / self.scale
        side, index = np.unravel_index(excess.argmax(), excess.shape)
        return f"{names[index]} {('>=', '<=')[side]} {self.safe[side, index]:.10g}"

    def starts(self, seeds: np.ndarray) -> np.ndarray:
        """The starting state [B, n] of each reset seed."""
        return self.within_initial(randomness.uniform(seeds, randomness.START, 0, len(self.scale)))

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
        """The noise [*steps.shape, B, len(disturbed)] that each reset seed meets."""
        unit = randomness.uniform(seeds, randomness.DISTURBANCE, steps, len(self.disturbed))
        return unit * self.disturbance[self.disturbed]

    def add_nonlinear(self, affine: Any, variables: Sequence[Any], operations: Operations) -> Any:
        """Complete a step in place: `affine` is [..., n], and each variable is [...]."""
        for index, node in self.nonlinear.items():
            affine[..., index] += evaluate(node, variables, operations)
        return affine

    def advance(self, state: np.ndarray, action: np.ndarray) -> np.ndarray:
        """The next state [..., n] without noise, for an action that is already clipped."""
        both = np.concatenate([state, action], axis=-1)
        with np.errstate(all="ignore"):
            affine = both @ self.transition[:, :-1].T + self.transition[:, -1]
            return self.add_nonlinear(affine, list(np.moveaxis(both, -1, 0)), NUMPY)

    def unsafe_cost(self, horizon: int) -> float:
        """The cost of leaving the safe box: by default, more than a safe episode can cost."""
        if self.stated_unsafe_cost is not None:
            return self.stated_unsafe_cost
        with np.errstate(all="ignore"):
            low, high = evaluate(self.cost, self._reach(horizon), INTERVALS)
            bound = horizon * (max(high, 0) - min(low, 0)) + 1
        return float(bound) if bound < MAX_UNSAFE_COST else MAX_UNSAFE_COST

    def _reach(self, horizon: int) -> list[tuple[float, float]]:
        """Bounds on every state and action of an episode that stays safe."""
        actions = self.interface.actions
        limits = np.stack([actions.low, actions.high])
        box = hull = self.initial
        if np.isfinite(self.safe).all() or not actions.bounded or horizon > 10_000:
            hull, horizon = self.safe, 0
        gains = self.transition[:, :-1]
        for _ in range(horizon):
            both = np.clip(np.hstack([box, limits]), -1e150, 1e150)
            centre = gains @ both.mean(0) + self.transition[:, -1]
            radius = np.abs(gains) @ (both[1] - both[0]) / 2 + self.disturbance
            box = np.stack([centre - radius, centre + radius])
            for index, node in self.nonlinear.items():
                box[:, index] += evaluate(node, both.T.tolist(), INTERVALS)
            box = np.clip(np.where(np.isnan(box), [[-math.inf], [math.inf]], box), *self.safe)
            hull = np.stack([np.minimum(hull[0], box[0]), np.maximum(hull[1], box[1])])
        return [(low, high) for low, high in np.hstack([hull, limits]).T.tolist()]
