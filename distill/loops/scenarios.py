"""Scenarios: one start, one value of each constant, and one course of each signal."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from distill.core.operations import NUMPY, Operations
from distill.plants.courses import Course

_MOST_ROWS = 1 << 15  # of a table of courses. A longer run holds each row for several steps.


@dataclass(frozen=True, eq=False)
class Scenario:
    start: np.ndarray  # [N], the loop's state, with its constants
    signals: Course


@dataclass(frozen=True, eq=False)
class Scenarios:
    """S of them. The signals of each follow its entry of `courses`, or else its relay.

    A relay gives the signals `amplitudes` while `switches` · [z; 1] ≥ 0, and their negatives
    otherwise. That covers steady signals, and those that keep in phase with an oscillation whatever
    its frequency does. Where there is a course, the amplitudes are zero.
    """

    starts: np.ndarray  # [S, N]
    switches: np.ndarray  # [S, N + 1]
    amplitudes: np.ndarray  # [S, d]
    courses: np.ndarray  # [S], each a `Course` or None

    @classmethod
    def steady(cls, starts: np.ndarray, signals: np.ndarray) -> "Scenarios":
        """Whose signals [S, d] never change."""
        count, size = starts.shape
        return cls(starts, np.zeros((count, size + 1)), signals, np.full(count, None))

    @classmethod
    def of(cls, scenarios: list[Scenario]) -> "Scenarios":
        starts = np.array([each.start for each in scenarios])
        silent = np.zeros((len(starts), scenarios[0].signals.shares.shape[1]))
        courses = [each.signals if silent.size else None for each in scenarios]
        return replace(cls.steady(starts, silent), courses=np.array(courses, object))

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: np.ndarray | slice) -> "Scenarios":
        return Scenarios(*(column[rows] for column in vars(self).values()))

    def __add__(self, other: "Scenarios") -> "Scenarios":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Scenarios(*map(np.concatenate, pairs))

    def distinct(self) -> "Scenarios":
        """Without those that repeat an earlier one."""
        courses = [id(course) for course in self.courses]
        rows = np.column_stack([self.starts, self.switches, self.amplitudes, courses])
        return self[np.sort(np.unique(rows, axis=0, return_index=True)[1])]

    def course_table(self, steps: int, exactly: bool = False) -> tuple[np.ndarray, np.ndarray, int]:
        """For a run of so many steps: the courses' shares [T, d, C], each scenario's column [S],
        and the steps for which a row is held. Column 0 is zero, for those that have no course.

        A long run holds each row for several steps, unless the courses are to be met `exactly`.
        """
        known = {id(course): course for course in self.courses if course is not None}
        hold = (1 if exactly else hold_of(steps)) if known else hold_of(steps * _MOST_ROWS)
        times = np.arange(0, steps, hold)
        silent = np.zeros((len(times), self.amplitudes.shape[1]))
        table = np.stack([silent, *(course(times) for course in known.values())], -1)
        column = {key: index for index, key in enumerate(known, 1)}
        return table, np.array([column.get(id(course), 0) for course in self.courses]), hold


@dataclass(frozen=True, eq=False)
class Draws:
    """S scenarios whose signals are those that episodes draw from their reset seeds."""

    starts: np.ndarray  # [S, N]
    seeds: np.ndarray  # [S]

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: np.ndarray | slice) -> "Draws":
        return Draws(self.starts[rows], self.seeds[rows])


def hold_of(steps: int) -> int:
    """For how many steps a run of this length holds each value of a course. A power of two."""
    return 1 << ((steps - 1) // _MOST_ROWS).bit_length()


def relay_signals(
    state: list[Any], switch: list[Any], amplitudes: list[Any], operations: Operations = NUMPY
) -> list[Any]:
    """Each argument is a list of scalars."""
    add, times, const = (operations[name] for name in ("add", "mul", "const"))
    level = switch[-1]
    for weight, entry in zip(switch, state, strict=False):
        level = add(level, times(weight, entry))
    side = operations["if_ge"](level, const(0), const(1), const(-1))
    return [times(side, amplitude) for amplitude in amplitudes]
