"""An environment and a teacher, opened together and checked against each other."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import Field, field_validator
from torch import Tensor

from distill.controller import LinearController
from distill.core import bundled
from distill.core.config import Config, load_config
from distill.core.devices import resolve_device
from distill.core.errors import DistillError, warn
from distill.core.files import PathLike, sha256
from distill.core.schema import Schema, split_off, validate
from distill.core.settings import given
from distill.core.spaces import Interface
from distill.sim.environment import Environment, PlantEnvironment
from distill.sim.gym_batch import GymEnvironment
from distill.sim.gym_source import GymSource, versions_with
from distill.sim.plant import Plant
from distill.sim.resolve import EnvLike, Source, interface_of, is_builtin, resolve_env, source_for
from distill.sim.rollout import Driver, Episodes, Hardware, moments_of, run_episodes
from distill.teachers import teacher as teachers
from distill.teachers.binding import SizeMismatch
from distill.teachers.loading import locate, teacher_from_file, teacher_from_object
from distill.teachers.teacher import Options, Teacher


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


@dataclass(frozen=True)
class Task:
    """Use it in a `with` block, which stops its workers at the end."""

    source: Source
    env: Environment
    teacher: Teacher | None
    horizon: int
    workers: int | None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.env.close()

    @property
    def interface(self) -> Interface:
        return self.env.interface

    @property
    def device(self) -> torch.device:
        return self.env.device

    def episodes_within_memory(self, wanted: int) -> int:
        """Fewer episodes for a plant so large or so slow that their states would not fit."""
        return max(min(wanted, 30_000_000 // (self.horizon * (self.interface.states + 4))), 1)

    def need_teacher(self) -> Teacher:
        if self.teacher is None:
            raise DistillError(
                f"There is no teacher for {self.source.name}. Give one with --teacher."
            )
        return self.teacher

    def run_teacher(
        self,
        seeds: np.ndarray,
        states: np.ndarray | None = None,
        hardware: Hardware | None = None,
        record: bool = True,
    ) -> Episodes:
        teacher = self.need_teacher()
        driver = Driver(
            lambda now: teachers.outputs(teacher, now.frames, now.step), teachers.depth(teacher)
        )
        record = record or self.env.plant is None  # cheap there, and needed for the warning
        episodes = run_episodes(
            self.env, driver, seeds, self.horizon, states=states, hardware=hardware, record=record
        )
        if record:
            teachers.warn_of_frozen_features(teacher, episodes.trace.states)
        return episodes

    def run_student(
        self,
        controller: LinearController,
        seeds: np.ndarray,
        states: np.ndarray | None = None,
        hardware: Hardware | None = None,
        record: bool = False,
    ) -> Episodes:
        matrix = torch.tensor(controller.matrix, dtype=torch.float64, device=self.device)
        low, high = (
            matrix.new_tensor(controller.action.low),
            matrix.new_tensor(controller.action.high),
        )
        weights, bias = matrix[:, :-1].T, matrix[:, -1]
        driver = Driver(lambda now: (now.frames[:, -1] @ weights + bias).clamp(low, high))
        return run_episodes(
            self.env, driver, seeds, self.horizon, states=states, hardware=hardware, record=record
        )

    def label(self, states: Tensor, step: Tensor) -> Tensor:
        """The teacher's outputs [N, m] along episodes that stand in order of time."""
        teacher = self.need_teacher()
        seen = moments_of(states, step, teachers.depth(teacher))
        return teachers.outputs(teacher, seen.frames, step)


def _make_environment(source: Source, setup: Setup) -> Environment:
    if isinstance(source, Plant):
        return PlantEnvironment(source, resolve_device(setup.device))
    return GymEnvironment(source, resolve_device(setup.device), setup.workers)


def open_task(
    source: Source,
    teacher: Any,
    setup: Setup,
    config: Config,
    horizon: int | None,
    controller: LinearController | None = None,
) -> Task:
    """Without a teacher, take the config's `model_path`, which built-in plants have.

    A `controller` that is to run on the task is checked against the environment.
    """
    env = _make_environment(source, setup)
    if controller is not None:
        controller.check_fits(env.interface)
    if teacher is None:
        teacher = config.model_path
    opened = None if teacher is None else open_teacher(teacher, source, env.interface, setup)
    return Task(source, env, opened, horizon or env.interface.horizon, setup.workers)


def config_for(source: Source, setup: Setup) -> Config:
    """A user's plant that shares a built-in plant's name does not get that plant's entry."""
    return load_config(
        source.name, setup.config, use_bundled=is_builtin(source) or isinstance(source, GymSource)
    )


def reopen_task(
    controller: LinearController,
    env: EnvLike | None,
    teacher: Any,
    setup: Setup,
    horizon: int | None,
) -> Task:
    """The task that a controller was fitted on, unless `env` or `teacher` say otherwise."""
    source = source_for(controller, env, setup.env_kwargs, setup.trust)
    config = config_for(source, setup)
    if teacher is None and controller.teacher:
        teacher, setup = _stored_teacher(controller.teacher, setup)
        config = replace(config, model_path=None)
    if horizon is None and isinstance(stored := controller.settings.get("horizon"), int):
        horizon = max(stored, 1)
    return open_task(source, teacher, setup, config, horizon, controller)


def _stored_teacher(record: dict[str, Any], setup: Setup) -> tuple[Path | None, Setup]:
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
