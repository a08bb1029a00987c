"""The plots of a report. Each draws on a figure or on a part of one."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from distill.evaluation.figures import Point, Yardstick
from distill.laws.controller import Controller, law_of
from distill.sim.linearisation import stability

WIDTH = 10.0
TEACHER, STUDENT, UNSAFE, GUIDE = "#e69f00", "#0072b2", "#f6d5d5", "#555555"
MOST_STATES, MOST_ACTIONS = 24, 12


class Panel(NamedTuple):
    title: str
    caption: str
    height: float  # inches
    draw: Callable[[Any], None]


def as_text(name: str) -> str:
    """Between dollar signs, matplotlib would read a user's name as TeX."""
    return name.replace("$", r"\$")


def shortened(name: str) -> str:
    return as_text(name if len(name) <= 20 else name[:19] + "…")


def grid_shape(count: int) -> tuple[int, int]:
    columns = count if count <= 4 else 3 if count <= 6 else 4 if count <= 16 else 5
    return math.ceil(count / columns), columns


def grid(figure: Any, count: int, **options: Any) -> list[Any]:
    axes = list(figure.subplots(*grid_shape(count), squeeze=False, **options).flat)
    for spare in axes[count:]:
        spare.remove()
    return axes[:count]


def convergence(history: list[Point], yardstick: Yardstick | None) -> Panel | None:
    titles = {
        "distance": "distance to the teacher",
        "violation": "violation of safety",
        "return": "return",
    }
    curves = {key: own for key in titles if (own := [p for p in history if p.figure == key])}
    if not curves:
        return None

    def draw(figure: Any) -> None:
        for axes, (key, points) in zip(grid(figure, len(curves)), curves.items(), strict=True):
            by_steps = all(point.steps is not None for point in points)
            for stage in dict.fromkeys(point.stage for point in points):
                own = [point for point in points if point.stage == stage]
                x = [point.steps if by_steps else point.generation for point in own]
                marker = "o" if len(own) < 30 else None
                axes.plot(
                    x, [point.value for point in own], marker=marker, ms=4, label=shortened(stage)
                )
            if key == "distance" and yardstick:
                level = yardstick.least_squares_distance
                axes.axhline(level, color=GUIDE, ls="--", lw=1, label="least squares")
            values = [point.value for point in points]
            if key != "return" and 0 < 10 * min(values) < max(values):
                axes.set_yscale("log")
            elif key == "return" and min(values) < -100 * abs(values[-1]) - 1:
                axes.set_yscale("symlog")
            axes.set(xlabel="environment steps" if by_steps else "generation", ylabel=titles[key])
            axes.locator_params(axis="x", integer=True, nbins=6)
            axes.legend(frameon=False)

    caption = (
        "The search's own figures, by stage, on the states it was fitted to. "
        "Least squares is measured on fresh ones, so the two differ a little."
    )
    return Panel("Convergence", caption, 3.0, draw)


def actions(controller: Controller, theirs: np.ndarray, ours: np.ndarray) -> Panel:
    """Applied actions [N, m], or choices [N]."""
    names = controller.action_names[:MOST_ACTIONS]

    def draw_choices(figure: Any) -> None:
        axes, size, first = figure.subplots(), controller.action.size, controller.action.start
        shares = np.zeros((size, size))
        np.add.at(shares, (ours - first, theirs - first), 1 / len(ours))
        axes.imshow(shares, cmap="Blues", origin="lower", vmin=0, vmax=2 * shares.max())
        for (row, column), share in np.ndenumerate(shares if size <= 8 else shares[:0]):
            axes.text(column, row, f"{share:.1%}", ha="center", va="center")
        axes.set_xticks(range(size), map(str, range(first, first + size)))
        axes.set_yticks(range(size), map(str, range(first, first + size)))
        axes.set(xlabel="teacher", ylabel="controller")

    def draw(figure: Any) -> None:
        rows = np.random.default_rng(0).permutation(len(ours))[:3000]
        for index, axes in enumerate(grid(figure, len(names))):
            x, y = theirs[rows, index], ours[rows, index]
            axes.plot(x, y, ".", ms=3, alpha=0.3, color=STUDENT, mew=0, rasterized=True)
            ends = [min(x.min(), y.min()), max(x.max(), y.max())]
            axes.plot(ends, ends, color=GUIDE, lw=1, ls="--")
            axes.set(
                title=shortened(names[index]), xlabel="teacher", ylabel="controller", box_aspect=1
            )
            axes.locator_params(nbins=4)

    caption = "On the states that the teacher visits. A perfect copy would lie on the diagonal."
    if controller.action.discrete:
        return Panel("Actions", caption, 3.2, draw_choices)
    return Panel(
        "Actions",
        caption + cut_note(controller.action_names, MOST_ACTIONS),
        0.5 + 2.7 * grid_shape(len(names))[0],
        draw,
    )


