"""The keywords that say how to open an environment and a teacher."""

import os
from typing import Any

import torch
from pydantic import field_validator

from distill.core.schema import split_off
from distill.core.settings import EnvOptions, TeacherOptions, Workers, given
from distill.readers.states import parse_numbers


class Setup(Workers, TeacherOptions, EnvOptions):
    """How to open the environment and the teacher. Every public function takes these keywords."""

    @field_validator("device", "normalize", "config", mode="before")
    @classmethod
    def _as_text(cls, value: Any) -> Any:
        return str(value) if isinstance(value, os.PathLike | torch.device) else value

    @field_validator("action_scale", "action_offset", mode="before")
    @classmethod
    def _as_numbers(cls, value: Any) -> Any:
        return None if value is None else parse_numbers(value, "it").tolist()


def split_setup(keywords: dict[str, Any], caller: str) -> tuple[Setup, dict[str, Any]]:
    """Separate the keywords of `Setup` from the rest, dropping those that are None."""
    return split_off(Setup, given(**keywords), caller)
