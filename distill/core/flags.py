"""`Option`, which makes a field of a `Schema` a flag, and `Flag`, which is what follows from it."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel

# The sections of `--help`, in order.
HEADINGS = MAIN, LAW, LOG, HARDWARE, RUN, OPENING, LONG, OPTIMISER = (
    "Options",
    "The law",
    "Logged data",
    "A real actuator and sensor",
    "Running",
    "Opening the teacher and environment",
    "Long searches on Gymnasium tasks",
    "The optimiser",
)
_USUAL_METAVARS = {int: "N", float: "X", Path: "FILE", list[str]: "A,B"}


@dataclass(frozen=True)
class Option:
    """Goes in a field's `Annotated`. The field itself gives the name, type, range and default.

    `default` describes a default of None in words. `spelling` replaces the flag that the name
    gives; `--no-NAME` sets the field to False. `examples` are the values of a free
    text that messages suggest, so that they are respelled with their flag.
    """

    help: str
    heading: str = MAIN
    metavar: str | None = None  # where the usual one for its type will not do
    default: str | None = None
    spelling: str | None = None
    examples: tuple[str, ...] = ()


@dataclass(frozen=True)
class Flag:
    """An `Option` together with its field."""

    keyword: str
    kind: Any  # the field's type, without its range and None; of a union, the first
    default: Any
    option: Option

    @property
    def names(self) -> list[str]:
        """The long one is last."""
        return (self.option.spelling or f"--{self.keyword.replace('_', '-')}").split()

    @property
    def metavar(self) -> str | None:
        return self.option.metavar or _USUAL_METAVARS.get(self.kind)

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.kind) if get_origin(self.kind) is Literal else ()

    @property
    def sets(self) -> bool | None:
        """What a flag that takes no value sets its field to. None where it takes one."""
        if self.names[-1].lstrip("-").startswith("no-"):
            return False
        return True if self.kind is bool else None

    @property
    def as_keyword(self) -> str:
        return self.keyword if self.sets is None else f"{self.keyword}={self.sets}"

    @property
    def help(self) -> str:
        shown = self.option.default
        if shown is None and self.default is not None and self.sets is None:
            shown = f"{self.default:g}" if isinstance(self.default, float) else str(self.default)
        return self.option.help if shown is None else f"{self.option.help}  [default: {shown}]"


def flags_of(schemas: Iterable[type[BaseModel]]) -> list[Flag]:
    """By heading, and within one as they are declared."""
    flags = [
        Flag(keyword, _bare(field.annotation), field.default, option)
        for schema in schemas
        for keyword, field in schema.model_fields.items()
        for option in field.metadata
        if isinstance(option, Option)
    ]
    return sorted(flags, key=lambda flag: HEADINGS.index(flag.option.heading))


def _bare(kind: Any) -> Any:
    if get_origin(kind) in (Annotated, Union, UnionType):
        return _bare(next(member for member in get_args(kind) if member is not NoneType))
    return kind
