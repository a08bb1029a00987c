"""The plot of where and when a shield steps in."""

from itertools import combinations
from typing import Any

import numpy as np
from matplotlib.lines import Line2D

from distill.laws.controller import Controller, column_names
from distill.reporting.drawing import STUDENT, TEACHER, Panel, grid, shortened
from distill.sim.episodes import Episodes

_POINTS, _PLANES, _CANDIDATES = 3000, 3, 4


def interventions(
    controller: Controller, run: Episodes, stepped_in: list[np.ndarray], dt: float | None
) -> Panel:
    """`stepped_in` lists, for each step, the episodes in which it did."""
    trace, names = run.trace, column_names(controller)
    states, firsts = trace.law_inputs.cpu().numpy(), run.lengths.cumsum() - run.lengths
    overruled = np.zeros(len(states), bool)
    for step, episodes in enumerate(stepped_in):
        overruled[firsts[episodes] + step] = True
    running = np.bincount(trace.step.cpu().numpy())
    shares = 100 * np.array(list(map(len, stepped_in))) / running
    rng = np.random.default_rng(0)
    groups = {
        "the teacher acts": (TEACHER, rng.permutation(np.flatnonzero(~overruled))[:_POINTS]),
        "the shield steps in": (STUDENT, rng.permutation(np.flatnonzero(overruled))[:_POINTS]),
    }
    planes = _telling_planes(states, overruled)

    def draw(figure: Any) -> None:
        *maps, timeline = grid(figure, len(planes) + 1)
        for axes, (x, y) in zip(maps, planes, strict=True):
            for colour, rows in groups.values():
                up = trace.step.cpu().numpy()[rows] if y is None else states[rows, y]
                axes.scatter(states[rows, x], up, 5, colour, lw=0, alpha=0.6, rasterized=True)
            axes.set(
                xlabel=shortened(names[x]), ylabel="step" if y is None else shortened(names[y])
            )
            axes.locator_params(nbins=4)
        timeline.stairs(shares, np.arange(len(shares) + 1) * (dt or 1), fill=True, color=STUDENT)
        timeline.set(xlabel="seconds" if dt else "steps", ylabel="% of episodes")
        timeline.set_ylim(bottom=0)
        handles = [
            Line2D([], [], marker="o", ls="", color=colour, label=label)
            for label, (colour, _) in groups.items()
        ]
        figure.legend(handles=handles, loc="outside lower center", ncols=2, frameon=False)

    caption = (
        "The readings of the teacher behind the shield, and how often that steps in over time."
    )
    caption += (
        f" Up to {_POINTS:,} steps of each kind are drawn." if overruled.any() else " It never did."
    )
    return Panel("Where the shield steps in", caption, 3.0, draw)


def _telling_planes(states: np.ndarray, overruled: np.ndarray) -> list[Any]:
    """Pairs of the entries that are furthest from their usual values where it steps in."""
    scores = np.square(states - states.mean(0)) / (states.var(0) + 1e-300)
    unusual = np.nan_to_num(scores[overruled].sum(0))
    ranked = np.argsort(-unusual, kind="stable")[:_CANDIDATES]
    return [*map(tuple, map(sorted, combinations(ranked, 2)))][:_PLANES] or [(0, None)]
