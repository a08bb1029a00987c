"""Disturbances that are chosen rather than drawn: steady ones, square waves and worst cases."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from distill.core.errors import DistillError, blame
from distill.plants.plant import Plant

# Steps [T] → each disturbance [T, d], as a share of its bound.
Push = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class SquareWave:
    """Each disturbance flips between the ends of its range. Every field is [d]."""

    sign: np.ndarray
    half_period: np.ndarray

    def __call__(self, steps: np.ndarray) -> np.ndarray:
        flips = (steps[:, None] / self.half_period).astype(np.int64)
        return self.sign * (1 - 2 * (flips & 1))


@dataclass(frozen=True, eq=False)
class Schedule:
    """Each row of `shares` [k, d] holds from its entry of `steps` [k], the first of which is 0.

    As text, it is `w₁,w₂;STEP:w₁,w₂;…` in the units of the plant's file.
    """

    steps: np.ndarray
    shares: np.ndarray

    @classmethod
    def of(cls, steps: np.ndarray, shares: np.ndarray) -> "Schedule":
        """Without the rows that change nothing."""
        changes = np.append(True, (shares[1:] != shares[:-1]).any(1))
        return cls(steps[changes], shares[changes])

    def __call__(self, steps: np.ndarray) -> np.ndarray:
        return self.shares[np.searchsorted(self.steps, steps, "right") - 1]

    def text(self, plant: Plant, until: int) -> str:
        values = self.shares[self.steps < until] * plant.dynamics.noise_bound
        rows = zip(self.steps, values.tolist(), strict=False)
        return ";".join(f"{step}:" * bool(step) + ",".join(map(repr, row)) for step, row in rows)

    @classmethod
    def parse(cls, text: str, plant: Plant) -> "Schedule":
        names = [plant.interface.state_names[index] for index in plant.disturbed]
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
        return cls(steps, values / plant.dynamics.noise_bound)
