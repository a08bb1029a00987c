"""The plots of episodes over time, against the safe box and the requirements."""

import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from distill.laws.controller import Controller
from distill.plants.plant import Plant
from distill.plants.requirements import Condition
from distill.reporting.drawing import (
    COLOURS,
    GUIDE,
    MOST_ACTIONS,
    MOST_STATES,
    STUDENT,
    UNSAFE,
    Panel,
    as_text,
    cut_note,
    grid,
    grid_shape,
    shortened,
)
from distill.verification.reach.cover import Outline

_MOST_REQUIREMENTS, _MOST_PLANES, _MOST_STEPS = 9, 3, 300
_RESOLUTION = 400
_ENCLOSURE: dict[str, Any] = {"color": "#c9e0ef", "lw": 0, "zorder": 0.5}
_ENVELOPE: dict[str, Any] = {"color": STUDENT, "lw": 0.7, "ls": "--"}


class Course(NamedTuple):
    """One episode, at its samples and for a continuous plant between them."""

    times: np.ndarray  # [T]
    states: np.ndarray  # [T, n]
    held: np.ndarray  # [T, ·]: any exogenous values of a plant, and then the actions or the choice


Courses = dict[str, list[Course]]  # under "teacher" and "controller"


def trajectories(
    names: Sequence[str],
    dt: float | None,
    runs: Courses,
    plant: Plant | None,
    outline: Outline | None,
    envelope: np.ndarray | None,
) -> Panel:
    def draw(figure: Any) -> None:
        for index, axes in enumerate(grid(figure, len(names[:MOST_STATES]))):
            _plot(axes, runs, lambda course, i=index: (course.times, course.states[:, i]))
            if outline is not None:
                low, high = outline.hull[..., index].T
                axes.stairs(
                    high,
                    np.arange(len(high) + 1) * (dt or 1),
                    baseline=low,
                    fill=True,
                    **_ENCLOSURE,
                )
            if envelope is not None:
                shown, edges = axes.get_ylim(), np.arange(len(envelope) + 1) * (dt or 1)
                for side in envelope[..., index].T.clip(*_around(shown)):
                    axes.stairs(side, edges, baseline=None, **_ENVELOPE)
            axes.margins(x=0)
            if plant is not None:
                _shade_box(axes, *plant.safe.bounds[:, index])
                for each in plant.requirements:
                    _shade_clauses(axes, plant, each, index)
            axes.set_title(shortened(names[index]))
        _legend(figure, runs, plant, outline)

    caption = (
        "The controller's worst episode"
        + " among others" * (len(runs["controller"]) > 1)
        + ", and the teacher's from the same start" * ("teacher" in runs)
        + f". Time is in {'seconds' if dt else 'steps'}."
        + " Dashed is the envelope of its extreme scenarios." * (envelope is not None)
    )
    rows = grid_shape(len(names[:MOST_STATES]))[0]
    height = 1.2 + 1.6 * rows + 0.2 * (rows == 1)
    return Panel("Trajectories", caption + cut_note(names, MOST_STATES), height, draw)


def _around(span: tuple[float, float]) -> tuple[float, float]:
    """A scenario that diverges would flatten all that is drawn within that span."""
    low, high = span
    return low - 3 * (high - low), high + 3 * (high - low)


