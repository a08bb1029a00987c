"""`max_features`: which few states a law should read."""

from typing import NamedTuple

import numpy as np

from distill.fitting.match.imitation import Imitation
from distill.fitting.match.whitening import correlation

SHORTLIST = 12  # subsets that are then tried in earnest
_WIDEST, _MOST_WORK = 512, 1 << 30  # subsets kept at each size; multiplications in all
_TIED = 1e-10  # the share of a state's variance that is its own, below which it adds nothing


class _Subset(NamedTuple):
    """Some states, and what is left once they have been regressed out. States have unit size."""

    states: frozenset[int]
    explained: float  # of the targets' second moments
    factor: np.ndarray  # [k, n], the rows of the Cholesky factor so far
    variance: np.ndarray  # [n]
    cross: np.ndarray  # [n, m], between what is left of the states and of the targets

    def gains(self) -> np.ndarray:
        """What each further state [n] would explain. It is below zero where that one is tied."""
        own = self.variance > _TIED
        return np.where(own, np.square(self.cross).sum(1) / np.where(own, self.variance, 1), -1)

    def joined_by(self, index: int, second: np.ndarray) -> "_Subset":
        size = np.sqrt(self.variance[index])
        row = (second[index] - self.factor[:, index] @ self.factor) / size
        slope = self.cross[index] / size
        return _Subset(
            self.states | {index},
            self.explained + float(slope @ slope),
            np.vstack([self.factor, row]),
            self.variance - row**2,
            self.cross - np.outer(row, slope),
        )


def shortlist(imitation: Imitation, most: int | None) -> list[Imitation]:
    """The same imitation on at most so many of its free states, best by least squares first.

    It is a beam search that adds a state at a time, so it is exhaustive for small problems.
    The states' units do not matter.
    """
    free = imitation.free.cpu().numpy()
    if most is None or free[:-1].sum() <= most:
        return [imitation]
    second, cross = _standardised(imitation)
    n = len(second)
    width = int(np.clip(_MOST_WORK // (most * (most + cross.shape[1]) * n), 1, _WIDEST))
    beam = [_Subset(frozenset(), 0.0, np.zeros((0, n)), second.diagonal(), cross)]
    for _ in range(most):
        beam = _grown(beam, second, width) or beam
    masks = [np.isin(np.arange(n), list(subset.states)) for subset in beam[:SHORTLIST]]
    return [imitation.restricted(np.append(mask, free[-1])) for mask in masks]


def _standardised(imitation: Imitation) -> tuple[np.ndarray, np.ndarray]:
    """Second moments of the states [n, n], and of states with targets [n, m].

    They are about the mean where there is a bias, and zero for states that are fixed or constant.
    """
    moments, free, n = imitation.moments, imitation.free.cpu().numpy(), imitation.moments.n
    scaled = correlation(moments.mean, moments.covariance, bool(free[-1]))
    unit, inverse = (own.cpu().numpy() for own in scaled)
    states = unit[:n] * free[:-1, None]
    # The targets keep their own units, as they do in the distance.
    return states[:, :n] * free[:-1], states[:, n:] / np.where(inverse[n:] > 0, inverse[n:], 1)


def _grown(beam: list[_Subset], second: np.ndarray, width: int) -> list[_Subset]:
    gains = np.stack([subset.gains() for subset in beam])
    totals = np.where(gains < 0, -1, gains + [[subset.explained] for subset in beam])
    found: dict[frozenset[int], _Subset] = {}
    for place in np.argsort(-totals, axis=None, kind="stable").tolist():
        parent, index = divmod(place, len(second))
        if len(found) == width or totals[parent, index] < 0:
            break
        if (states := beam[parent].states | {index}) not in found:
            found[states] = beam[parent].joined_by(index, second)
    return list(found.values())
