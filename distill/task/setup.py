"""The keywords that say how to open an environment and a teacher."""

import os
from typing import Annotated, Any

import torch
from pydantic import Field, field_validator

from distill.core.schema import Schema, split_off
from distill.core.settings import given
from distill.teachers.teacher import Options


class Setup(Schema):
    """How to open the environment and the teacher. Every public function takes these keywords."""

    device: str = "auto"
    env_kwargs: dict[str, Any] | None = None
    activation: str | None = None
    squash: str | None = None
    normalize: str | bool | None = None
    trust: bool = False
    config: str | None = None
    workers: Annotated[int, Field(ge=1, le=4096)] | None = None

    @field_validator("device", "normalize", "config", mode="before")
    @classmethod
    def _as_text(cls, value: Any) -> Any:
        return str(value) if isinstance(value, os.PathLike | torch.device) else value

    @property
    def teacher_options(self) -> Options:
        return Options(self.activation, self.squash, self.normalize, self.trust)


def split_setup(keywords: dict[str, Any], caller: str) -> tuple[Setup, dict[str, Any]]:
    """Separate the keywords of `Setup` from the rest, dropping those that are None."""
    return split_off(Setup, given(**keywords), caller)
