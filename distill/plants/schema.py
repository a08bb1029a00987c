"""The keys of a plant's TOML file."""

import math
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from distill.core.schema import MAX_STATES, Finite, Horizon, NonNegative, Positive, Schema
from distill.plants.stepping import MAX_SUBSTEPS

FORMAT = 3
SteppingName = Literal["euler", "continuous"]
MAX_DEFINITIONS, MAX_REQUIREMENTS = 1024, 100
# A proof's work grows steeply with the ranges, and each sample of delay is one more state.
MAX_RANGES, MAX_DISTURBANCES, MAX_DELAY = 12, 32, 32


def _ordered(bounds: list[float]) -> list[float]:
    if len(bounds) != 2 or any(map(math.isnan, bounds)):
        raise ValueError(f"expected two numbers, [low, high]; got {bounds[:5]}.")
    if bounds[0] > bounds[1] or bounds[0] == math.inf or bounds[1] == -math.inf:
        fault = "is above" if bounds[0] > bounds[1] else "is as endless as"
        raise ValueError(f"low ({bounds[0]:g}) {fault} high ({bounds[1]:g}).")
    return bounds


def _window(times: list[float]) -> list[float]:
    if len(times) != 2 or not 0 <= times[0] < math.inf or math.isnan(times[1]):
        raise ValueError(f"expected two times from 0 on, [start, end]; got {times[:5]}.")
    if times[1] < times[0]:
        raise ValueError(f"the window ends ({times[1]:g}) before it starts ({times[0]:g}).")
    return times


def _as_text(value: Any) -> Any:
    return repr(value) if type(value) in (int, float) else value


def _in_lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _as_range(value: Any) -> Any:
    if type(value) in (int, float):
        return [value, value]
    if not isinstance(value, list):
        raise ValueError(f"expected a number, or a range [low, high]; got {value!r:.60}.")
    return value


def _finite(bounds: list[float]) -> list[float]:
    if not all(map(math.isfinite, bounds)):
        raise ValueError(f"expected finite numbers; got {bounds[:5]}.")
    return bounds


def _not_one_number(value: Any) -> Any:
    if type(value) in (int, float):
        raise ValueError(
            f"expected a range. For ± {abs(value):g}, write [{-abs(value):g}, {abs(value):g}]."
        )
    return value


def _not_a_range(value: Any) -> Any:
    if isinstance(value, list):
        raise ValueError(f"expected one number, which stands for ± that; got {value[:5]}.")
    return value


def _as_sensor(value: Any) -> Any:
    return value if isinstance(value, dict) else {"reads": value}


def _whole_samples(value: Any) -> Any:
    if type(value) not in (int, float) or not 0 <= value <= MAX_DELAY or value % 1:
        raise ValueError(
            f"expected a whole number of samples from 0 to {MAX_DELAY}, and not a time; "
            f"got {value!r:.60}."
        )
    return value


Bounds = Annotated[list[float], AfterValidator(_ordered)]
FiniteBounds = Annotated[list[float], AfterValidator(_finite), AfterValidator(_ordered)]
Amplitude = Annotated[NonNegative, BeforeValidator(_not_a_range)]
Expression = Annotated[str, BeforeValidator(_as_text)]


class _State(Schema):
    dynamics: Expression | None = None
    initial: FiniteBounds
    safe: Bounds | None = None
    disturbance: Amplitude = 0.0


class _Action(Schema):
    limits: Bounds
    delay: Annotated[int, BeforeValidator(_whole_samples)] = 0


class _Sensor(Schema):
    reads: Expression
    noise: Amplitude = 0.0
    resolution: NonNegative = 0.0


class Entry(Schema):
    """Of `[[requirements]]`."""

    holds: str
    during: Annotated[list[float], AfterValidator(_window)] | None = None
    by: NonNegative | None = None

    @model_validator(mode="after")
    def _has_one_window(self) -> "Entry":
        if self.during is not None and self.by is not None:
            raise ValueError("give during or by, not both.")
        return self


class PlantFile(Schema):
    format: int = FORMAT
    description: str = ""
    dt: Positive | None = None
    stepping: Annotated[SteppingName, BeforeValidator(_in_lower_case)] = "continuous"
    substeps: Annotated[int, Field(ge=1, le=MAX_SUBSTEPS)] | None = None
    horizon: Horizon | None = None
    cost: Expression | None = None
    unsafe_cost: NonNegative | None = None
    A: list[list[Finite]] | None = None
    B: list[list[Finite]] | None = None
    # A number is held as a range with no width.
    parameters: dict[str, Annotated[FiniteBounds, BeforeValidator(_as_range)]] = Field(
        default_factory=dict
    )
    disturbances: dict[str, Annotated[FiniteBounds, BeforeValidator(_not_one_number)]] = Field(
        default_factory=dict, max_length=MAX_DISTURBANCES
    )
    states: dict[str, _State] = Field(min_length=1)
    actions: dict[str, _Action] = Field(min_length=1, max_length=MAX_STATES)
    definitions: dict[str, Expression] = Field(default_factory=dict, max_length=MAX_DEFINITIONS)
    observations: dict[str, Expression] | None = Field(None, min_length=1, max_length=MAX_STATES)
    sensors: dict[str, Annotated[_Sensor, BeforeValidator(_as_sensor)]] | None = Field(
        None, min_length=1, max_length=MAX_STATES
    )
    requirements: list[Entry] = Field(default_factory=list, max_length=MAX_REQUIREMENTS)

    @model_validator(mode="after")
    def _stepping_fits(self) -> "PlantFile":
        if "stepping" in self.model_fields_set and self.dt is None:
            raise ValueError(f'stepping = "{self.stepping}" needs dt, the control period.')
        if self.substeps and not self.continuous:
            raise ValueError('substeps needs dt, and stepping = "continuous".')
        return self

    @model_validator(mode="after")
    def _ranges_are_few(self) -> "PlantFile":
        if (count := sum(low < high for low, high in self.parameters.values())) > MAX_RANGES:
            raise ValueError(
                f"parameters: {count:,} have a range; the limit is {MAX_RANGES}. "
                "Give a single value to those that matter least."
            )
        return self

    @property
    def continuous(self) -> bool:
        return self.dt is not None and self.stepping == "continuous"
