"""Stable laws near a given one, for a search to start from."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag, solve_discrete_are

from distill.core.duals import NUMPY_DUALS, jacobian, seeded
from distill.laws.law import Law
from distill.loops.closed_loop import ClosedLoop
from distill.loops.linearisation import first_box, linearise, natural_scale, unsaturated
from distill.plants.plant import Plant

_FIRMNESS = np.geomspace(1e-8, 1e2, 21)
_OF_AN_EPISODE = 0.1  # the unit of an integral, as a share of what it could gather in one


def lqr_corrections(plant: Plant, law: Law) -> Iterator[Law]:
    """Ever firmer, for one law whose readings give all the states. Any other gets none, and nor
    does a law without memory on a nonlinear plant, which has many optima that are nearer.

    Each minimises Σ |u − law(x)|² + firmness · |x − middle|², with actions in half their range
    and states in the safe box's unit, about the middle of the initial box. It ignores any delay,
    and changes only the law's matrix.
    """
    if not (plant.linear or law.memory) or law.switches:
        return
    loop, n = ClosedLoop(replace(plant, delays=(0,) * law.actions.size), law), plant.states
    centre, size = first_box(loop).mean(0)[None], loop.moving
    local = linearise(loop, centre, unsaturated(NUMPY_DUALS))[0]
    readings = loop.read(seeded(centre, n), seeded(loop.calm(centre), n, n), NUMPY_DUALS)
    if np.linalg.matrix_rank(C := jacobian(readings, n)[0]) < n:
        return
    unit = np.append(plant.safe.unit, _OF_AN_EPISODE * natural_scale(loop)[n:size])
    half = law.actions.half_range
    A, B = local.M[:size, :size] * unit / unit[:, None], local.B[:size] * half / unit[:, None]
    to_states = block_diag(np.linalg.pinv(C), np.eye(size - n))
    middle = np.append(readings.value[0], centre[0, n:size])
    for firmness in _FIRMNESS:
        with suppress(ValueError):  # no law stabilises it, or none that rounding can find
            P = solve_discrete_are(A, B, firmness * np.eye(len(A)), np.eye(len(half)))
            gain = half[:, None] * np.linalg.solve(np.eye(len(half)) + B.T @ P @ B, B.T @ P @ A)
            change = -gain / unit @ to_states
            matrix = law.matrix + np.column_stack([change, -change @ middle])
            yield Law.of(matrix, law.actions).with_memory(law.memory)
