"""Functions of one number: their range over an interval, and two parallel lines around them."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from distill.verification.reach.rounding import EPS, TINY, hull

Function = Callable[[np.ndarray], np.ndarray]
Turns = Callable[[np.ndarray], list[np.ndarray | float]]  # from the interval's lower end
_QUARTERS = np.linspace(0, 1, 5)[:, None, None]
_NO_PHASE = 1e6  # beyond this, rounding moves the turns of a wave too far


class Band(NamedTuple):
    """Over the interval, f(x) is within `width` of slope · x + offset, and within `image`."""

    slope: np.ndarray
    offset: np.ndarray
    width: np.ndarray
    image: np.ndarray  # [2, ...]


def _at(*points: float) -> Turns:
    return lambda low: list(points)


class Curve(NamedTuple):
    """Between the ends of an interval and its `turns` f is monotone, and likewise f″."""

    f: Function
    second: Function | None  # None where there is none
    turns: Turns = _at()
    second_turns: Turns = _at()
    undefined: Callable[[np.ndarray, np.ndarray], np.ndarray] = lambda low, high: low > high

    def band(self, bounds: np.ndarray) -> Band:
        """All NaN where f may have no value.

        f(x) − slope · x leaves the chord over any stretch by at most f″ · length² / 8 (Lagrange).
        That is applied to the whole interval, and to its quarters.
        """
        (low, high), values = bounds, _values(self.f, self.turns, bounds)
        values = np.where(self.undefined(low, high), np.nan, values)
        image, length = hull(values), high - low
        middle, half = (image[0] + image[1]) / 2, (image[1] - image[0]) / 2
        rounding = EPS * np.abs(image).max(0)
        if self.second is None:
            return Band(0 * middle, middle, half + rounding, image)
        slope = np.where(length > 0, (values[1] - values[0]) / length, 0)
        knots = np.minimum(low + _QUARTERS * length, high)
        knots[-1] = high
        gaps, stretch = self.f(knots) - slope * knots, (knots[1:] - knots[:-1]).max(0)
        bends = hull(_values(self.second, self.second_turns, bounds)) * (1 + 1e-9) / 8
        below, above = np.maximum(bends[1], 0), np.maximum(-bends[0], 0)
        least = np.maximum(gaps[::4].min(0) - below * length**2, gaps.min(0) - below * stretch**2)
        most = np.minimum(gaps[::4].max(0) + above * length**2, gaps.max(0) + above * stretch**2)
        width = (most - least) / 2 + EPS * (np.abs(slope * bounds).max(0) + most - least) + TINY
        sloped = width < half  # and not NaN, as it may be beside a pole of f″
        return Band(
            np.where(sloped, slope, 0),
            np.where(sloped, (most + least) / 2, middle),
            np.where(sloped, width, half) + 2 * rounding,
            image,
        )


def _values(f: Function, turns: Turns, bounds: np.ndarray) -> np.ndarray:
    """At the two ends, and then at the turns between them."""
    low, high = bounds
    return f(np.array([low, high, *(np.minimum(np.maximum(x, low), high) for x in turns(low))]))


def _next_turns(phase: float) -> Turns:
    def turns(low: np.ndarray) -> list[np.ndarray | float]:
        first = np.ceil((low - phase) / math.pi) * math.pi + phase
        return [first, first + math.pi]

    return turns


def _has_no_phase(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return np.maximum(-low, high) > _NO_PHASE


def _wave(f: Function, phase: float) -> Curve:
    return Curve(f, lambda x: -f(x), _next_turns(phase), _next_turns(phase), _has_no_phase)


def _may_hold_a_pole(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    pole = _next_turns(math.pi / 2)(low - 1e-8)[0]
    return (pole <= high + 1e-8) | _has_no_phase(low, high)


def _arcsine_second(x: np.ndarray) -> np.ndarray:
    return x * ((1 - x) * (1 + x)) ** -1.5


@cache
def power(k: float) -> Curve:
    def undefined(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return (k < 0) & (low <= 0) & (high >= 0)  # a root of a negative number is NaN by itself

    def second(x: np.ndarray) -> np.ndarray:
        return k * (k - 1) * x ** (k - 2) if k not in (0, 1) else 0 * x

    return Curve(lambda x: x**k, second, _at(0), _at(0), undefined)


_TANH_TURN, _ATAN_TURN = math.atanh(3**-0.5), 3**-0.5
CURVES = {
    "sin": _wave(np.sin, math.pi / 2),
    "cos": _wave(np.cos, 0),
    "tan": Curve(np.tan, lambda x: 2 * np.tan(x) / np.cos(x) ** 2, undefined=_may_hold_a_pole),
    "asin": Curve(np.asin, _arcsine_second),
    "acos": Curve(np.acos, lambda x: -_arcsine_second(x)),
    "atan": Curve(
        np.atan, lambda x: -2 * x / (1 + x * x) ** 2, second_turns=_at(-_ATAN_TURN, _ATAN_TURN)
    ),
    "sinh": Curve(np.sinh, np.sinh),
    "cosh": Curve(np.cosh, np.cosh, _at(0), _at(0)),
    "tanh": Curve(
        np.tanh,
        lambda x: -2 * np.tanh(x) / np.cosh(x) ** 2,
        second_turns=_at(-_TANH_TURN, _TANH_TURN),
    ),
    "exp": Curve(np.exp, np.exp),
    "log": Curve(np.log, lambda x: -(x**-2.0), undefined=lambda low, high: low <= 0),
    "sqrt": power(0.5),
    "inv": power(-1.0),
    "sign": Curve(np.sign, None),
}
