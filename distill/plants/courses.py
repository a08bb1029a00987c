"""The course of some bounded signals over time, and a plant's disturbances as text."""

import re
from dataclasses import dataclass

import numpy as np

from distill.core.errors import DistillError, blame
from distill.plants.plant import Plant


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


def disturbance_text(course: Course, plant: Plant) -> str:
    """`w₁,w₂;STEP:w₁,w₂;…`, in the units of the plant's file."""
    rows = [
        ",".join(map(repr, row)) for row in (course.shares * plant.dynamics.noise_bound).tolist()
    ]
    changes = (f"{step}:{row}" for step, row in zip(course.steps[1:], rows[1:], strict=True))
    return ";".join([rows[0], *changes])


def parse_disturbance(text: str, plant: Plant) -> Course:
    """The inverse of `disturbance_text`."""
    names = [plant.state_names[index] for index in plant.disturbed]
    if not names:
        raise DistillError(f"--disturbance: no state of {plant.name} has a disturbance.")
    form = (
        f"--disturbance takes one value for each of {', '.join(names)}, "
        'and then any changes with their steps rising, as in "0.5;20:-0.5"'
    )
    rows = [row.rpartition(":") for row in text.replace("−", "-").strip("; ").split(";")]
    with blame(form):
        steps = np.array([int(step or 0) for step, _, _ in rows], np.int64)
        values = np.array([re.split(r"[,\s]+", row.strip()) for _, _, row in rows], float)
    in_order = steps[0] == 0 and (np.diff(steps) > 0).all()
    if not (in_order and values.shape[1] == len(names) and np.isfinite(values).all()):
        raise DistillError(f"{form}.")
    return Course(steps, values / plant.dynamics.noise_bound)
