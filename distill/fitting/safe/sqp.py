"""Sequential quadratic programming: steps toward the teacher, within many linearised margins.

One perturbation along each axis gives the slope of every margin at once. A search that only ranks
its candidates needs hundreds of generations to learn as much, once a law is large.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from distill.optimizers.optimizer import Objective

# Parameters [P, D] and the indices of S scenarios, or None for all → their margins [P, S, K].
Margins = Callable[[Tensor, np.ndarray | None], Tensor]
_SIGMA = 1e-6
_SHARES = (1.0, 0.5, 0.2, 0.05, 0.01)  # of a step, that are tried
_NEAR = 0.1  # above the slack. The slopes of larger margins are not worth their rollouts.
_SOFTNESS = 1e-6  # lets margins that contradict each other give way
_PATIENCE, _TOLERANCE = 4, 2e-3


class Iterate(NamedTuple):
    params: Tensor
    distance: float
    margin: float  # the least of all


def sqp_steps(
    distance: Objective, margins: Margins, start: Tensor, slack: float
) -> Iterator[Iterate]:
    """Minimise a distance whose curvature is about 2, with every margin at least `slack`.

    A step is taken where it lowers distance + price · (each clause's worst shortfall, summed).
    """
    params, known, curvature, price, idle = start, margins(start[None], None)[0], 2.0, 0.0, 0
    axes, clauses_each = torch.diag(torch.ones_like(start)), known.shape[1]

    # A margin counts if it is near now, was after the last full step, or held that step back.
    danger, binding, most = known, np.zeros(0, int), 2 * len(start) + 32

    def merit(points: Tensor, reached: Tensor) -> Tensor:
        return distance(points) + price * (slack - reached.amin(1)).clamp(min=0).sum(1)

    while idle < _PATIENCE * (1 if known.min() >= 0 else 2):
        nearest = np.union1d(binding, _nearest(danger.cpu().numpy(), most, slack))
        scenarios, clauses = np.divmod(nearest, clauses_each)
        rows, places = np.unique(scenarios, return_inverse=True)
        here = known[scenarios, clauses]
        slopes = _finite(
            (margins(params + _SIGMA * axes, rows)[:, places, clauses] - here) / _SIGMA
        )
        plus, minus = distance(torch.cat([params + 1e-3 * axes, params - 1e-3 * axes])).chunk(2)
        step, prices = _step(
            _finite((plus - minus) / 2e-3), slopes, (slack - here).cpu().numpy(), curvature
        )
        price = max(2 * prices.sum(), price / 2)

        points = params + start.new_tensor(np.outer(_SHARES, step))
        reached, before = margins(points, None), merit(params[None], known[None]).item()
        after, best = (part.item() for part in merit(points, reached).nan_to_num(np.inf).min(0))
        old, new = distance(torch.stack([params, points[int(best)]])).tolist()
        enough = known.min() >= slack / 2 and abs(new - old) < _TOLERANCE * old
        idle = idle + 1 if enough or after >= (1 - _TOLERANCE) * before else 0
        curvature = max(curvature / 2, 2) if best == 0 and after < before else 3 * curvature
        if after < before:
            params, known = points[int(best)], reached[int(best)]
        danger, binding = known.fmin(reached[0]), nearest[prices > 0]
        yield Iterate(params, distance(params[None]).item(), known.min().item())


def _nearest(margins: np.ndarray, most: int, slack: float) -> np.ndarray:
    """Flat indices of the lowest margins [S, K]. Those of one clause do not crowd out the rest."""
    clauses, flat = margins.shape[1], margins.ravel()
    of_each = margins.argsort(0, kind="stable")[: most // clauses + 1] * clauses + np.arange(
        clauses
    )
    found = np.union1d(flat.argsort(kind="stable")[:most], of_each)
    return found[flat[found] <= max(slack, flat.min()) + _NEAR]


def _finite(slopes: Tensor) -> np.ndarray:
    return slopes.nan_to_num(0, 0, 0).clamp(-1e12, 1e12).cpu().numpy()


def _step(
    gradient: np.ndarray, slopes: np.ndarray, lacking: np.ndarray, curvature: float
) -> tuple[np.ndarray, np.ndarray]:
    """The δ that minimises g·δ + curvature |δ|² / 2 with δ·slopes ≥ lacking, and the multipliers.

    The dual of that is a non-negative least-squares problem.
    """
    sizes = np.linalg.norm(slopes, axis=0).clip(min=1e-9)
    soft, goal = _SOFTNESS**0.5, curvature * (lacking.clip(-1e9, 1e9) / sizes).clip(-10, 10)
    goal[sizes <= 1e-9] = -1  # no law moves that margin
    matrix = np.vstack([slopes / sizes, soft * np.eye(len(sizes))])
    prices = nnls(matrix, np.append(gradient, goal / soft), maxiter=30 * len(sizes))[0] / sizes
    return (slopes @ prices - gradient) / curvature, prices
