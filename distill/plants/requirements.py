"""What a plant's states must do, and the moments at which that is checked."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from distill.core.operations import NUMPY, Array, Operations
from distill.plants.conditions import Clause
from distill.plants.expressions import Node, const, var
from distill.plants.formulas import Definitions

# A simulation lets a state pass a bound by this share of the bound, which is its own rounding.
# Proofs allow nothing.
_ROUNDING = 2.0**-44
_FAR = 100  # a bound this many times further than what matters does not set a state's unit


def is_met(margin: Array) -> Array:
    """NaN counts as broken."""
    return margin >= 0


class Window(NamedTuple):
    """When a requirement applies, in steps: throughout, or else at `some` sample.

    An `acting` one reads the actions or a disturbance, which jump at a sample.
    """

    first: float = 0.0
    last: float = math.inf
    some: bool = False
    acting: bool = False


class Schedule(NamedTuple):
    """The moments at which a window is checked. Episodes, kernels and proofs all go by this.

    A period opens with a sample, at which a new action is chosen. That action is held up to and
    including the next sample. Times are in steps, and each span includes both of its ends.
    """

    openings: tuple[float, float] | None  # the samples that are checked with their new action
    held: tuple[float, float] | None  # the times that are checked with the action being held
    dense: bool  # whether those are all instants, or only the samples
    some: bool  # whether one of all these moments is enough

    @classmethod
    def of(cls, window: Window, continuous: bool) -> "Schedule":
        first, last, some, acting = window
        start = (0.0, 0.0) if first == 0 else None
        openings = (math.ceil(first), float(np.floor(last))) if acting else start
        held = None if acting and not continuous else (first, last)
        return cls(openings, held, continuous and not some, some)

    def opens(self, step: int) -> bool:
        """Whether the opening of that period is checked."""
        return self.openings is not None and self.openings[0] <= step <= self.openings[1]

    def part(self, step: int) -> tuple[float, float] | None:
        """What is checked of that period after its opening, as shares of the period."""
        if self.held is None or self.held[0] > step + 1 or self.held[1] <= step:
            return None
        first, last = self.held
        return (max(first - step, 0), min(last - step, 1)) if self.dense else (1, 1)

    @property
    def first(self) -> float:
        return min(span[0] for span in (self.openings, self.held) if span)

    @property
    def periods(self) -> float:
        """How many it takes to reach its last moment. Infinite if there is none."""
        last_opening = self.openings[1] if self.openings else 0
        return max(last_opening + 1, float(np.ceil(self.held[1])) if self.held else 0)


class Requirement(ABC):
    """Some clauses that must all hold within a window.

    Each of the K `clauses` is at least zero where it holds. Simulations divide it by its
    `clause_units` [K], so that it is about 1 far from failing, and add its `clause_slack` [K].
    """

    window = Window()
    clauses: tuple[Node, ...]
    clause_units: np.ndarray
    clause_slack: np.ndarray

    def clause_margins(self, values: Any, operations: Operations = NUMPY) -> list[Any]:
        """Given `Plant.values`."""
        add, times, fixed = (operations[name] for name in ("add", "mul", "const"))
        each = zip(self.clauses, self.clause_units, self.clause_slack, strict=True)
        return [
            add(times(node.compute(values, operations), fixed(1 / unit)), fixed(slack))
            for node, unit, slack in each
        ]

    @abstractmethod
    def margins(self, states: np.ndarray, held: np.ndarray) -> np.ndarray:
        """The `clause_margins` [..., K] of arrays."""

    @abstractmethod
    def clause_name(self, index: int) -> str:
        """What is broken where that clause fails."""


@dataclass(frozen=True, eq=False)
class SafeBox(Requirement):
    """low ≤ x ≤ high. Each face that is finite is a clause, measured in its state's `unit` [n]."""

    names: tuple[str, ...]
    low: np.ndarray
    high: np.ndarray
    unit: np.ndarray
    clauses: tuple[Node, ...]
    clause_units: np.ndarray
    clause_slack: np.ndarray

    @classmethod
    def around(cls, initial: np.ndarray, names: tuple[str, ...], bounds: np.ndarray) -> "SafeBox":
        """The unit is half the box. Where a side is far or absent, it is the room to the other."""
        half, start = (bounds[1] - bounds[0]) / 2, np.abs(initial).max(0)
        near = np.abs(bounds - initial.mean(0)).min(0)
        unit = np.ones(len(names))
        for better in (start, half, np.where(half <= _FAR * near, half, near)):
            unit = np.where(np.isfinite(better) & (better > 0), better, unit)
        unit = np.where(start > 0, np.minimum(unit, _FAR**2 * start), unit)
        sides, states = np.nonzero(np.isfinite(bounds))
        faces = bounds[sides, states]
        clauses = tuple(
            Node("add", (Node("mul", (const(inward), var(state))), const(-inward * face)))
            for inward, state, face in zip(
                (1 - 2 * sides).tolist(), states.tolist(), faces.tolist(), strict=True
            )
        )
        slack = _ROUNDING * np.abs(faces) / unit[states]
        return cls(names, bounds[0], bounds[1], unit, clauses, unit[states], slack)

    @property
    def bounds(self) -> np.ndarray:
        """Low and high, [2, n]."""
        return np.stack([self.low, self.high])

    @property
    def bounded(self) -> np.ndarray:
        """Which states [n] have a bound on at least one side."""
        return np.isfinite(self.bounds).any(0)

    @cached_property
    def faces(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each clause [K]: its state, its bound, and the sign that points inward."""
        sides, states = np.nonzero(np.isfinite(self.bounds))
        return states, self.bounds[sides, states], 1.0 - 2 * sides

    @cached_property
    def _tolerated(self) -> tuple[np.ndarray, np.ndarray]:
        return self.low - _ROUNDING * np.abs(self.low), self.high + _ROUNDING * np.abs(self.high)

    def margin(self, state: Any, operations: Operations = NUMPY) -> Any:
        """The least of its `margins`."""
        return operations["room"](state, *self._tolerated, self.unit)

    def holds(self, state: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.asarray(is_met(self.margin(state)))

    def margins(self, states: np.ndarray, held: np.ndarray | None = None) -> np.ndarray:
        index, bound, inward = self.faces
        return (states.take(index, -1) - bound) * (inward / self.clause_units) + self.clause_slack

    def clause_name(self, index: int) -> str:
        state, bound, inward = (column[index] for column in self.faces)
        return f"{self.names[state]} {'>=' if inward > 0 else '<='} {bound:.10g}"

    def broken(self, state: np.ndarray) -> str:
        """What a failing state [n] breaks, such as `angle <= 0.5`."""
        if not np.isfinite(state).all():
            return f"{self.names[np.argmin(np.isfinite(state))]} is finite"
        with np.errstate(all="ignore"):
            return self.clause_name(int(self.margins(state).argmin()))


@dataclass(frozen=True, eq=False)
class Condition(Requirement):
    """An entry of `[[requirements]]`."""

    holds: str
    text: str  # the same, with its window
    clauses: tuple[Node, ...]
    definitions: Definitions
    clause_units: np.ndarray
    clause_slack: np.ndarray
    window: Window

    @classmethod
    def around(
        cls,
        starts: np.ndarray,
        holds: str,
        text: str,
        clauses: list[Clause],
        definitions: Definitions,
        window: Window,
    ) -> "Condition":
        """A unit is the size of the clause's constants, or its margin at the `starts` if less.

        Those are [B, ·], with all of the plant's variables.
        """
        nodes = tuple(clause.margin for clause in clauses)
        sizes, bounds = np.transpose([clause[1:] for clause in clauses])
        values = definitions.values(list(starts.T))
        with np.errstate(all="ignore"):
            seen = np.array([np.fmax.reduce(np.abs(node.compute(values)), None) for node in nodes])
        negligible = np.where(np.isfinite(sizes), sizes / _FAR**2, 1e-200)
        unit = np.minimum(sizes, np.where(seen > negligible, seen, np.inf))
        unit = np.where(np.isfinite(unit), unit, 1)
        return cls(holds, text, nodes, definitions, unit, _ROUNDING * bounds / unit, window)

    def margins(self, states: np.ndarray, held: np.ndarray) -> np.ndarray:
        entries = NUMPY["entries"]
        with np.errstate(all="ignore"):
            each = self.clause_margins(self.definitions.values(entries(states) + entries(held)))
        return np.stack([np.broadcast_to(margin, states.shape[:-1]) for margin in each], -1)

    def written_margin(self, margins: np.ndarray) -> np.ndarray:
        """From the clauses' [..., K], the margin [...] in the units that it is written in."""
        return ((margins - self.clause_slack) * self.clause_units).min(-1)

    def clause_name(self, index: int) -> str:
        return self.text
