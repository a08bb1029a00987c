"""A teacher from what a user gave, or from what a controller stored."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from distill.core import bundled
from distill.core.errors import DistillError, warn
from distill.core.files import sha256
from distill.core.progress import note
from distill.core.schema import validate
from distill.core.settings import given
from distill.core.spaces import Interface
from distill.sim.gym.source import GymSource, versions_with
from distill.task.setup import Setup
from distill.task.sources import Source
from distill.teachers import teacher as teachers
from distill.teachers.binding import (
    SizeMismatch,
    refuse_idle_flags,
    refuse_missing_wrappers,
    task_of,
)
from distill.teachers.guesses import expecting, taken_as_read
from distill.teachers.loading import KEPT_OPTIONS, locate, teacher_from_file, teacher_from_object
from distill.teachers.surroundings import trained_with
from distill.teachers.teacher import Teacher


def open_teacher(
    teacher: Any,
    source: Source | None,
    env: Interface | None,
    setup: Setup,
    stored: dict[str, Any] | None = None,
) -> Teacher | None:
    """One that a controller `stored` was looked into then, and is taken as it was."""
    env = env and env.for_teacher
    opened = None if teacher is None else _opened(teacher, source, env, setup)
    flags = given(**{key: getattr(setup, key) for key in (*KEPT_OPTIONS, "expected_return")})
    kept = stored or {}
    refuse_idle_flags(opened, {key: flags[key] for key in flags if flags[key] != kept.get(key)})
    if opened and stored:
        opened = _as_stored(opened, stored)
    elif opened and setup.expected_return is None:
        refuse_missing_wrappers(opened, env)
    if opened and setup.expected_return is not None:
        opened = expecting(opened, setup.expected_return)
    return opened


def _opened(teacher: Any, source: Source | None, env: Interface | None, setup: Setup) -> Teacher:
    try:
        if isinstance(teacher, str | os.PathLike):
            return teacher_from_file(locate(Path(teacher)), env, setup)
        assert env is not None
        return teacher_from_object(teacher, env, setup)
    except SizeMismatch as error:
        ids = [source.name] if isinstance(source, GymSource) else []
        ids += [error.trained_on] if error.trained_on and error.trained_on not in ids else []
        fitting = next(filter(None, (versions_with(name, error.states) for name in ids)), None)
        hint = f" It was trained on {error.trained_on}." if error.trained_on else ""
        raise DistillError(f"{error}{hint}{f' Try {fitting}.' if fitting else ''}") from None


def as_trained(source: GymSource, teacher: Any) -> GymSource:
    """With the options that a Zoo agent's environment had, unless the user gave their own."""
    if (
        not isinstance(teacher, str | os.PathLike)
        or (path := locate(Path(teacher))).suffix != ".zip"
    ):
        return source
    name, kwargs = trained_with(path)
    kwargs = {key: kwargs[key] for key in kwargs if key not in (*source.kwargs, "render_mode")}
    if not kwargs:
        return source
    if not isinstance(source.target, str) or task_of(name or source.name) != task_of(source.name):
        warn(f"{path.name} was trained with env_kwargs {json.dumps(kwargs)}, not applied here.")
        return source
    note(f"Making {source.name} with {json.dumps(kwargs)}, as in training (--env-kwargs).")
    return replace(source, kwargs=kwargs | source.kwargs)


def _as_stored(teacher: Teacher, record: dict[str, Any]) -> Teacher:
    """Refuse it where its weights or statistics, in files of their own, have changed."""
    now = teachers.record(teacher)
    same_statistics = now.get("normalize") == record.get("normalize")
    if "normalised_by" in record and "normalised_by" not in now and "normalize" not in now:
        raise DistillError(
            f"{teacher.name} took its statistics from a NormalizeObservation wrapper, which this "
            "environment lacks. Leave --env out, or name them with --normalize."
        )
    key = "companions_sha256"
    if key in record and same_statistics and now.get(key) != record[key]:
        raise DistillError(
            f"The weights or statistics beside {teacher.name} have changed since this controller "
            "was fitted. To use them as they are now, name it with --teacher."
        )
    return taken_as_read(teacher)


def stored_teacher(record: dict[str, Any], setup: Setup) -> tuple[Path | None, Setup]:
    kept = {key: record.get(key) for key in KEPT_OPTIONS}
    setup = validate(Setup, given(**kept) | setup.model_dump(exclude_none=True), "teacher")
    if record.get("bundled") in bundled.plant_names():
        path = bundled.ENVS / f"{record['bundled']}.safetensors"
        if sha256(path) != record.get("sha256"):
            warn(f"The bundled {path.stem} controller is not the one this was fitted to.")
        return path, setup
    if not isinstance(record.get("path"), str):
        warn("The teacher was a Python object, so it is not stored. Give it again to compare.")
        return None, setup
    path = Path(record["path"])
    if not path.is_file():
        raise DistillError(f"The teacher {path} has moved or gone. Say where it is with --teacher.")
    if sha256(path) != record.get("sha256"):
        raise DistillError(
            f"The teacher {path} has changed since this controller was fitted. "
            "To use it as it is now, name it with --teacher."
        )
    return path, setup
