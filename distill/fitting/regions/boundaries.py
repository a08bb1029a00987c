"""Placing a mixture's boundaries exactly, on all of its rows at once.

Where laws jump, one state in a thousand on the wrong side is most of the distance that is left.
Minibatches see too few of those states to place a boundary among them.
"""

from collections.abc import Callable

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from distill.fitting.regions.mixture import Mixture

_SHARES = np.geomspace(0.1, 1e-4, 7)  # of what is at stake, that lies within the gate's soft band
_BANDS, _MOST_ROWS, _ITERATIONS = 8, 20_000, 40
_RELABELLINGS = 8
_FLOOR = -200  # of a score below the highest, since exponentials that underflow are slow


def polish(mixture: Mixture, table: Tensor, weights: Tensor) -> None:
    """Of a single start, which ends no worse.

    A boundary can be stuck where its two laws agree, with one law bent to serve both sides. So a
    copy first lets each row choose the better of its two likeliest laws, and fits its gate to that.
    """
    features, versions = mixture.features(table).double(), [mixture.params.clone()]

    def costs() -> Tensor:
        return torch.cat([own[0].T for _, own in mixture.costs(table)]) * weights[:, None]

    for relabelling in (False, True):
        mixture.params = versions[0].clone()
        gate = mixture.params[0, :, 0].double()
        if relabelling:
            likeliest = (features @ gate.T).topk(2).indices
            for _ in range(_RELABELLINGS):
                pairs = costs().gather(1, likeliest)
                labels = likeliest.gather(1, pairs.argmin(1, True))[:, 0]
                mixture.refit(table, weights, labels)
            gate = _logistic(gate, features, labels, pairs.diff().abs().double())
        for _ in range(2):
            gate = _sharpened(gate, features, costs())
            mixture.refit(table, weights, (features @ gate.T).argmax(1))
        mixture.params[0, :, 0] = gate
        versions.append(mixture.params)
    mixture.params = torch.cat(versions)
    mixture.keep_best(table, weights)


def _logistic(gate: Tensor, features: Tensor, labels: Tensor, stakes: Tensor) -> Tensor:
    """The gate [K, r] that is likeliest to give the labels. That is convex, so it cannot stick."""
    rows = slice(None, None, len(labels) // _MOST_ROWS + 1)
    stakes = stakes[rows, 0].sqrt() / (stakes[rows].sqrt().sum() + 1e-300)
    wanted = torch.nn.functional.one_hot(labels[rows], len(gate)).T.contiguous() * stakes

    def loss(scores: Tensor) -> tuple[Tensor, Tensor]:
        shares, totals = _softmax(scores)
        value = stakes @ totals.log() - wanted.flatten() @ scores.flatten()
        return value, shares.mul_(stakes).sub_(wanted)

    return _minimised(loss, 0 * gate, features[rows], 4 * _ITERATIONS)


def _sharpened(gate: Tensor, features: Tensor, costs: Tensor) -> Tensor:
    """With no more cost, of each region's [N, K]. Ever narrower soft gates lead the way."""

    def hard(own: Tensor) -> float:
        return costs.gather(1, (features @ own.T).argmax(1, True)).sum(dtype=torch.float64).item()

    scores, best = (features @ gate.T).topk(2)
    least = hard(gate)
    for share in _SHARES:
        gaps, order = (scores[:, 0] - scores[:, 1]).sort(stable=True)
        stakes = costs.gather(1, best).diff().abs()[order, 0].double().cumsum(0)
        if band := gaps[torch.searchsorted(stakes, share * stakes[-1])].item():
            near = order[: int((gaps < _BANDS * band).sum())]
            near = near[:: len(near) // _MOST_ROWS + 1]
            moved = band * _softly_best(gate / band, features[near], costs[near].double())
            if (cost := hard(moved)) < least:
                gate, least, (scores, best) = moved, cost, (features @ moved.T).topk(2)
    return gate


def _softly_best(gate: Tensor, features: Tensor, costs: Tensor) -> Tensor:
    costs = costs - costs.gather(1, (features @ gate.T).topk(2).indices).amin(1, True)
    costs = costs.T.contiguous()
    costs /= (costs.abs() * _softmax(gate @ features.T)[0]).sum() + 1e-300

    def loss(scores: Tensor) -> tuple[Tensor, Tensor]:
        shares = _softmax(scores)[0]
        parts = shares * costs
        mean = parts.sum(0)
        return mean.sum(), parts.addcmul_(shares, mean, value=-1)

    return _minimised(loss, gate, features, _ITERATIONS)


def _softmax(scores: Tensor) -> tuple[Tensor, Tensor]:
    """The shares [K, N], and the sums [N] that they were divided by. It lowers the scores in place,
    so that each row's highest is zero."""
    shares = scores.sub_(scores.amax(0)).clamp(min=_FLOOR).exp_()
    totals = shares.sum(0)
    return shares.div_(totals), totals


def _minimised(
    loss: Callable[[Tensor], tuple[Tensor, Tensor]], gate: Tensor, features: Tensor, most: int
) -> Tensor:
    """By L-BFGS. `loss` maps the scores [K, N] to its value, and its slopes in them."""
    columns = features.T.contiguous()

    def value_and_slope(flat: np.ndarray) -> tuple[float, np.ndarray]:
        value, slopes = loss(gate.new_tensor(flat).view_as(gate) @ columns)
        return value.item(), (slopes @ columns.T).flatten().cpu().numpy()

    start, options = gate.flatten().cpu().numpy(), {"maxiter": most, "gtol": 0}
    found = minimize(value_and_slope, start, jac=True, method="L-BFGS-B", options=options)
    return gate.new_tensor(found.x).view_as(gate)
