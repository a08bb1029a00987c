"""Opening a task: the one place that decides between a plant and a Gymnasium environment."""

from dataclasses import replace
from typing import Any

from distill.core.config import Config, load_config
from distill.core.devices import check_device
from distill.laws.controller import Controller, kept_settings
from distill.plants.plant import Plant
from distill.sim.environment import PlantEnvironment
from distill.sim.gym.environment import GymEnvironment
from distill.task.setup import Setup
from distill.task.sources import EnvLike, Source, is_builtin, source_for
from distill.task.task import GymTask, PlantTask, Task
from distill.task.teachers import as_stored, as_trained, open_teacher, stored_teacher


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
    opened = None if teacher is None else open_teacher(teacher, source, task.interface, setup)
    if opened and controller and stored:
        opened = as_stored(opened, controller.teacher)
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
