"""What every plot of a report shares."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

TEACHER, STUDENT, UNSAFE, GUIDE = "#e69f00", "#0072b2", "#f6d5d5", "#555555"
COLOURS = {"teacher": TEACHER, "controller": STUDENT, "shielded teacher": "#009e73"}
MOST_STATES, MOST_ACTIONS = 24, 12


class Panel(NamedTuple):
    """`draw` takes a figure or a part of one."""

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


def cut_note(names: Sequence[str], most: int) -> str:
    return f" The first {most} of {len(names)} are shown." if len(names) > most else ""
