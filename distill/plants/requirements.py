"""What a plant's states must do."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from distill.core.operations import NUMPY, Array, Operations
from distill.plants.conditions import Clause
from distill.plants.expressions import Node
from distill.plants.formulas import Definitions

_ROUNDING = 1e-10  # the share of a bound's own scale by which a state may pass it
_FAR = 100  # a bound this many times further than what matters does not set a state's unit


def is_met(margin: Array) -> Array:
    """A margin of NaN, which a state that is not finite has, is not."""
    return margin >= 0


def _slack(room: np.ndarray, size: np.ndarray) -> np.ndarray:
    """For a bound of that size, which is that far from the start."""
    return (
        _ROUNDING * np.minimum(np.where(room > 0, room, np.inf), np.maximum(size, 1)) + 1e-14 * size
    )


class Window(NamedTuple):
    """When a requirement applies, in steps: at every instant, or else at `some` sample.

    An `acting` one is about actions, so it takes in the one that is chosen at its last sample.
    """

    first: float = 0.0
    last: float = math.inf
    some: bool = False
    acting: bool = False

    def within(self, step: int) -> tuple[float, float] | None:
        """Its part of the period that starts at that step, as shares of the period.

        A sample belongs to the period that ends there, and the start to the first period.
        """
        if (
            self.first > step + 1
            or self.last < step
            or (step and self.last == step and not self.acting)
        ):
            return None
        return max(self.first - step, 0), min(self.last - step, 1)


class Requirement(ABC):
    """Some clauses that must all hold within a window."""

    window = Window()

    @abstractmethod
    def margins(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """For each clause [..., K]: at least zero where it holds, and about 1 far from failing."""

    @abstractmethod
    def clause_name(self, index: int) -> str:
        """What is broken where that clause fails."""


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
        slack = _slack(room, size)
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

    def holds(self, state: Array, operations: Operations = NUMPY) -> Array:
        with np.errstate(all="ignore"):
            return is_met(self.margin(state, operations))

    @cached_property
    def _clauses(self) -> tuple[np.ndarray, ...]:
        """The side (0 is low) and the state of each face that there is."""
        return np.nonzero(np.isfinite(self.bounds))

    @cached_property
    def _edges(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each face is, and its unit with the sign that points inward."""
        side, index = self._clauses
        return self.faces()[side, index], np.where(side, -self.unit[index], self.unit[index])

    def margins(self, states: np.ndarray, actions: np.ndarray | None = None) -> np.ndarray:
        edge, unit = self._edges
        return (states.take(self._clauses[1], -1) - edge) / unit

    def clause_name(self, index: int) -> str:
        side, state = (column[index] for column in self._clauses)
        return f"{self.names[state]} {('>=', '<=')[side]} {self.bounds[side, state]:.10g}"

    def broken(self, state: np.ndarray) -> str:
        """What a failing state [n] breaks, such as `angle <= 0.5`."""
        if not np.isfinite(state).all():
            return f"{self.names[np.argmin(np.isfinite(state))]} is finite"
        with np.errstate(all="ignore"):
            return self.clause_name(int(self.margins(state).argmin()))


@dataclass(frozen=True, eq=False)
class Condition(Requirement):
    """An entry of `[[requirements]]`. A clause's margin is its own over its `unit`, plus slack."""

    text: str  # with its window
    clauses: tuple[Node, ...]
    definitions: Definitions
    unit: np.ndarray  # [K]
    slack: np.ndarray  # [K], so that rounding cannot fail a state on the edge
    window: Window

    @classmethod
    def around(
        cls,
        starts: np.ndarray,
        text: str,
        clauses: list[Clause],
        definitions: Definitions,
        window: Window,
    ) -> "Condition":
        """A unit is the size of the clause's constants, or its margin at the `starts` if less.

        Those are [B, n + m], with their actions. The slack follows the safe box's rule.
        """
        nodes, (sizes, bounds) = (
            tuple(c.margin for c in clauses),
            np.transpose([c[1:] for c in clauses]),
        )
        values = definitions.values(list(starts.T))
        with np.errstate(all="ignore"):
            seen = np.array([np.fmax.reduce(np.abs(node.compute(values)), None) for node in nodes])
        unit = np.minimum(sizes, np.where(seen > bounds / _FAR**2, seen, np.inf))
        unit = np.where(np.isfinite(unit), unit, 1)
        return cls(text, nodes, definitions, unit, _slack(seen, bounds) / unit, window)

    def clause_margins(self, values: Any, operations: Operations = NUMPY) -> list[Any]:
        """Given `Definitions.values`."""
        add, times, const = (operations[name] for name in ("add", "mul", "const"))
        return [
            add(times(node.compute(values, operations), const(1 / unit)), const(slack))
            for node, unit, slack in zip(self.clauses, self.unit, self.slack, strict=True)
        ]

    def margins(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        entries = NUMPY["entries"]
        with np.errstate(all="ignore"):
            each = self.clause_margins(self.definitions.values(entries(states) + entries(actions)))
        return np.stack([np.broadcast_to(margin, states.shape[:-1]) for margin in each], -1)

    def own_margin(self, margins: np.ndarray) -> np.ndarray:
        """From the clauses' [..., K], the margin [...] in the units that it is written in."""
        return ((margins - self.slack) * self.unit).min(-1)

    def clause_name(self, index: int) -> str:
        return self.text

    def reads(self) -> set[int]:
        return set().union(*map(self.definitions.reads, self.clauses))