def commands(controller: Controller, dt: float | None, runs: Courses) -> Panel:
    """The actions of each one's first episode. Those of several would be a tangle."""
    actions, first = controller.action, {who: courses[0] for who, courses in runs.items()}
    names = ["choice"] if actions.discrete else controller.action_names
    shown, end = names[:MOST_ACTIONS], _MOST_STEPS * (dt or 1)

    def draw(figure: Any) -> None:
        for index, axes in enumerate(grid(figure, len(shown))):
            for place, (who, (times, _, values)) in enumerate(first.items()):
                x, y = times[times <= end], values[times <= end, index - len(names)]
                if actions.discrete:  # as lines, choices that alternate would fill the plot
                    axes.plot(x, y + 0.2 * place - 0.1, "|", c=COLOURS[who])
                else:
                    axes.step(x, y, where="post", c=COLOURS[who], lw=1)
            axes.margins(x=0)
            axes.set(title=shortened(shown[index]), ylim=axes.get_ylim())
            axes.locator_params(nbins=4)
            if actions.discrete:
                labels = map(shortened, controller.action_names)
                axes.set_yticks(actions.start + np.arange(actions.size), labels)
                axes.set_ylim(actions.start - 0.5, actions.start + actions.size - 0.5)
            for limit in filter(np.isfinite, actions.limits[:, index]):
                axes.axhline(limit, color=GUIDE, lw=0.8, ls=":")
        _legend(figure, runs, None, None)

    cut = any(course.times[-1] > end for course in first.values())
    caption = f"The first {_MOST_STEPS} steps of one episode" if cut else "One episode"
    caption += ", as the actions reach the plant"
    caption += f". Time is in {'seconds' if dt else 'steps'}."
    caption += " A limit is dotted, where it comes into view." * bool(
        np.isfinite(actions.limits).any()
    )
    height = 1.0 + 1.4 * grid_shape(len(shown))[0]
    return Panel("Actions over time", caption + cut_note(names, MOST_ACTIONS), height, draw)


def requirements(plant: Plant, runs: Courses, outline: Outline | None) -> Panel:
    """Each one's margin over time, and the planes of those that tie two states together."""
    shown, period = plant.requirements[:_MOST_REQUIREMENTS], plant.interface.dt or 1
    planes = [pair for each in shown if (pair := _plane_of(plant, each))]
    planes = list(dict.fromkeys(planes))[:_MOST_PLANES]

    def draw(figure: Any) -> None:
        every = grid(figure, len(shown) + len(planes))
        for index, (each, axes) in enumerate(zip(shown, every, strict=False)):
            _plot(
                axes,
                runs,
                lambda c, r=each: (c.times, r.written_margin(r.margins(c.states, c.held))),
            )
            if outline is not None:
                least = outline.least[:, index - len(plant.requirements)]
                edges = np.arange(len(least) + 1) * period
                axes.stairs(
                    np.where(np.isfinite(least), least, np.nan),
                    edges,
                    baseline=None,
                    color=STUDENT,
                    ls=":",
                )
            axes.margins(x=0)
            axes.axhline(0, color=GUIDE, lw=0.8)
            bottom, top = axes.get_ylim()
            bottom = min(bottom, -0.12 * top)
            _shade(axes, each, period, np.array([bottom, 0]), np.ones(2, bool))
            axes.set(ylim=(bottom, top), ylabel="margin")
            title = textwrap.fill(each.text, 100 // min(len(every), 4), max_lines=3)
            axes.set_title(as_text(title), size=8)
        for pair, axes in zip(planes, every[len(shown) :], strict=True):
            _draw_plane(axes, plant, runs, pair, outline)
        _legend(figure, runs, plant, outline)

    caption = "A margin is at least zero where its condition holds."
    if any(each.window.some for each in shown):
        caption += " With `by`, it need only be so at one sample up to the dashed line."
    caption += " The dotted line is the proof's lower bound." * (outline is not None)
    caption += cut_note([each.text for each in plant.requirements], _MOST_REQUIREMENTS)
    return Panel("Requirements", caption, 1 + 2.4 * grid_shape(len(shown) + len(planes))[0], draw)


def _plot(axes: Any, runs: Courses, curve: Any) -> None:
    for who, courses in runs.items():
        for course in courses:
            with np.errstate(all="ignore"):
                axes.plot(*curve(course), color=COLOURS[who], lw=0.9, alpha=0.75)
    axes.locator_params(nbins=4)


def _legend(figure: Any, runs: Courses, plant: Plant | None, outline: Outline | None) -> None:
    handles: list[Any] = [Line2D([], [], color=COLOURS[who], label=who) for who in runs]
    if plant is not None and plant.constrained:
        label = "not allowed" if plant.requirements else "outside the safe box"
        handles.append(Patch(color=UNSAFE, label=label))
    if outline is not None:
        handles.append(Patch(**_ENCLOSURE, label="proved enclosure of the controller"))
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)


