"""Validation of files and settings, with errors that give the key and what was expected."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from distill.core.errors import DistillError, suggest

MAX_STATES, MAX_REGIONS, MAX_HORIZON = 1024, 64, 1_000_000
Finite = Annotated[float, Field(allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Horizon = Annotated[int, Field(ge=1, le=MAX_HORIZON)]


class Schema(BaseModel):
    """A frozen record that refuses unknown keys, and suggests the nearest."""

    model_config = ConfigDict(frozen=True, defer_build=True, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                hint = suggest(str(key), cls.model_fields)
                expected = hint or f" Expected one of: {', '.join(cls.model_fields)}."
                raise ValueError(f"unknown key {key!r}.{expected}")
        return data


S = TypeVar("S", bound=BaseModel)


def validate(schema: type[S], data: Any, source: object) -> S:
    """Check `data`, which came from `source`, and report its first fault in one line."""
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(str(part) for part in fault["loc"])
        if fault["type"] == "value_error":
            reason = str(fault["ctx"]["error"])
        elif fault["type"] == "missing":
            reason = "this is required, and missing."
        else:
            expected = "Input should be a table" if fault["type"] == "model_type" else fault["msg"]
            reason = f"{expected.replace('Input should', 'should')}; got {fault['input']!r:.60}."
        raise DistillError(f"{source}: {key + ': ' if key else ''}{reason}") from None


def split_off(
    schema: type[S], keywords: dict[str, Any], source: object
) -> tuple[S, dict[str, Any]]:
    """Validate the keywords that belong to `schema`, and return the others too."""
    own = {key: value for key, value in keywords.items() if key in schema.model_fields}
    return validate(schema, own, source), {k: v for k, v in keywords.items() if k not in own}


def check_format(number: Any, newest: int, source: object) -> None:
    """Refuse a file by its format number, before its keys are looked at."""
    if type(number) is not int or number < 1:
        raise DistillError(f"{source}: format should be a whole number from 1; got {number!r:.40}.")
    if number > newest:
        raise DistillError(
            f"{source} has format {number}, and this release reads up to format {newest}. "
            "Upgrade distill."
        )


def check_state_count(count: int, source: object) -> None:
    if count > MAX_STATES:
        raise DistillError(f"{source} has {count:,} states; the limit is {MAX_STATES:,}.")
