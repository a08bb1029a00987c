"""Stable laws near a given one, for a search on a linear plant to start from."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from distill.laws.law import Law, Piece
from distill.plants.plant import Plant

_FIRMNESS = np.geomspace(1e-8, 1e2, 21)


def stabilised(plant: Plant, law: Law) -> Iterator[Law]:
    """LQR corrections, ever firmer, for a law that reads the states themselves.

    Each minimises Σ |u − law(x)|² + firmness · |x − middle|², with actions in half their range
    and states in the safe box's unit, about the middle of the initial box.
    """
    from scipy.linalg import solve_discrete_are  # slow to import

    ((weights, bias),), unit, half = law.pieces, plant.safe.unit, law.actions.half_range
    f, middle = plant.transition.scaled(unit), plant.initial.mean(0)
    A, B = f.A + f.B @ (weights * unit), f.B * half
    for firmness in _FIRMNESS:
        with suppress(ValueError):  # no law stabilises it, or none that rounding can find
            P = solve_discrete_are(A, B, firmness * np.eye(len(A)), np.eye(len(half)))
            gain = half[:, None] * np.linalg.solve(np.eye(len(half)) + B.T @ P @ B, B.T @ P @ A)
            change = -gain / unit
            yield Law.of_piece(Piece(weights + change, bias - change @ middle), law.actions)
