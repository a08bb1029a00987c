"""Stable laws near a given one, for a search on a linear plant to start from."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
from scipy.linalg import solve_discrete_are

from distill.core.duals import NUMPY_DUALS, jacobian, seeded
from distill.laws.law import Law, Piece
from distill.loops.closed_loop import ClosedLoop
from distill.loops.linearisation import linearise, unsaturated
from distill.plants.plant import Plant

_FIRMNESS = np.geomspace(1e-8, 1e2, 21)


def lqr_corrections(plant: Plant, law: Law) -> Iterator[Law]:
    """Ever firmer, for one law whose readings give all the states. Any other gets none.

    Each minimises Σ |u − law(x)|² + firmness · |x − middle|², with actions in half their range
    and states in the safe box's unit, about the middle of the initial box. It ignores any delay.
    """
    if not plant.linear or law.switches or law.memory:
        return
    loop, n = ClosedLoop(replace(plant, delays=(0,) * law.actions.size), law), plant.states
    centre = loop.initial.mean(0)[None]
    local = linearise(loop, centre, unsaturated(NUMPY_DUALS))[0]
    readings = loop.read(seeded(centre, n), seeded(loop.calm(centre), n, n), NUMPY_DUALS)
    if np.linalg.matrix_rank(C := jacobian(readings, n)[0]) < n:
        return
    ((weights, bias),), unit, half = law.pieces, plant.safe.unit, law.actions.half_range
    A, B = local.M[:n, :n] * unit / unit[:, None], local.B[:n] * half / unit[:, None]
    to_states, middle = np.linalg.pinv(C), readings.value[0]
    for firmness in _FIRMNESS:
        with suppress(ValueError):  # no law stabilises it, or none that rounding can find
            P = solve_discrete_are(A, B, firmness * np.eye(len(A)), np.eye(len(half)))
            gain = half[:, None] * np.linalg.solve(np.eye(len(half)) + B.T @ P @ B, B.T @ P @ A)
            change = -gain / unit @ to_states
            yield Law.of_piece(Piece(weights + change, bias - change @ middle), law.actions)
