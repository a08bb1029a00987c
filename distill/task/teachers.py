"""A teacher from what a user gave, or from what a controller stored."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from distill.core import bundled
from distill.core.errors import DistillError, warn
from distill.core.files import PathLike, sha256
from distill.core.progress import note
from distill.core.schema import validate
from distill.core.settings import given
from distill.core.spaces import Interface
from distill.sim.gym.source import GymSource, versions_with
from distill.task.setup import Setup, split_setup
from distill.task.sources import EnvLike, Source, interface_of, resolve_env
from distill.teachers import teacher as teachers
from distill.teachers.binding import SizeMismatch, task_of
from distill.teachers.loading import KEPT_OPTIONS, locate, teacher_from_file, teacher_from_object
from distill.teachers.surroundings import trained_with
from distill.teachers.teacher import Teacher


def open_teacher(teacher: Any, source: Source | None, env: Interface, setup: Setup) -> Teacher:
    try:
        if isinstance(teacher, str | os.PathLike):
            return teacher_from_file(locate(Path(teacher)), env, setup)
        return teacher_from_object(teacher, env, setup)
    except SizeMismatch as error:
        ids = [source.name] if isinstance(source, GymSource) else []
        ids += [error.trained_on] if error.trained_on and error.trained_on not in ids else []
        fitting = next(filter(None, (versions_with(name, error.states) for name in ids)), None)
        hint = f" It was trained on {error.trained_on}." if error.trained_on else ""
        raise DistillError(f"{error}{hint}{f' Try {fitting}.' if fitting else ''}") from None


def load_teacher(
    path: PathLike,
    env: EnvLike | None = None,
    *,
    activation: str | None = None,
    squash: str | None = None,
    normalize: PathLike | bool | None = None,
    trust: bool = False,
    env_kwargs: dict[str, Any] | None = None,
    layers: str | None = None,
    action_scale: float | Sequence[float] | None = None,
    action_offset: float | Sequence[float] | None = None,
) -> Teacher:
    """Open a trained controller in any supported format.

    `env` is needed where the file does not hold its action limits. `normalize` names a file of
    VecNormalize statistics, or is False to go without. `trust` allows archives that hold programs.
    `layers` spells out a state dict's forward pass. The output is multiplied by `action_scale`, and
    `action_offset` is added, last before the clip.
    """
    keywords: dict[str, Any] = {
        "activation": activation,
        "squash": squash,
        "normalize": normalize,
        "trust": trust,
    }
    keywords |= {"layers": layers, "action_scale": action_scale, "action_offset": action_offset}
    setup, _ = split_setup(keywords, "load_teacher")
    if env is None:
        return teacher_from_file(locate(Path(path)), None, setup)
    source = resolve_env(env, env_kwargs)
    source = as_trained(source, path) if isinstance(source, GymSource) else source
    return open_teacher(path, source, interface_of(source), setup)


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


def as_stored(teacher: Teacher, record: dict[str, Any]) -> Teacher:
    """Refuse it where its weights or statistics, in files of their own, have changed."""
    now = teachers.record(teacher)
    same_statistics = now.get("normalize") == record.get("normalize")
    key = "companions_sha256"
    if key in record and same_statistics and now.get(key) != record[key]:
        raise DistillError(
            f"The weights or statistics beside {teacher.name} have changed since this controller "
            "was fitted. To use them as they are now, name it with --teacher."
        )
    return teachers.without_doubts(teacher)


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
