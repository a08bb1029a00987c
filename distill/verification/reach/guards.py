"""Enclosing a law's outputs over sets that may lie in several of its regions."""

from typing import NamedTuple

import numpy as np

from distill.verification.reach.forms import FORMS, Form, middle_and_radius


class GuardIntersection(NamedTuple):
    """For P sets. The leader is the region in force at about the middle of each."""

    outputs: Form  # the leader's
    possible: np.ndarray  # [P, K]: the leader, and each region whose score may reach the leader's
    jumps: np.ndarray  # [2, P, m], bounds on any possible region's outputs less the leader's
    across: np.ndarray  # [P, 1, ·], the slopes of the gap in score at the nearest boundary

    @classmethod
    def of(cls, rows: Form, allowed: np.ndarray) -> "GuardIntersection":
        """`rows` are each region's score and outputs. Only the `allowed` [P, K] take part."""
        (count, regions), size = allowed.shape, rows.middle.shape[1] // allowed.shape[1]
        scores = np.nan_to_num(np.broadcast_to(rows.middle[:, ::size], allowed.shape))
        leader = np.where(allowed, scores, -np.inf).argmax(1)
        leading = leader[:, None] * size + np.arange(size)
        less = FORMS["mul"](FORMS["const"](-1), _picked(rows, np.tile(leading, regions)))
        gaps = FORMS["add"](rows, less)
        ranges = gaps.range.reshape(2, count, regions, size)
        leads, reach = leader[:, None] == np.arange(regions), ranges[1, ..., 0]
        rivals = allowed & ~leads & ~(reach < 0)
        low, high = np.where(rivals[..., None], ranges[..., 1:], 0)
        closest = np.where(rivals, np.nan_to_num(reach), -np.inf).argmax(1)
        across = _picked(gaps, closest[:, None] * size).slopes
        jumps = np.array([low.min(1), high.max(1)]) + 0 * reach.sum(1, keepdims=True)  # keeps NaN
        return cls(_picked(rows, leading[:, 1:]), rivals | leads, jumps, across)

    def enclosure(self, shares: np.ndarray) -> Form:
        """Of the outputs of whichever region is in force. A jump is put down to `shares` [P, J]."""
        if self.possible.sum(1).max() == 1 and not np.isnan(self.jumps).any():
            return self.outputs
        middle, radius = middle_and_radius(self.jumps)
        size, sensitivity = np.abs(middle) + radius, radius[..., None] * shares[:, None]
        jump = Form(None, np.zeros((1, 1, 1)), middle, radius, size, self.jumps, sensitivity)
        return FORMS["add"](self.outputs, jump)

    @property
    def straddling(self) -> np.ndarray:
        """Where [P] the jump is wider than the outputs are, which splitting would not mend."""
        widths = np.ptp(self.jumps, axis=0), np.ptp(self.outputs.range, axis=0)
        return np.asarray((widths[0] > widths[1]).any(1))


def _picked(form: Form, rows: np.ndarray) -> Form:
    """Each set's own `rows` [P, k]."""
    shape, sets = (len(rows), form.middle.shape[1]), np.arange(len(rows))[:, None]

    def pick(values: np.ndarray) -> np.ndarray:
        return np.asarray(np.broadcast_to(values, shape + values.shape[2:])[sets, rows])

    slopes, middle, error, size = map(pick, (form.slopes, form.middle, form.error, form.size))
    bounds = np.array([pick(side) for side in form.bounds])
    return Form(form.region, slopes, middle, error, size, bounds, pick(form.sensitivity))
