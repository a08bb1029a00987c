"""What is measured of a controller, as typed records. Needs no torch.

`Figures` holds all of them. A controller's `metrics` are its parts' fields side by side, so those
names are stored in files and printed as JSON. A controller's `history` is a list of points.
"""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
from functools import cache
from typing import Any, Literal, Self, get_args

from pydantic import TypeAdapter, ValidationError

from distill.core.settings import given
from distill.verification.verdicts import Statement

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


@dataclass(frozen=True, kw_only=True)
class Shielded(Performance):
    """A teacher behind a shield, which stepped in at that share of its steps."""

    interventions: float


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
class Evaluation:
    """What is missing, such as the student when only a teacher was evaluated, is None.

    `difference_stderr` is of the difference between their returns, episode by episode. On a rig,
    `own_distance` is the policy distance along the student's episodes, and not the teacher's.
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
    own_distance: float | None = None
    shielded: Shielded | None = None


@dataclass(frozen=True, kw_only=True)
class Gap:
    """A mean return R against the teacher's R*, with intervals [low, high].

    `share` is 1 + (R − R*) / |R*|, and `difference` is R − R*. What has no meaning is None.
    """

    share: float | None = None
    share_interval: list[float] | None = None
    difference: float | None = None
    difference_interval: list[float] | None = None


@dataclass(frozen=True, kw_only=True)
class ShieldedContender(Shielded, Gap):
    pass


@dataclass(frozen=True)
class Contender(Gap):
    name: str
    student: Performance
    policy_distance: float | None
    coefficients: int  # that are not zero
    shielded: ShieldedContender | None = None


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
class Distance:
    """The policy distance with its scale. The scale is None where it has no meaning."""

    policy_distance: float
    r_squared: float | None
    rms_error: list[float] | None  # per action


@dataclass(frozen=True)
class Baseline:
    """The policy distance of plain least squares, on the same states."""

    least_squares_distance: float


@dataclass(frozen=True)
class HeldOut:
    """How a fit to a log was measured. It has no episodes."""

    state_spread: list[float]
    rows: int
    held_out_rows: int
    fitted_distance: float | None = None
    columns: dict[str, list[str]] | None = None  # under "states", "actions" and "unused"
    teacher: None = None
    student: None = None


@dataclass(frozen=True)
class Equilibrium:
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


@dataclass(frozen=True, kw_only=True)
class Figures:
    """All that is known of one controller. A part that was not measured is None."""

    evaluation: Evaluation | None = None
    refinement: Refinement | None = None
    distance: Distance | None = None
    baseline: Baseline | None = None
    held_out: HeldOut | None = None
    work: Work | None = None
    teacher_name: str | None = None
    switching: Switching | None = None
    equilibrium: Equilibrium | None = None
    statement: Statement | None = None
    descent: Descent | None = None
    obstacles: list[str] | None = None  # where no law is safe: without any one of them, one is
    memory_reasons: list[str] | None = None  # sentences on why the law has the memory it has
    reading_bounds: list[list[float]] | None = None  # [2, n] in the data, where there is no plant
    seconds: float | None = None
    interrupted: bool | None = None

    @classmethod
    def of(cls, run: Evaluation) -> Self:
        """An evaluation, with the distance, teacher's name and switching that it holds."""
        distance = None
        if run.policy_distance is not None:
            distance = Distance(run.policy_distance, run.r_squared, run.rms_error)
        return cls(
            evaluation=run,
            distance=distance,
            teacher_name=run.teacher_name,
            switching=run.switching,
        )

    def to_metrics(self) -> dict[str, Any]:
        """Without each episode's return, which would fill a controller's file."""

        def brief(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            return {key: value for key, value in pairs if key != "returns"}

        metrics: dict[str, Any] = {}
        for name, part in given(**asdict(self, dict_factory=brief)).items():
            metrics |= {name: part} if name in _UNDER_ONE_KEY else part
        return metrics

    @classmethod
    def from_metrics(cls, metrics: dict[str, Any]) -> Self:
        """A file may be old or edited, so a part that is incomplete or malformed is None."""
        parts = {}
        for part in fields(cls):
            stored = metrics.get(part.name) if part.name in _UNDER_ONE_KEY else metrics
            parts[part.name] = _parsed(part.type, stored)
        return cls(**parts)


# In `metrics`, these parts are one key each. Every other part is a key for each of its fields.
_UNDER_ONE_KEY = (
    "teacher_name",
    "switching",
    "obstacles",
    "memory_reasons",
    "reading_bounds",
    "seconds",
    "interrupted",
)
_adapter = cache(TypeAdapter)


def _parsed(kind: Any, stored: Any) -> Any:
    try:
        return _adapter(kind).validate_python(stored)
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
        _parsed(Point, entry | {"figure": figure, "value": entry[figure]})
        for figure in get_args(Figure)
        for entry in history
        if isinstance(entry, dict) and figure in entry
    )
    return [point for point in points if point and math.isfinite(point.value)]
