"""A teacher from what a user gave, or from what a controller stored."""

import os
from pathlib import Path
from typing import Any

from distill.core import bundled
from distill.core.errors import DistillError, warn
from distill.core.files import PathLike, sha256
from distill.core.schema import validate
from distill.core.settings import given
from distill.core.spaces import Interface
from distill.sim.gym.source import GymSource, versions_with
from distill.task.setup import Setup, split_setup
from distill.task.sources import EnvLike, Source, interface_of, resolve_env
from distill.teachers.binding import SizeMismatch
from distill.teachers.loading import locate, teacher_from_file, teacher_from_object
from distill.teachers.teacher import Teacher


def open_teacher(teacher: Any, source: Source | None, env: Interface, setup: Setup) -> Teacher:
    try:
        if isinstance(teacher, str | os.PathLike):
            return teacher_from_file(locate(Path(teacher)), env, setup.teacher_options)
        return teacher_from_object(teacher, env, setup.teacher_options)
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
) -> Teacher:
    """Open a trained controller in any supported format.

    `env` is needed where the file does not hold its action limits. `normalize` names a file of
    VecNormalize statistics, or is False to go without. `trust` allows archives that hold programs.
    """
    keywords = {"activation": activation, "squash": squash, "normalize": normalize, "trust": trust}
    setup, _ = split_setup(keywords, "load_teacher")
    if env is None:
        return teacher_from_file(locate(Path(path)), None, setup.teacher_options)
    source = resolve_env(env, env_kwargs)
    return open_teacher(path, source, interface_of(source), setup)


def stored_teacher(record: dict[str, Any], setup: Setup) -> tuple[Path | None, Setup]:
    kept = {key: record.get(key) for key in ("activation", "squash", "normalize")}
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