def cut_note(names: Sequence[str], most: int) -> str:
    return f" The first {most} of {len(names)} are shown." if len(names) > most else ""


def coefficients(controller: Controller, spread: np.ndarray | None) -> Panel:
    law, names = law_of(controller), [shortened(name) for name in controller.action_names]
    if law.switches:
        names = [f"region {k}: {name}" for k in range(law.regions) for name in names]
    most = MOST_ACTIONS * min(law.regions, 2)
    scaled = np.vstack([piece.weights for piece in law.pieces]) * (1 if spread is None else spread)
    largest = np.argsort(-np.abs(scaled).max(0), kind="stable")[:MOST_STATES]
    columns = np.sort(largest)
    scaled = scaled[:most, columns]

    def draw(figure: Any) -> None:
        axes, limit = figure.subplots(), np.abs(scaled).max() or 1
        image = axes.imshow(scaled, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
        wide = len(columns) > 8
        for (row, column), value in np.ndenumerate(scaled):
            colour = "white" if abs(value) > 0.6 * limit else "black"
            text = f"{value:.2g}".replace("e-0", "e-").replace("e+0", "e")
            axes.text(
                column,
                row,
                text,
                ha="center",
                va="center",
                color=colour,
                size=6.5 if len(columns) > 12 else 9,
            )
        labels = [shortened(controller.state_names[column]) for column in columns]
        axes.set_xticks(
            range(len(columns)), labels, rotation=45 * wide, ha="right" if wide else "center"
        )
        axes.set_yticks(range(len(scaled)), names[:most])
        figure.colorbar(image, ax=axes, aspect=4 + 2 * len(scaled), pad=0.01)

    caption = "Each weight times its state's standard deviation: how far it moves the action."
    caption = caption if spread is not None else "The weights. The states' spread is not known."
    caption += f" The {MOST_STATES} largest states are shown." * (
        len(controller.state_names) > MOST_STATES
    )
    return Panel("Coefficients", caption + cut_note(names, most), 1.5 + 0.36 * len(scaled), draw)


def eigenvalues(closed: np.ndarray, opened: np.ndarray) -> Panel:
    def draw(figure: Any) -> None:
        circle = np.exp(1j * np.linspace(-np.pi, np.pi, 4001))
        whole, near = figure.subplots(1, 2)
        for axes in (whole, near):
            axes.plot(circle.real, circle.imag, color=GUIDE, lw=1)
            axes.plot(opened.real, opened.imag, "o", mfc="none", color="#999999", label="open loop")
            axes.plot(closed.real, closed.imag, "x", color=STUDENT, label="closed loop")
            axes.set(xlabel="real", ylabel="imaginary")
        whole.set_aspect("equal", adjustable="datalim")
        whole.legend(frameon=False, loc="upper left")
        both = np.concatenate([closed, opened, [closed[0] / (abs(closed[0]) or 1)]])
        room = 0.15 * max(np.ptp(both.real), np.ptp(both.imag), 1e-3)
        near.set(xlim=(both.real.min() - room, both.real.max() + room), title="close up")
        near.set_ylim(both.imag.min() - room, both.imag.max() + room)

    caption = (
        "Of one step, at the equilibrium. Stable ones lie inside the circle; "
        f"the largest has modulus {abs(closed[0]):.6g}, which is {stability(abs(closed[0]))}."
    )
    return Panel("Eigenvalues", caption, 3.4, draw)
