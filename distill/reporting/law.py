"""The plots of the law itself: its actions against the teacher's, its weights and its poles."""

from typing import Any

import numpy as np

from distill.core.wording import number
from distill.laws.controller import Controller, column_names, law_of
from distill.loops.linearisation import stability
from distill.reporting.drawing import (
    GUIDE,
    MOST_ACTIONS,
    MOST_STATES,
    STUDENT,
    Panel,
    cut_note,
    grid,
    grid_shape,
    shortened,
)

_MOST_CURVES = 10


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
        labels = [shortened(name) for name in controller.action_names]
        axes.set_xticks(range(size), labels, rotation=30 * (size > 2))
        axes.set_yticks(range(size), labels)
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

    visitor = "controller" if controller.memory else "teacher"
    caption = f"On the states that the {visitor} visits. A perfect copy would lie on the diagonal."
    if controller.action.discrete:
        return Panel("Actions", caption, 3.2, draw_choices)
    return Panel(
        "Actions",
        caption + cut_note(controller.action_names, MOST_ACTIONS),
        0.5 + 2.7 * grid_shape(len(names))[0],
        draw,
    )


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
            text = number(value, 2).replace("e-0", "e-").replace("e+0", "e")
            axes.text(
                column,
                row,
                text,
                ha="center",
                va="center",
                color=colour,
                size=6.5 if wide else 9,
            )
        labels = [shortened(column_names(controller)[column]) for column in columns]
        axes.set_xticks(
            range(len(columns)), labels, rotation=45 * wide, ha="right" if wide else "center"
        )
        axes.set_yticks(range(len(scaled)), names[:most])
        figure.colorbar(image, ax=axes, aspect=4 + 2 * len(scaled), pad=0.01)

    caption = "Each weight times its state's standard deviation: how far it moves the action."
    caption = caption if spread is not None else "The weights. The states' spread is not known."
    caption += f" The {MOST_STATES} largest states are shown." * (
        len(column_names(controller)) > MOST_STATES
    )
    return Panel("Coefficients", caption + cut_note(names, most), 1.5 + 0.36 * len(scaled), draw)


def bode(controller: Controller, region: int) -> Panel:
    """Of a law with memory, from each reading to each action."""
    assert controller.memory is not None
    A, B, C, D = controller.memory.state_space(law_of(controller).local(region).matrix)
    angles, dt = np.geomspace(1e-4, np.pi, 400), controller.dt
    shifted = np.exp(1j * angles)[:, None, None] * (1 + 1e-12) * np.eye(len(A)) - A
    responses = C @ np.linalg.solve(shifted, B[None]) + D
    pairs = np.argwhere(responses.any(0))

    def draw(figure: Any) -> None:
        gain, phase = figure.subplots(2, sharex=True)
        for action, reading in pairs[:_MOST_CURVES]:
            response = responses[:, action, reading]
            label = f"{shortened(controller.state_names[reading])} → "
            label += shortened(controller.action_names[action])
            gain.semilogx(angles / (dt or 1), 20 * np.log10(np.abs(response) + 1e-300), label=label)
            phase.semilogx(angles / (dt or 1), np.degrees(np.unwrap(np.angle(response))))
        gain.set(ylabel="gain, dB")
        phase.set(ylabel="phase, degrees", xlabel="rad/s" if dt else "radians per step")
        figure.legend(
            gain.lines,
            [line.get_label() for line in gain.lines],
            frameon=False,
            loc="outside right center",
        )

    caption = "The law alone, without its limits, up to the Nyquist frequency."
    caption += f" It is that of region {region}." * law_of(controller).switches
    return Panel("Bode plot", caption + cut_note(list(map(str, pairs)), _MOST_CURVES), 3.6, draw)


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
        figure.legend(*whole.get_legend_handles_labels(), frameon=False, loc="outside right center")
        both = np.concatenate([closed, opened, [closed[0] / (abs(closed[0]) or 1)]])
        room = 0.15 * max(np.ptp(both.real), np.ptp(both.imag), 1e-3)
        near.set(xlim=(both.real.min() - room, both.real.max() + room), title="close up")
        near.set_ylim(both.imag.min() - room, both.imag.max() + room)

    caption = (
        "Of one step, at the equilibrium. Stable ones lie inside the circle; "
        f"the largest has modulus {abs(closed[0]):.6g}, which is {stability(abs(closed[0]))}."
    )
    return Panel("Eigenvalues", caption, 3.4, draw)
