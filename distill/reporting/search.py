"""The plot of how the search went, and of where the delivered controller stands in it."""

from typing import Any, NamedTuple

import numpy as np

from distill.core.wording import number
from distill.evaluation.figures import Figures, Point, read_history
from distill.laws.controller import Controller
from distill.reporting.drawing import GUIDE, STUDENT, TEACHER, Panel, grid, shortened

_TITLES = {
    "distance": "distance to the teacher",
    "violation": "violation of safety",
    "return": "return",
}
_STAGES = ("#009e73", "#cc79a7", "#56b4e9", "#999999")


class _Level(NamedTuple):
    label: str
    value: float
    colour: str


def convergence(controller: Controller, stored: Figures, fresh: Figures) -> Panel | None:
    """`stored` are the figures of the fit, and `fresh` those of the report's episodes."""
    history = sorted(read_history(controller.history), key=lambda point: point.generation)
    curves = {key: own for key in _TITLES if (own := [p for p in history if p.figure == key])}
    if "return" in curves:  # the search has left the imitation behind
        curves.pop("distance", None)
    if not curves:
        return None
    refined = stored.refinement is not None
    levels = {} if refined else _levels(controller, stored, fresh)
    descent = stored.descent

    def draw(figure: Any) -> None:
        for axes, (key, points) in zip(grid(figure, len(curves)), curves.items(), strict=True):
            _draw(axes, points, levels.get(key, []), descent.found_at_step if descent else None)
            of_scores = key == "distance" and controller.action.discrete
            axes.set_ylabel("distance between scores" if of_scores else _TITLES[key])

    if refined:
        caption = "The refinement's own objective, which weighs the given state against the rest."
    elif controller.action.discrete and "distance" in curves:
        caption = "The search compares scores. The policy distance counts the choices that differ."
    else:
        caption = "The search's own figures, on its own data."
        caption += " The star is the delivered controller, on fresh data." * bool(levels)
    return Panel("Convergence", caption, 3.0, draw)


def _levels(controller: Controller, stored: Figures, fresh: Figures) -> dict[str, list[_Level]]:
    """For each curve, the delivered controller's figure and then what to hold it against."""
    levels = {}
    run = fresh.evaluation
    if run and run.student:
        levels["return"] = [_Level("delivered", run.student.return_mean, STUDENT)]
        if run.teacher:
            levels["return"].append(_Level("teacher", run.teacher.return_mean, TEACHER))
    if (now := fresh.distance) and not controller.action.discrete:
        levels["distance"] = [_Level("delivered", now.policy_distance, STUDENT)]
        then, plain = stored.distance, stored.baseline
        # Least squares was measured by the fit, so it only compares on the same episodes.
        if then and plain and np.isclose(then.policy_distance, now.policy_distance, atol=0):
            levels["distance"].append(_Level("least squares", plain.least_squares_distance, GUIDE))
    return levels


def _draw(axes: Any, points: list[Point], levels: list[_Level], found_at: int | None) -> None:
    by_steps, key = all(point.steps is not None for point in points), points[0].figure
    x = np.array([point.steps if by_steps else point.generation for point in points])
    y, stages = np.array([point.value for point in points]), [point.stage for point in points]
    axes.set_prop_cycle(color=_STAGES)
    for stage in dict.fromkeys(stages):
        own = np.array(stages) == stage
        line = np.where(own, y, np.nan)  # broken where another stage came between its points
        alone = own & ~np.r_[False, own[:-1]] & ~np.r_[own[1:], False]
        marked = own if own.sum() < 30 else alone
        axes.plot(x, line, "o-", ms=4, markevery=marked, label=f"stage: {shortened(stage)}")
    for place, (name, value, colour) in enumerate(levels):
        label = f"{name}: {number(value, 5 if key == 'return' else 4)}"
        axes.axhline(value, color=colour, ls="--", lw=1, label=label if place else None)
        if not place:
            at = found_at if by_steps and found_at is not None else x.max()
            axes.plot(at, value, "*", ms=14, color=colour, mec="white", label=label, zorder=3)
    shown = [*y, *(level.value for level in levels)]
    if key != "return" and 0 < 10 * min(shown) < max(shown):
        axes.set_yscale("log")
    elif key == "return" and min(shown) < -100 * abs(y[-1]) - 1:
        axes.set_yscale("symlog")
    axes.set_xlabel("environment steps" if by_steps else "generation")
    axes.locator_params(axis="x", integer=True, nbins=6)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.legend(framealpha=0.8, edgecolor="none")
