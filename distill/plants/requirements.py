"""What a plant's states must do."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from distill.core.operations import NUMPY, Array, Operations

_ROUNDING = 1e-10  # the share of a bound's own scale by which a state may pass it
_FAR = 100  # a bound this many times further than what matters does not set a state's unit


def is_met(margin: Array) -> Array:
    """A margin of NaN, which a state that is not finite has, is not."""
    return margin >= 0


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
    """low ≤ x ≤ high. The margin is the room to the nearest face, in each state's `unit`.

    Each face stands `slack` outside its bound, so that rounding cannot fail a state on the edge.
    """

    names: tuple[str, ...]
    low: np.ndarray
    high: np.ndarray
    unit: np.ndarray
    slack: np.ndarray  # [2, n]

    @classmethod
    def around(cls, initial: np.ndarray, names: tuple[str, ...], bounds: np.ndarray) -> "SafeBox":
        """A bound's slack follows from that bound and the start alone, never from the other bound.

        The unit is half the box. Where a side is far or absent, it is the room to the other.
        """
        room, size = np.abs(bounds - initial.mean(0)), np.abs(bounds)
        slack = (
            _ROUNDING * np.minimum(np.where(room > 0, room, np.inf), np.maximum(size, 1))
            + 1e-14 * size
        )
        half, near, start = (bounds[1] - bounds[0]) / 2, room.min(0), np.abs(initial).max(0)
        unit = np.where(half <= _FAR * near, half, near)
        unit = np.where(
            np.isfinite(unit) & (unit > 0), unit, np.where(half > 0, half, 1).clip(0, 1)
        )
        unit = np.minimum(unit, _FAR**2 * np.where(start > 0, start, 1))
        return cls(names, bounds[0], bounds[1], unit, np.nan_to_num(slack, posinf=0))

    def faces(self, share: float = 1.0) -> np.ndarray:
        """The bounds [2, n], widened by that share of their slack."""
        return self.bounds + np.array([[-share], [share]]) * self.slack

    @cached_property
    def _faces(self) -> tuple[np.ndarray, ...]:
        return tuple(self.faces())

    @property
    def bounds(self) -> np.ndarray:
        """Low and high, [2, n]."""
        return np.stack([self.low, self.high])

    @property
    def bounded(self) -> np.ndarray:
        """Which states [n] have a bound on at least one side."""
        return np.isfinite(self.bounds).any(0)

    def margin(self, state: Any, operations: Operations = NUMPY) -> Any:
        return operations["room"](state, *self._faces, self.unit)

    def face_margins(self, states: np.ndarray) -> np.ndarray:
        """The margins [..., 2n] to the low and then the high faces; -inf once not finite."""
        with np.errstate(all="ignore"):
            room = np.concatenate([states - self._faces[0], self._faces[1] - states], -1)
        finite = np.isfinite(states).all(-1, keepdims=True)
        return np.where(finite, room / np.tile(self.unit, 2), -np.inf)

    def broken(self, state: np.ndarray) -> str:
        if not np.isfinite(state).all():
            return f"{self.names[np.argmin(np.isfinite(state))]} is finite"
        side, index = divmod(int(self.face_margins(state).argmin()), len(state))
        return f"{self.names[index]} {('>=', '<=')[side]} {self.bounds[side, index]:.10g}"
