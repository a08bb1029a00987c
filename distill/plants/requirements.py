"""What a plant's states must do."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from distill.core.operations import NUMPY, Array, Operations

EDGE = 1e-10  # a margin down to minus this is rounding, and counts as on the edge


def is_met(margin: Array) -> Array:
    """A margin of NaN, which a state that is not finite has, is not."""
    return margin >= -EDGE


class Requirement(ABC):
    """A condition on the state, which applies after every step."""

    @abstractmethod
    def margin(self, state: Any, operations: Operations = NUMPY) -> Any:
        """At least zero where it holds, and larger the further it is from failing."""

    @abstractmethod
    def broken(self, state: np.ndarray) -> str:
        """What a failing state [n] breaks, such as `angle <= 0.5`."""

    def holds(self, state: Array, operations: Operations = NUMPY) -> Array:
        with np.errstate(all="ignore"):
            return is_met(self.margin(state, operations))


@dataclass(frozen=True, eq=False)
class SafeBox(Requirement):
    """low ≤ x ≤ high. The margin is the room to the nearest face, in each state's `unit`."""

    names: tuple[str, ...]
    low: np.ndarray
    high: np.ndarray
    unit: np.ndarray

    @classmethod
    def around(cls, start: np.ndarray, names: tuple[str, ...], bounds: np.ndarray) -> "SafeBox":
        """The unit is half the box, or where that has no end, the room from `start` to a bound."""
        half = (bounds[1] - bounds[0]) / 2
        unit = np.where(np.isfinite(half), half, np.abs(bounds - start).min(0))
        return cls(names, bounds[0], bounds[1], np.where(np.isfinite(unit) & (unit > 0), unit, 1.0))

    @property
    def bounds(self) -> np.ndarray:
        """Low and high, [2, n]."""
        return np.stack([self.low, self.high])

    @property
    def bounded(self) -> np.ndarray:
        """Which states [n] have a bound on at least one side."""
        return np.isfinite(self.bounds).any(0)

    def margin(self, state: Any, operations: Operations = NUMPY) -> Any:
        return operations["room"](state, self.low, self.high, self.unit)

    def face_margins(self, states: np.ndarray) -> np.ndarray:
        """The margins [..., 2n] to the low and then the high faces; -inf once not finite."""
        with np.errstate(all="ignore"):
            room = np.concatenate([states - self.low, self.high - states], -1)
        finite = np.isfinite(states).all(-1, keepdims=True)
        return np.where(finite, room / np.tile(self.unit, 2), -np.inf)

    def broken(self, state: np.ndarray) -> str:
        if not np.isfinite(state).all():
            return f"{self.names[np.argmin(np.isfinite(state))]} is finite"
        side, index = divmod(int(self.face_margins(state).argmin()), len(state))
        return f"{self.names[index]} {('>=', '<=')[side]} {self.bounds[side, index]:.10g}"
