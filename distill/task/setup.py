"""The keywords that say how to open an environment and a teacher."""

import os
from dataclasses import fields
from typing import Annotated, Any

import torch
from pydantic import Field, field_validator

from distill.core.schema import Finite, Schema, split_off
from distill.core.settings import given
from distill.readers.states import parse_numbers
from distill.teachers.teacher import Options

Numbers = Annotated[list[Finite], Field(min_length=1)]


class Setup(Schema):
    """How to open the environment and the teacher. Every public function takes these keywords."""

    device: str = "auto"
    env_kwargs: dict[str, Any] | None = None
    activation: str | None = None
    squash: str | None = None
    normalize: str | bool | None = None
    layers: Annotated[str, Field(min_length=1, max_length=10_000)] | None = None
    action_scale: Numbers | None = None
    action_offset: Numbers | None = None
    trust: bool = False
    config: str | None = None
    workers: Annotated[int, Field(ge=1, le=4096)] | None = None

    @field_validator("device", "normalize", "config", mode="before")
    @classmethod
    def _as_text(cls, value: Any) -> Any:
        return str(value) if isinstance(value, os.PathLike | torch.device) else value

    @field_validator("action_scale", "action_offset", mode="before")
    @classmethod
    def _as_numbers(cls, value: Any) -> Any:
        return None if value is None else parse_numbers(value, "it").tolist()

    @property
    def teacher_options(self) -> Options:
        return Options(**{field.name: getattr(self, field.name) for field in fields(Options)})


def split_setup(keywords: dict[str, Any], caller: str) -> tuple[Setup, dict[str, Any]]:
    """Separate the keywords of `Setup` from the rest, dropping those that are None."""
    return split_off(Setup, given(**keywords), caller)
