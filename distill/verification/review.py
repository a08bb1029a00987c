"""What a design review asks for beside a verdict. None of it is proved.

The margins and the settled error are those of the loop linearised at its equilibrium, at the worst
parameters that a search finds. The envelope is simulated.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from distill.loops.closed_loop import ClosedLoop
from distill.loops.linearisation import (
    OperatingPoint,
    Stability,
    at_constants,
    operating_point,
    stability,
    time_constant,
)
from distill.plants.ranges import corners_of, spread_over
from distill.verification.stability import least_damping, margins_at

_CORNERS, _INSIDE = 64, 16  # of the ranges, to begin with
_OFFSETS = np.array([-1, -0.75, -0.5, -0.25, 0.25, 0.5, 0.75, 1])  # along a line, in its reach
_REACHES = 2, 1 / 2, 1 / 8, 1 / 32  # of the lines in each round, in half ranges
_MOST_POINTS = 1500
_TO_SETTLE = 20  # time constants
# What is looked for the worst of, and whether that is its greatest.
_FIGURES = {
    "spectral_radius": True,
    "damping": False,
    "lower_gain_margin": True,
    "upper_gain_margin": False,
    "phase_margin": False,
    "delay_margin": False,
}


@dataclass(frozen=True)
class Review:
    """Each figure is the worst over the plant's parameters, at an actuator gain of 1.

    `worst_at` gives the parameters for "spectral_radius", "damping", "lower_gain_margin",
    "upper_gain_margin", "phase_margin" and "delay_margin". The margins and what has `settled` are
    None unless `stability` is "stable". `gain_margin` is [low, high], `phase_margin` is in degrees
    and `delay_margin` is in steps, on top of the plant's own delay.

    The rest go by the states' names. `named_equilibrium` is at the middle of the ranges. `settled`
    is [low, high] in the long run, under the worst signals, and `settled_error` is how far that is
    from the equilibrium. `envelope` is [low, high] in a simulation of one horizon.
    """

    stability: Stability
    worst_spectral_radius: float
    damping: float
    gain_margin: list[float] | None
    phase_margin: float | None
    delay_margin: float | None
    worst_at: dict[str, dict[str, float]]
    named_equilibrium: dict[str, float] | None
    settled: dict[str, list[float]] | None
    settled_error: dict[str, float] | None
    envelope: dict[str, list[float]]


@np.errstate(all="ignore")
def review(loop: ClosedLoop, envelope: np.ndarray) -> Review:
    """`envelope` is [T, 2, n]."""
    loop = replace(loop, gain_tolerance=0.0) if loop.gain_tolerance else loop
    names = loop.plant.state_names
    point, count = operating_point(loop), len(_FIGURES)
    signs = np.array([-1 if greatest else 1 for greatest in _FIGURES.values()])

    def measure(parameters: np.ndarray) -> np.ndarray:
        """The figures, the settled lows and the settled highs, signed so that less is worse."""
        points = at_constants(loop, point, parameters)
        rows = np.array([_figures(each, len(names)) for each in points])
        return rows * np.concatenate([signs, np.repeat([1, -1], len(names))])

    least, places = _least_within(loop.initial[:, loop.moving :], measure)
    radius, damping, *margins = (least[:count] * signs).tolist()
    settled = least[count:].reshape(2, -1) * [[1], [-1]]
    stable, rest = not np.isnan(margins).any(), point.local.state[: len(names)]
    settles = not np.isnan(settled).any()

    def by_name(values: np.ndarray) -> dict[str, Any]:
        return dict(zip(names, values.tolist(), strict=True))

    known = list(_FIGURES)[: count if stable else 2] if loop.constants else []
    return Review(
        stability=stability(radius),
        worst_spectral_radius=radius,
        damping=damping,
        gain_margin=margins[:2] if stable else None,
        phase_margin=margins[2] if stable else None,
        delay_margin=margins[3] if stable else None,
        worst_at={name: loop.named(place) for name, place in zip(known, places, strict=False)},
        named_equilibrium=by_name(rest) if point.at_rest else None,
        settled=by_name(settled.T) if settles else None,
        settled_error=by_name(np.abs(settled - rest).max(0)) if settles else None,
        envelope=by_name(np.stack([envelope[:, 0].min(0), envelope[:, 1].max(0)], 1)),
    )


def _figures(point: OperatingPoint, states: int) -> np.ndarray:
    """Those that have no meaning there are NaN."""
    radius, settled = point.spectral_radius(), np.full((2, states), np.nan)
    if point.at_rest and not point.on_boundary and stability(radius) == "stable":
        responses = point.local.signal_responses(_TO_SETTLE * time_constant(radius) + point.moving)
        settled = point.local.state[:states] + [[-1], [1]] * np.abs(responses[:states]).sum(1)
    margins = margins_at(point) or [np.nan] * 4
    return np.concatenate([[radius, least_damping(point)], margins, settled.ravel()])


def _least_within(
    box: np.ndarray, measure: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The least [K] of each column that `measure` gives for points in a box [2, c], and where
    [K, c]. A column is NaN if it is so anywhere.

    From the best of the corners and some other points, it looks along each side, ever more closely.
    """
    size = box.shape[1]
    points = box.mean(0)[None]
    if size:
        points = np.vstack([points, corners_of(box, _CORNERS), spread_over(box)[-_INSIDE:]])
    values = measure(points)
    for reach in _REACHES if size else ():
        moves = reach * np.kron(np.diag(np.ptp(box, axis=0) / 2), _OFFSETS[:, None])
        best = points[list(dict.fromkeys(_first_least(values).tolist()))]
        tried, known = (best[:, None] + moves).reshape(-1, size).clip(*box), set(map(tuple, points))
        new = [point for point in dict.fromkeys(map(tuple, tried)) if point not in known]
        if new := new[: _MOST_POINTS // len(_REACHES)]:
            points, values = np.vstack([points, new]), np.vstack([values, measure(np.array(new))])
    return values.min(0), points[_first_least(values)]


def _first_least(values: np.ndarray) -> np.ndarray:
    """Its row in each column. Where rounding alone decides, a corner is preferred."""
    return np.asarray(np.isclose(values, values.min(0), 1e-9, 0, equal_nan=True).argmax(0))
