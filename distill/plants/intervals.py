"""Interval arithmetic. A scalar is a pair (low, high), and a vector is a box [2, n]."""

import math
from collections.abc import Callable

import numpy as np

from distill.core.operations import Extra, Operations, repeat, shift

Interval = tuple[float, float]
EVERYTHING = (-math.inf, math.inf)


def _multiply(a: Interval, b: Interval) -> Interval:
    products = [x * y if x and y else 0.0 for x in a for y in b]  # 0 · inf counts as 0
    return min(products), max(products)


def _absolute(a: Interval) -> Interval:
    return max(a[0], -a[1], 0.0), max(-a[0], a[1])


def _invert(a: Interval) -> Interval:
    return EVERYTHING if a[0] <= 0 <= a[1] else (1 / a[1], 1 / a[0])


def _rising(
    function: Callable[[float], float], start: float = -math.inf
) -> Callable[[Interval], Interval]:
    return lambda a: (float(function(max(a[0], start))), float(function(max(a[1], start))))


def _power(base: Interval, exponent: Interval) -> Interval:
    k = exponent[0]
    if k != exponent[1] or k % 1:
        return _rising(np.exp)(_multiply(_rising(np.log, 0)(base), exponent))
    result = _rising(lambda x: np.power(x, abs(k)))(base if k % 2 else _absolute(base))
    return _invert(result) if k < 0 else result


def _tangent(a: Interval) -> Interval:
    return _rising(np.tan)(a) if _absolute(a)[1] < math.pi / 2 else EVERYTHING


def _arcsine(a: Interval) -> Interval:
    return _rising(lambda x: np.asin(min(x, 1)), -1)(a)


def _affine(
    weights: np.ndarray, bias: np.ndarray, box: np.ndarray, extra: Extra = ()
) -> np.ndarray:
    box = box.clip(-1e150, 1e150)  # so that a zero weight on an endless side gives zero
    centre, radius = weights @ box.mean(0) + bias, np.abs(weights) @ (box[1] - box[0]) / 2
    image = np.stack([centre - radius, centre + radius])
    for rows, values in extra:
        image[:, rows] += values
    return np.where(np.isnan(image), [[-math.inf], [math.inf]], image)


INTERVALS: Operations = {
    "const": lambda value: (value, value),
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "mul": _multiply,
    "inv": _invert,
    "pow": _power,
    "min": lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    "max": lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    "sin": lambda a: (-1.0, 1.0),
    "cos": lambda a: (-1.0, 1.0),
    "tan": _tangent,
    "asin": _arcsine,
    "acos": lambda a: tuple(math.pi / 2 - end for end in reversed(_arcsine(a))),
    "atan2": lambda y, x: (-math.pi, math.pi),
    "cosh": lambda a: _rising(np.cosh)(_absolute(a)),
    **{name: _rising(getattr(np, name)) for name in ("atan", "sinh", "tanh", "sign")},
    "exp": _rising(np.exp),
    "log": _rising(np.log, 0),
    "sqrt": _rising(np.sqrt, 0),
    "abs": _absolute,
    "entries": lambda box: box.T.tolist(),
    "join": lambda a, b: np.hstack([a, b]),
    "affine": _affine,
    "shift": shift,
    "repeat": repeat,
}
