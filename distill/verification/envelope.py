"""The envelope of a loop's response, from a simulation of its extreme scenarios."""

from dataclasses import replace

import numpy as np

from distill.loops.closed_loop import ClosedLoop
from distill.loops.linearisation import operating_point
from distill.loops.scenarios import Scenarios
from distill.loops.worst_cases import worst_cases
from distill.plants.ranges import corners_of
from distill.plants.stepping import RungeKutta

_CORNERS = 128  # of the starts and the constants
_FEWEST_SUBSTEPS, _MOST_SUBSTEPS = 4, 20_000  # in a period, and in all


@np.errstate(all="ignore")
def extreme_scenarios(loop: ClosedLoop, steps: int) -> Scenarios:
    """Corners under steady signals, and the worst cases of the linearised loop."""
    corners = corners_of(loop.initial, _CORNERS)
    scenarios = Scenarios.steady(corners, loop.calm(corners) + 1)
    if loop.signals:
        scenarios += Scenarios.steady(corners, loop.calm(corners) - 1)
    if loop.signals and loop.plant.constrained:
        scenarios += worst_cases(loop, operating_point(loop), steps).scenarios
    return scenarios


@np.errstate(all="ignore")
def envelope_of(loop: ClosedLoop, steps: int) -> np.ndarray:
    """The least and the greatest [T, 2, n] of the plant's states in each of the first periods.

    It is of the `extreme_scenarios`. One stops counting where it has no value.
    """
    stepping = loop.plant.stepping
    if isinstance(stepping, RungeKutta):  # a picture needs less accuracy than a verdict does
        fewer = max(_FEWEST_SUBSTEPS, 2 * stepping.rough_substeps)
        stepping = replace(stepping, substeps=min(stepping.substeps, fewer))
    steps = min(steps, max(_MOST_SUBSTEPS // stepping.substeps, 1))
    scenarios = extreme_scenarios(loop, steps)
    (table, columns, hold), state, bounds = scenarios.course_table(steps), scenarios.starts, []
    for step in range(steps):
        signals = scenarios.amplitudes + table[step // hold][:, columns].T
        state = state if step else loop.begin(state, signals)
        inputs, memory = loop.sample(state, signals)
        held, disturbance = loop.held(state, inputs, signals), loop.disturbance(signals)
        path = [np.asfortranarray(loop.split(state)[0])]
        for _ in range(stepping.substeps):
            path.append(stepping.substep(path[-1], np.asfortranarray(held), disturbance))
        bounds.append([extreme.reduce(np.vstack(path)) for extreme in (np.fmin, np.fmax)])
        state = loop.with_parts(state, path[-1], memory)
    return np.where(np.isnan(bounds), [[-np.inf], [np.inf]], bounds)
