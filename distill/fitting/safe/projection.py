"""Steps toward the teacher that are projected onto many starts' linearised margins.

Antithetic pairs along each axis give the slope of every start's margin at once. A search that only
ranks its candidates needs hundreds of generations to learn as much, once a law is large.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distill.optimizers.optimizer import Objective

# Parameters [P, D] and the indices of S starts, or None for all → their margins [P, S, K].
Margins = Callable[[Tensor, np.ndarray | None], Tensor]
_SIGMA = 1e-5
_SHARES = (1.0, 0.5, 0.2, 0.05, 0.01)  # of a step, that are tried
_SOFTNESS = 1e-6  # lets margins that contradict each other give way
_PATIENCE, _TOLERANCE = 6, 2e-3


class Standing(NamedTuple):
    params: Tensor
    distance: float
    margin: float  # the least of all starts


def projected_steps(
    distance: Objective, margins: Margins, start: Tensor, room: float
) -> Iterator[Standing]:
    """Minimise a distance whose curvature is about 2, with every margin at least `room`.

    A step is taken where it lowers distance + price · (each clause's worst shortfall, summed).
    """
    params, known, curvature, price, idle = start, margins(start[None], None)[0], 2.0, 0.0, 0
    axes = _SIGMA * torch.diag(torch.ones_like(start))

    # A margin counts if it is near now, was after the last full step, or held that step back.
    danger, binding, most = known, np.zeros(0, int), 4 * len(start) + 64

    def merit(points: Tensor, own: Tensor) -> Tensor:
        return distance(points) + price * (room - own.amin(1)).clamp(min=0).sum(1)

    while idle < _PATIENCE:
        nearest = np.union1d(binding, danger.flatten().argsort(stable=True)[:most].cpu().numpy())
        # Starts that tie in one clause must not crowd out the others.
        each = danger.argsort(dim=0, stable=True)[: most // known.shape[1] + 1].cpu().numpy()
        nearest = np.union1d(nearest, each * known.shape[1] + np.arange(known.shape[1]))
        starts, clauses = np.divmod(nearest, known.shape[1])
        rows, places = np.unique(starts, return_inverse=True)
        pairs = torch.cat([params + axes, params - axes])
        slopes = _slopes(margins(pairs, rows)[:, places, clauses])
        lacking = (room - known[starts, clauses]).cpu().numpy()
        step, prices = _step(_slopes(distance(pairs)), slopes, lacking, curvature)
        price = max(2 * prices.sum(), price / 2)

        points = params + start.new_tensor(np.outer(_SHARES, step))
        reached, before = margins(points, None), merit(params[None], known[None]).item()
        after, best = (part.item() for part in merit(points, reached).nan_to_num(np.inf).min(0))
        idle = 0 if after < (1 - _TOLERANCE) * before else idle + 1
        curvature = max(curvature / 2, 2) if best == 0 and after < before else 3 * curvature
        if after < before:
            params, known = points[int(best)], reached[int(best)]
        danger, binding = known.fmin(reached[0]), nearest[prices > 0]
        yield Standing(params, distance(params[None]).item(), known.min().item())


def _slopes(values: Tensor) -> np.ndarray:
    """From the values [2 D, ...] at θ ± σ along each axis."""
    plus, minus = values.chunk(2)
    return ((plus - minus) / (2 * _SIGMA)).nan_to_num(0, 0, 0).clamp(-1e12, 1e12).cpu().numpy()


def _step(
    gradient: np.ndarray, slopes: np.ndarray, lacking: np.ndarray, curvature: float
) -> tuple[np.ndarray, np.ndarray]:
    """The δ that minimises g·δ + curvature |δ|² / 2 with δ·slopes ≥ lacking, and the multipliers.

    The dual of that is a non-negative least-squares problem.
    """
    from scipy.optimize import nnls  # slow to import, and few runs come here

    sizes = np.linalg.norm(slopes, axis=0).clip(min=1e-9)
    soft, goal = _SOFTNESS**0.5, curvature * (lacking.clip(-1e9, 1e9) / sizes).clip(-10, 10)
    matrix = np.vstack([slopes / sizes, soft * np.eye(len(sizes))])
    prices = nnls(matrix, np.append(gradient, goal / soft), maxiter=30 * len(sizes))[0] / sizes
    return (slopes @ prices - gradient) / curvature, prices
