"""Enclosing a law's outputs over sets that may lie in several of its regions."""

from typing import NamedTuple

import numpy as np

from distill.laws.law import Law, Piece
from distill.verification.reach.forms import FORMS, Form, middle_and_radius


class Contest(NamedTuple):
    """For P sets. The leader is the region in force at about the middle of each."""

    outputs: Form  # the leader's
    possible: np.ndarray  # [P, K]: the leader, and each region whose score may reach the leader's
    jumps: np.ndarray  # [2, P, m], bounds on any possible region's outputs less the leader's
    shares: np.ndarray  # [P, J], of the lead generators in the spread of the closest contest

    @classmethod
    def of(cls, rows: Form, allowed: np.ndarray, doubt: np.ndarray | float = 0.0) -> "Contest":
        """`rows` are each region's score and outputs. Only the `allowed` [P, K] take part.

        Where it is deployed, a score may be off by its `doubt` [P, K].
        """
        (count, regions), size = allowed.shape, rows.middle.shape[1] // allowed.shape[1]
        scores = np.nan_to_num(np.broadcast_to(rows.middle[:, ::size], allowed.shape))
        leader = np.where(allowed, scores, -np.inf).argmax(1)
        own = leader[:, None] * size + np.arange(size)
        less = FORMS["mul"](FORMS["const"](-1), _picked(rows, np.tile(own, regions)))
        gaps = FORMS["add"](rows, less)
        ranges = gaps.range.reshape(2, count, regions, size)
        leads, doubt = leader[:, None] == np.arange(regions), np.broadcast_to(doubt, allowed.shape)
        reach = ranges[1, ..., 0] + doubt + doubt[leads][:, None]
        rivals = allowed & ~leads & ~(reach < 0)
        low, high = np.where(rivals[..., None], ranges[..., 1:], 0)
        closest = np.where(rivals, np.nan_to_num(reach), -np.inf).argmax(1)
        shares = np.nan_to_num(gaps.shares[np.arange(count), closest * size])
        jumps = np.array([low.min(1), high.max(1)])
        return cls(_picked(rows, own[:, 1:]), rivals | leads, jumps, shares)

    def enclosure(self) -> Form:
        """Of the outputs of whichever region is in force."""
        if self.possible.sum(1).max() == 1:
            return self.outputs
        middle, radius = middle_and_radius(self.jumps)
        size, blame = np.abs(middle) + radius, radius[..., None] * self.shares[:, None]
        jump = Form(None, np.zeros((1, 1, 1)), middle, radius, size, self.jumps, blame)
        return FORMS["add"](self.outputs, jump)

    @property
    def torn(self) -> np.ndarray:
        """Where [P] the jump is wider than the outputs are, which splitting would not mend."""
        widths = np.ptp(self.jumps, axis=0), np.ptp(self.outputs.range, axis=0)
        return np.asarray((widths[0] > widths[1]).any(1))


def contest_of(law: Law, seen: Form, allowed: np.ndarray) -> Contest:
    """Of a law that switches, over its observations."""
    rows, doubt = FORMS["affine"](*Piece.of(law.matrix), seen), np.zeros(1)
    if law.in_float32:  # of the observations, and of a sum of n products, in any order
        weights, limits = np.abs(law.gate.weights), np.finfo(np.float32)
        sizes = np.abs(seen.range).max(0) @ weights.T + np.abs(law.gate.bias)
        doubt = (weights.shape[1] + 2) * (
            float(limits.eps) * sizes + float(limits.tiny) * (1 + weights.sum(1))
        )
        doubt[sizes > limits.max / 2] = np.inf
    return Contest.of(rows, allowed, doubt)


def _picked(form: Form, rows: np.ndarray) -> Form:
    """Each set's own `rows` [P, k]."""
    shape, sets = (len(rows), form.middle.shape[1]), np.arange(len(rows))[:, None]

    def pick(values: np.ndarray) -> np.ndarray:
        return np.asarray(np.broadcast_to(values, shape + values.shape[2:])[sets, rows])

    slopes, middle, error, size = map(pick, (form.slopes, form.middle, form.error, form.size))
    bounds = np.array([pick(side) for side in form.bounds])
    return Form(form.region, slopes, middle, error, size, bounds, pick(form.blame))
