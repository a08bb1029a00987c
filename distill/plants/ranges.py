"""Values that are known only within a range."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distill.core import seeds as randomness

_TRIAL_POINTS = 256


class Range(NamedTuple):
    name: str
    low: float
    high: float


def box_of(ranges: Sequence[Range]) -> np.ndarray:
    """Low and high, [2, k]."""
    return np.array([each[1:] for each in ranges], float).reshape(-1, 2).T


def within(box: np.ndarray, unit: np.ndarray) -> np.ndarray:
    """Map [-1, 1] onto a box [2, k], with its faces hit exactly."""
    low, high = box
    return np.clip(low * (1 - unit) / 2 + high * (1 + unit) / 2, low, high)


def corners_of(box: np.ndarray, most: int) -> np.ndarray:
    """All of them [Q, k], or where there are more than `most`, which is a power of two, so many.

    Those are a fractional factorial design: each side is high where an odd number of some bits of
    the row's number are set. Any three sides then take all their combinations, up to `most` / 2.
    """
    wide = np.flatnonzero(box[0] < box[1])
    bits = min(len(wide), most.bit_length() - 1)
    masks = sorted(range(1, 2**bits), key=lambda mask: (mask.bit_count() != 1, -mask.bit_count()))
    odd = itertools.cycle(mask for mask in masks if mask.bit_count() % 2)
    chosen = np.array(list(itertools.islice(odd, len(wide))), int)
    corners = np.tile(box[0], (2**bits, 1))
    high = np.bitwise_count(np.arange(2**bits)[:, None] & chosen) % 2
    corners[:, wide] = np.where(high, box[1, wide], box[0, wide])
    return corners


def random_corners(box: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    """All of them [Q, k], or `most` random ones where there are more."""
    if 2 ** int((box[0] < box[1]).sum()) > most:
        return within(box, rng.choice([-1.0, 1.0], (most, box.shape[1])))
    return np.array(list(itertools.product(*map(np.unique, box.T))))


def spread_over(box: np.ndarray) -> np.ndarray:
    """Fixed points [Q, k]: the middle, the one nearest to zero, corners, and others inside."""
    unit = randomness.uniform(np.arange(_TRIAL_POINTS), randomness.PARAMETER, 0, box.shape[1])
    nearest = np.zeros(box.shape[1]).clip(*box)
    return np.vstack([box.mean(0), nearest, corners_of(box, _TRIAL_POINTS), within(box, unit)])
