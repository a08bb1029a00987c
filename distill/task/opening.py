"""Opening a task: the one place that decides between a plant and a Gymnasium environment."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from distill.core.config import Config, load_config
from distill.core.devices import check_device
from distill.core.files import PathLike
from distill.laws.controller import Controller, kept_settings
from distill.plants.plant import Plant
from distill.sim.environment import PlantEnvironment
from distill.sim.gym.environment import GymEnvironment
from distill.sim.gym.source import GymSource
from distill.task.guesses import refuse_open_questions
from distill.task.setup import Setup, split_setup
from distill.task.sources import EnvLike, Source, interface_of, is_builtin, resolve_env, source_for
from distill.task.task import GymTask, PlantTask, Task
from distill.task.teachers import as_trained, open_teacher, stored_teacher
from distill.teachers.teacher import Teacher


def open_task(
    source: Source,
    teacher: Any,
    setup: Setup,
    config: Config,
    horizon: int | None,
    controller: Controller | None = None,
    stored: bool = False,
) -> Task:
    """Without a teacher, take the config's `model_path`, which built-in plants have.

    A `controller` that is to run on the task is checked against the environment. A teacher
    that it `stored` has been looked into before, and is taken as it was then.
    """
    check_device(setup.device)
    teacher = config.model_path if teacher is None else teacher
    task: Task
    if isinstance(source, Plant):
        source.check_horizon(horizon or source.interface.horizon)
        task = PlantTask(source, PlantEnvironment(source))
    else:
        source = source if stored else as_trained(source, teacher)
        env = GymEnvironment(source, setup.workers)
        task = GymTask(replace(source, title=env.interface.name), env, workers=setup.workers)
    if controller is not None:
        controller.check_fits(task.interface)
    record = controller.teacher if controller and stored else None
    opened = open_teacher(teacher, source, task.interface, setup, record)
    return replace(task, teacher=opened, horizon=horizon or task.interface.horizon)


def config_for(source: Source, setup: Setup) -> Config:
    """A user's plant that shares a built-in plant's name does not get that plant's entry."""
    if isinstance(source, Plant):
        return load_config(source.name, setup.config, is_builtin(source), source.initial)
    return load_config(source.name, setup.config)


def reopen_task(
    controller: Controller,
    env: EnvLike | None,
    teacher: Any,
    setup: Setup,
    horizon: int | None,
) -> Task:
    """The task that a controller was fitted on, unless `env` or `teacher` say otherwise."""
    source = source_for(controller, env, setup.env_kwargs, setup.trust)
    config = config_for(source, setup)
    if stored := teacher is None and bool(controller.teacher):
        teacher, setup = stored_teacher(controller.teacher, setup)
        config = replace(config, model_path=None)
    if horizon is None and (kept := kept_settings(controller).horizon) is not None:
        horizon = max(kept, 1)
    return open_task(source, teacher, setup, config, horizon, controller, stored)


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
    source = None if env is None else resolve_env(env, env_kwargs)
    source = as_trained(source, path) if isinstance(source, GymSource) else source
    teacher = open_teacher(Path(path), source, interface_of(source) if source else None, setup)
    assert teacher is not None
    # A scale of 1 is its library's default, which stands until episodes or a log can check it.
    refuse_open_questions(teacher, but=["action_scale"])
    return teacher
