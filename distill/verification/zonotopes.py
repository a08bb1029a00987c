"""Zonotopes, and the table of operations that encloses a linear plant's step in them."""

from dataclasses import dataclass

import numpy as np

from distill.core.operations import Extra, Operations

# Order reduction starts at this many generators beyond twice the dimension, and keeps so many.
_MOST_GENERATORS, _KEPT_GENERATORS = 400, 300


@dataclass(frozen=True)
class Zonotope:
    """{centre + G ξ : |ξ|∞ ≤ 1}. A set computed from another shares its leading ξ."""

    centre: np.ndarray  # [n]
    generators: np.ndarray  # G, [n, k]

    @classmethod
    def box(cls, centre: np.ndarray, radius: np.ndarray) -> "Zonotope":
        return cls(centre, np.diag(radius))

    @property
    def hull(self) -> np.ndarray:
        """The smallest box [2, n] around it."""
        radius = np.abs(self.generators).sum(1)
        return np.stack([self.centre - radius, self.centre + radius])

    def reduced(self) -> "Zonotope":
        """With too many generators, a larger set in which a box stands for the smallest ones."""
        if self.generators.shape[1] <= _MOST_GENERATORS + 2 * len(self.centre):
            return self
        small, large = np.split(np.abs(self.generators).sum(0).argsort(), [-_KEPT_GENERATORS])
        box = np.diag(np.abs(self.generators[:, small]).sum(1))
        return Zonotope(self.centre, np.hstack([self.generators[:, large], box]))


def _affine(weights: np.ndarray, bias: np.ndarray, x: Zonotope, extra: Extra = ()) -> Zonotope:
    """The sets in `extra` are independent of `x`."""
    centre, generators = weights @ x.centre + bias, [weights @ x.generators]
    for rows, other in extra:
        centre[rows] += other.centre
        generators.append(np.eye(len(centre))[:, rows] @ other.generators)
    return Zonotope(centre, np.hstack(generators))


def _join(x: Zonotope, derived: Zonotope) -> Zonotope:
    new = np.zeros((len(x.centre), derived.generators.shape[1] - x.generators.shape[1]))
    generators = np.block([[x.generators, new], [derived.generators]])
    return Zonotope(np.append(x.centre, derived.centre), generators)


def _clip(v: Zonotope, low: np.ndarray, high: np.ndarray) -> Zonotope:
    """Over the range of v, clip(v) lies within `error` of the line slope · v + offset."""
    ends = v.hull
    clipped = np.clip(ends, low, high)
    slope = np.where(ends[1] > ends[0], (clipped[1] - clipped[0]) / (ends[1] - ends[0]), 0)
    knots = np.vstack([ends, np.clip([low, high], *ends)])
    gaps = np.clip(knots, low, high) - slope * knots
    offset, error = (gaps.max(0) + gaps.min(0)) / 2, np.ptp(gaps, axis=0) / 2
    generators = np.hstack([slope[:, None] * v.generators, np.diag(error)[:, error > 0]])
    return Zonotope(slope * v.centre + offset, generators)


ZONOTOPES: Operations = {
    "affine": _affine,
    "join": _join,
    "clip": _clip,
    "scale": lambda k, v: Zonotope(k * v.centre, k * v.generators),
}
