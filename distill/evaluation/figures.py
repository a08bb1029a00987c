"""What is measured of a controller, as typed records. Needs no torch.

A controller's `metrics` are the fields of several records side by side, so their names are stored
in files and printed as JSON. Its `history` is a list of points.
"""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, TypeVar, get_args

from pydantic import TypeAdapter, ValidationError

from distill.core.settings import given

Record = TypeVar("Record")
Figure = Literal["distance", "violation", "return"]
Origin = Literal["imitation", "zero"]


@dataclass(frozen=True)
class Performance:
    """One policy over some episodes. `safe_rate` is None where there is no plant.

    `worst` lists the lowest returns, each with its `reset_seed`, `return` and `length`.
    `requirements` gives for each `requirement` of a plant the share `met`, and the `least_margin`.
    `return_iqm` is the interquartile mean. `success_rate` is the share of episodes that end with
    `is_success`, where the environment tells it. `returns` has each episode's, in order.
    """

    return_mean: float
    return_std: float
    return_stderr: float | None
    return_min: float
    length_mean: float
    safe_rate: float | None
    worst: list[dict[str, Any]]
    requirements: list[dict[str, Any]] = field(default_factory=list)
    return_iqm: float | None = None
    success_rate: float | None = None
    returns: list[float] = field(default_factory=list, repr=False)


@dataclass(frozen=True)
class Switching:
    """How a controller used its regions. The rows of a log give only the shares.

    A jump is the largest change in any action, from the step before a switch to the step after.
    """

    shares: list[float]  # of the time
    switches_per_step: float | None = None
    switches_per_second: float | None = None
    largest_jump: float | None = None


@dataclass(frozen=True)
class Regions:
    switching: Switching


@dataclass(frozen=True)
class Evaluation:
    """What is missing, such as the student when only a teacher was evaluated, is None.

    `difference_stderr` is of the difference between their returns, episode by episode.
    """

    teacher: Performance | None
    student: Performance | None
    policy_distance: float | None
    r_squared: float | None
    rms_error: list[float] | None
    episodes: int
    device: str
    teacher_name: str | None = None
    switching: Switching | None = None
    difference_stderr: float | None = None


@dataclass(frozen=True, kw_only=True)
class Gap:
    """A mean return R against the teacher's R*, with intervals [low, high].

    `share` is 1 + (R − R*) / |R*|, and `difference` is R − R*. What has no meaning is None.
    """

    share: float | None = None
    share_interval: list[float] | None = None
    difference: float | None = None
    difference_interval: list[float] | None = None


@dataclass(frozen=True)
class Contender(Gap):
    name: str
    student: Performance
    policy_distance: float | None
    coefficients: int  # that are not zero


@dataclass(frozen=True)
class Pooled(Gap):
    """Fits that differ only in their seed, over all their episodes."""

    names: list[str]
    return_mean: float
    return_iqm: float
    safe_rate: float | None
    success_rate: float | None
    policy_distance: float | None
    coefficients: int  # the most of any


@dataclass(frozen=True)
class Comparison:
    teacher: Performance | None
    controllers: list[Contender]
    pooled: list[Pooled]
    episodes: int
    device: str
    teacher_name: str | None


@dataclass(frozen=True)
class TeacherName:
    teacher_name: str


@dataclass(frozen=True)
class Distance:
    """The policy distance with its scale. The scale is None where it has no meaning."""

    policy_distance: float
    r_squared: float | None
    rms_error: list[float] | None  # per action


@dataclass(frozen=True)
class Yardstick:
    least_squares_distance: float


@dataclass(frozen=True)
class HeldOut:
    """How a fit to a log was measured. It has no episodes."""

    state_spread: list[float]
    rows: int
    held_out_rows: int
    fitted_distance: float | None = None
    teacher: None = None
    student: None = None


@dataclass(frozen=True)
class RestingPoint:
    equilibrium: list[float] | None
    equilibrium_is_safe: bool | None
    spectral_radius: float
    equilibrium_names: list[str] | None = None  # where the states are not what is observed
    equilibrium_on_boundary: bool = False  # between regions


@dataclass(frozen=True)
class Standing:
    """A controller near the state that is refined around, and then on fresh episodes."""

    local_distance: float
    local_return: float
    policy_distance: float
    return_mean: float
    return_stderr: float | None
    safe_rate: float | None
    requirements: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class Refinement:
    before: Standing
    after: Standing


@dataclass(frozen=True)
class Descent:
    """Of a search on return: the start that its result came from, and whether it ended early.

    `found_at_step` is the environment step at which a Gymnasium task's result was first validated.
    """

    descends_from: Origin
    at_highest_return: bool = False
    found_at_step: int | None = None


@dataclass(frozen=True)
class Work:
    device: str
    env_steps: int


@dataclass(frozen=True)
class Timing:
    seconds: float


@dataclass(frozen=True)
class Interrupted:
    interrupted: Literal[True]


def to_metrics(*records: Any) -> dict[str, Any]:
    """Without each episode's return, which would fill a controller's file."""

    def brief(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {key: value for key, value in pairs if key != "returns"}

    return brief(
        [pair for own in records if own for pair in asdict(own, dict_factory=brief).items()]
    )


def read(kind: type[Record], metrics: dict[str, Any]) -> Record | None:
    """The record of that kind, or None where `metrics` do not hold a whole one."""
    try:
        return TypeAdapter(kind).validate_python(metrics)
    except ValidationError:
        return None


@dataclass(frozen=True)
class Point:
    """Where a search stood after one generation."""

    stage: str
    generation: int
    figure: Figure
    value: float
    update_ratio: float | None = None
    steps: int | None = None  # of the environment


def to_history(points: Iterable[Point]) -> list[dict[str, Any]]:
    return [
        {"stage": p.stage, "generation": p.generation, p.figure: p.value}
        | given(update_ratio=p.update_ratio, steps=p.steps)
        for p in points
    ]


def read_history(history: list[Any]) -> list[Point]:
    """The points that can be drawn."""
    points = (
        read(Point, entry | {"figure": figure, "value": entry[figure]})
        for figure in get_args(Figure)
        for entry in history
        if isinstance(entry, dict) and figure in entry
    )
    return [point for point in points if point and math.isfinite(point.value)]
