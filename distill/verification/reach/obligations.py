"""Open obligations: what could not be shown of a set, and what might help."""

from dataclasses import dataclass

import numpy as np

from distill.verification.reach.checks import Bound, Check
from distill.verification.reach.rounding import length
from distill.verification.reach.zonotopes import ORDER, SETTINGS, Zonotopes

_DIRECT = 0.1  # how much a set's own width counts beside the errors, in choosing where to split
_ROUNDED_OFF = 0.15  # about the share of an ellipsoid's width that its generators did not have


@dataclass
class Obligations:
    """The first that is open for each of P sets."""

    time: np.ndarray  # [P] in steps, or inf where none is open
    what: np.ndarray  # [P], the bound or requirement; None where the set itself was lost
    gains: np.ndarray  # [P, J], from halving each lead, or doubling each part of the resolution
    corner: np.ndarray  # [P, leads], the start that looks worst, as ±1 for each lead
    shortfall: np.ndarray  # [P], by how much the bound is below zero; 0 if that is not known

    @classmethod
    def none(cls, count: int, leads: int) -> "Obligations":
        gains, corner = np.zeros((count, leads + SETTINGS)), np.zeros((count, leads))
        return cls(np.full(count, np.inf), np.full(count, None), gains, corner, np.zeros(count))

    @property
    def doubt(self) -> np.ndarray:
        """The shortfall [P], as a multiple of all that a finer proof may gain."""
        return np.asarray(self.shortfall / (self.gains.sum(1) + 1e-300))

    @property
    def open(self) -> np.ndarray:
        return self.time < np.inf

    def __getitem__(self, rows: np.ndarray) -> "Obligations":
        return Obligations(*(column[rows] for column in vars(self).values()))

    def __setitem__(self, rows: np.ndarray, other: "Obligations") -> None:
        for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True):
            ours[rows] = theirs

    @classmethod
    def of_bound(cls, time: float, check: Check, bound: Bound, sets: Zonotopes) -> "Obligations":
        slopes = bound.slopes[:, None]
        along = (slopes @ sets.generators)[:, 0]
        direct = 0 if sets.cuts else _DIRECT  # cuts take away much of that width already
        gains = _gains(sets, np.abs(along), length(slopes @ sets.ball)[:, 0], direct)
        gains += bound.sensitivity
        gains = np.where(np.isfinite(gains).all(1)[:, None], gains, cls.of_sets(time, sets).gains)
        names = np.array([check.name(case) for case in bound.case], object)
        corner = -np.sign(np.nan_to_num(along[:, : sets.leads]))
        return cls(np.full(len(sets), time), names, gains, corner, np.nan_to_num(-bound.low))

    @classmethod
    def of_sets(cls, time: float, sets: Zonotopes) -> "Obligations":
        """Where sets are about to be lost, every row's width counts alike."""
        radius = sets.rough.radius
        widths = np.nan_to_num(np.abs(sets.generators) / radius[..., None]).sum(1)
        ball = np.nan_to_num(length(sets.ball) / radius).sum(1)
        found = cls.none(len(sets), sets.leads)
        found.time[:], found.gains = (
            time,
            np.nan_to_num(_gains(sets, widths, ball, _DIRECT / radius.shape[1])),
        )
        return found


def _gains(sets: Zonotopes, widths: np.ndarray, ball: np.ndarray, direct: float) -> np.ndarray:
    """From the `widths` [P, ·] that are due to each generator, and that of the ball [P]."""
    errors = np.column_stack([widths[:, sets.leads :], ball])
    gains = (errors[:, None] @ sets.sensitivity)[:, 0]
    gains[:, : sets.leads] += direct * widths[:, : sets.leads]
    gains[:, ORDER] += _ROUNDED_OFF * ball
    return np.asarray(gains)