def _shade_box(axes: Any, low: float, high: float) -> None:
    shown = [*axes.get_ylim(), *(bound for bound in (low, high) if np.isfinite(bound))]
    room = 0.08 * (max(shown) - min(shown))
    bottom, top = min(shown) - room, max(shown) + room
    for span in ((bottom, low), (high, top)):
        if np.isfinite(span).all():
            axes.axhspan(*span, color=UNSAFE, lw=0, zorder=0)
    axes.set_ylim(bottom, top)


def _reading(each: Condition, states: set[int]) -> list[bool]:
    """Which clauses read some of those states, and nothing else."""
    first = each.definitions.first
    reads = ({i for i in each.definitions.reads(node) if i < first} for node in each.clauses)
    return [bool(own) and own <= states for own in reads]


def _broken(plant: Plant, each: Condition, values: dict[int, np.ndarray]) -> np.ndarray:
    """Where a clause that reads only the given states fails."""
    states = np.zeros((*next(iter(values.values())).shape, plant.states))
    for index, own in values.items():
        states[..., index] = own
    margins = each.margins(states, np.zeros(len(plant.exogenous) + plant.interface.actions.size))
    return np.asarray(~(margins[..., _reading(each, set(values))] >= 0).all(-1))


def _shade_clauses(axes: Any, plant: Plant, each: Condition, index: int) -> None:
    """The values of one state that a requirement rules out, while it applies."""
    low, high = axes.get_ylim()
    values = np.linspace(2 * low - high, 2 * high - low, 3 * _RESOLUTION)
    broken = _broken(plant, each, {index: values})
    edges = values[1:][broken[1:] != broken[:-1]]
    room = 0.06 * (high - low)
    _shade(axes, each, plant.interface.dt or 1, values, broken)
    axes.set_ylim(edges.min(initial=low + room) - room, edges.max(initial=high - room) + room)


def _shade(
    axes: Any, each: Condition, period: float, values: np.ndarray, broken: np.ndarray
) -> None:
    """An instant is drawn as a narrow band. A goal rules nothing out, so it only has its edges."""
    (begin, end), window = axes.get_xlim(), each.window
    first, last = window.first * period, min(window.last * period, end)
    if not broken.any() or first > end * (1 + 1e-9):
        return
    if window.some:
        axes.hlines(values[1:][broken[1:] != broken[:-1]], first, last, GUIDE, "--", lw=1)
        axes.axvline(last, color=GUIDE, lw=1, ls="--", clip_on=False)
    else:
        first = min(first, last - 0.02 * (end - begin))
        axes.fill_betweenx(values, first, last, where=broken, color=UNSAFE, lw=0, zorder=0)
    axes.set_xlim(begin, end)


def _plane_of(plant: Plant, each: Condition) -> tuple[int, ...] | None:
    for node in each.clauses:
        reads = sorted(i for i in each.definitions.reads(node) if i < each.definitions.first)
        if len(reads) == 2 and reads[1] < plant.states:
            return tuple(reads)
    return None


def _draw_plane(
    axes: Any, plant: Plant, runs: Courses, pair: tuple[int, ...], outline: Outline | None
) -> None:
    """What is ruled out for long is shaded, and the edge of a goal is dashed."""
    _plot(axes, runs, lambda course: course.states[:, pair].T)
    if outline is not None:
        for (left, bottom), (right, top) in outline.hull[..., pair]:
            axes.fill_between([left, right], bottom, top, **_ENCLOSURE)
    axes.margins(0.2)
    spans = (
        np.linspace(low, high, _RESOLUTION) for low, high in (axes.get_xlim(), axes.get_ylim())
    )
    x, y = np.meshgrid(*spans)
    for each in plant.requirements:
        broken = _broken(plant, each, dict(zip(pair, (x, y), strict=True)))
        if broken.any() and not broken.all():
            if each.window.some or each.window.first:
                axes.contour(x, y, broken, [0.5], colors=GUIDE, linewidths=1, linestyles="--")
            else:
                axes.contourf(x, y, broken, [0.5, 1], colors=UNSAFE, zorder=0)
    axes.set(
        xlabel=shortened(plant.state_names[pair[0]]), ylabel=shortened(plant.state_names[pair[1]])
    )
