"""The plots of a controller with several laws: where each is in force, and when."""

from itertools import combinations
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.lines import Line2D

from distill.laws.controller import Controller, column_names, law_of
from distill.reporting.drawing import STUDENT, Panel, grid, shortened
from distill.sim.episodes import Episodes

_POINTS, _PLANES, _CANDIDATES, _CELLS = 6000, 3, 8, 12
_MOST_STEPS, _MOST_ACTIONS = 300, 3  # of the trajectory that is drawn


def of_run(
    controller: Controller, run: Episodes, shown: list[int], dt: float | None
) -> list[Panel]:
    """Along the first of the `shown` episodes that switches."""
    law, trace = law_of(controller), run.trace
    states, episode = trace.law_inputs.cpu().numpy(), trace.episode.cpu().numpy()
    regions = law.region(states)
    index = next((i for i in shown if np.ptp(regions[episode == i])), shown[0])
    rows = np.flatnonzero(episode == index)[:_MOST_STEPS]
    # Episodes linger near where they settle, so states are drawn by how far they moved.
    moved = np.abs(np.diff(states, axis=0, append=states[-1:]) / _spread(states)).sum(1)
    moved = np.nan_to_num(moved * (np.diff(episode, append=-1) == 0), posinf=0) + 1e-12
    picks = np.random.default_rng(0).choice(len(states), _POINTS, p=moved / moved.sum())
    return [
        _map(controller, states[picks], regions[picks]),
        _timeline(controller, states[rows], regions[rows], int(run.seeds[index]), dt),
    ]


def _colours(count: int) -> np.ndarray:
    if count <= 20:
        return np.asarray(colormaps["tab10" if count <= 10 else "tab20"](np.arange(count)))
    return np.asarray(colormaps["turbo"](np.linspace(0, 1, count)))


def _spread(states: np.ndarray) -> np.ndarray:
    return np.where(states.std(0) > 0, states.std(0), 1)


def _telling_planes(gate: np.ndarray, states: np.ndarray, regions: np.ndarray) -> list[Any]:
    """The pairs of states on whose grid most points share their cell's commonest region."""
    used = np.sort(np.argsort(-gate.std(0) * states.std(0), kind="stable")[:_CANDIDATES])
    cells = states.argsort(0).argsort(0) * _CELLS // len(states)

    def mixed(pair: tuple[int, int]) -> int:
        counts = np.zeros((_CELLS, _CELLS, len(gate)), int)
        np.add.at(counts, (*cells[:, pair].T, regions), 1)
        return int(len(states) - counts.max(2).sum())

    return sorted(combinations(used, 2), key=mixed)[:_PLANES] or [(0, None)]


def _map(controller: Controller, states: np.ndarray, regions: np.ndarray) -> Panel:
    law, names = law_of(controller), column_names(controller)
    planes, colours = _telling_planes(law.gate.weights, states, regions), _colours(law.regions)

    def draw(figure: Any) -> None:
        for axes, (x, y) in zip(grid(figure, len(planes)), planes, strict=True):
            up, label = (regions, "region") if y is None else (states[:, y], shortened(names[y]))
            axes.scatter(states[:, x], up, 5, colours[regions], lw=0, rasterized=True)
            axes.set(xlabel=shortened(names[x]), ylabel=label)
        handles = [
            Line2D([], [], marker="o", ls="", color=colour, label=str(region))
            for region, colour in enumerate(colours)
        ]
        columns = -(-law.regions // 13)
        figure.legend(
            handles=handles,
            title="region",
            loc="outside right center",
            ncols=columns,
            frameon=False,
        )

    caption = "The states that the controller visits, coloured by the region in force."
    caption += " Regions overlap here where other states tell them apart." * (len(names) > 2)
    return Panel("Regions", caption, 3.4, draw)


def _timeline(
    controller: Controller, states: np.ndarray, regions: np.ndarray, seed: int, dt: float | None
) -> Panel:
    colours, edges = _colours(law_of(controller).regions), np.arange(len(states) + 1) * (dt or 1)
    names = ["choice"] if controller.action.discrete else controller.action_names[:_MOST_ACTIONS]
    actions = law_of(controller)(states).reshape(len(states), -1)

    def draw(figure: Any) -> None:
        top, *rest = figure.subplots(1 + len(names), sharex=True)
        top.bar(edges[:-1], 0.8, dt or 1, regions - 0.4, align="edge", color=colours[regions])
        top.set(ylabel="region", ylim=(-0.6, len(colours) - 0.4), xlim=edges[[0, -1]])
        top.locator_params(axis="y", integer=True, nbins=4)
        for axes, name, values in zip(rest, names, actions.T, strict=False):
            axes.stairs(values, edges, baseline=None, color=STUDENT)
            axes.set_ylabel(shortened(name))
        rest[-1].set_xlabel("seconds" if dt else "steps")

    caption = f"The region in force and the action, for {len(states)} steps from reset seed {seed}."
    return Panel("Switching", caption, 1.8 + 1.1 * len(names), draw)
