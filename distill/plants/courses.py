"""The course of some bounded signals over time, and its text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from distill.core.errors import DistillError
from distill.plants.ranges import Range, box_of, within


@dataclass(frozen=True, eq=False)
class Course:
    """Each row of `shares` [k, d] holds from its entry of `steps` [k], the first of which is 0.

    A share is −1 at the bottom of its signal's range, and 1 at the top.
    """

    steps: np.ndarray
    shares: np.ndarray

    @classmethod
    def of(cls, shares: np.ndarray, hold: int = 1) -> "Course":
        """From a row [T, d] for every `hold` steps."""
        changes = np.append(True, (shares[1:] != shares[:-1]).any(1))
        return cls(hold * np.flatnonzero(changes), shares[changes])

    def __call__(self, steps: np.ndarray) -> np.ndarray:
        """The shares [T, d] at those steps [T]."""
        return self.shares[np.searchsorted(self.steps, steps, "right") - 1]


def course_text(course: Course, signals: Sequence[Range], chosen: np.ndarray) -> str:
    """`w₁,w₂;STEP:w₁,w₂;…` for the `chosen` ones of the signals, in their own units."""
    values = within(box_of(signals)[:, chosen], course.shares[:, chosen])
    return changes_text(Course(course.steps, values))


def changes_text(course: Course) -> str:
    """The same, of a course that holds values in place of shares."""
    rows = [",".join(map(repr, row)) for row in course.shares.tolist()]
    later = zip(course.steps[1:], rows[1:], rows, strict=False)
    return ";".join([rows[0], *(f"{step}:{row}" for step, row, last in later if row != last)])


def parse_changes(text: str, names: Sequence[str], flag: str, finite: bool = True) -> Course:
    """The inverse of `changes_text`."""
    form = (
        f"{flag} takes one value for each signal ({', '.join(names)}), "
        'and then any changes with their whole steps rising, as in "0.5;20:-0.5"'
    )
    rows = [row.rpartition(":") for row in text.replace("−", "-").strip("; ").split(";")]
    try:
        steps = np.array([int(step or 0) for step, _, _ in rows], np.int64)
        values = np.array([re.split(r"[,\s]+", row.strip()) for _, _, row in rows], float)
    except (ValueError, OverflowError):
        raise DistillError(f"{form}.") from None
    in_order = steps[0] == 0 and (np.diff(steps) > 0).all()
    if not in_order or values.shape[1] != len(names) or (finite and not np.isfinite(values).all()):
        raise DistillError(f"{form}.")
    return Course(steps, values)


def parse_course(text: str, signals: Sequence[Range], chosen: np.ndarray, flag: str) -> Course:
    """The inverse of `course_text`. The shares of the other signals are NaN."""
    changes = parse_changes(text, [signals[index].name for index in chosen], flag)
    (low, high), values = box_of(signals)[:, chosen], changes.shares
    shares = np.full((len(values), len(signals)), np.nan)
    shares[:, chosen] = ((values - low) - (high - values)) / (high - low)
    return Course(changes.steps, shares)
