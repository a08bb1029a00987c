"""Stable laws near a given one, for a search on a linear plant to start from."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from scipy.linalg import solve_discrete_are

from distill.laws.law import Law, Piece
from distill.plants.plant import Plant

_FIRMNESS = np.geomspace(1e-8, 1e2, 21)


def lqr_corrections(plant: Plant, law: Law) -> Iterator[Law]:
    """Ever firmer, for one law that reads the states themselves. Any other gets none.

    Each minimises Σ |u − law(x)|² + firmness · |x − middle|², with actions in half their range
    and states in the safe box's unit, about the middle of the initial box.
    """
    if (
        not plant.linear
        or plant.observations
        or law.matrix.shape != (law.actions.size, plant.states + 1)
    ):
        return
    ((weights, bias),), unit, half = law.pieces, plant.safe.unit, law.actions.half_range
    f, middle = plant.transition, plant.initial.mean(0)
    A, B = (f.A + f.B @ weights) * unit / unit[:, None], f.B * half / unit[:, None]
    for firmness in _FIRMNESS:
        with suppress(ValueError):  # no law stabilises it, or none that rounding can find
            P = solve_discrete_are(A, B, firmness * np.eye(len(A)), np.eye(len(half)))
            gain = half[:, None] * np.linalg.solve(np.eye(len(half)) + B.T @ P @ B, B.T @ P @ A)
            change = -gain / unit
            yield Law.of_piece(Piece(weights + change, bias - change @ middle), law.actions)
