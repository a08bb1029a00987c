"""`evaluate`: a controller and its teacher in closed loop, on the same fresh episodes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from distill.core.errors import DistillError
from distill.core.files import PathLike, refuse_to_replace, writing
from distill.core.options import lists_options
from distill.core.schema import validate
from distill.core.seeds import report_seeds
from distill.core.settings import EvaluateSettings
from distill.evaluation.closed_loop import run_both, run_shielded
from distill.evaluation.figures import Evaluation
from distill.evaluation.trajectories import write_trajectories
from distill.laws.controller import Controller, law_of
from distill.loops.open_loop import OpenLoop
from distill.plants.courses import Course, parse_changes, parse_course
from distill.readers.states import parse_named, parse_numbers, reset_seeds_in
from distill.sim.episodes import Perturbations
from distill.task.controllers import is_controller, open_controller
from distill.task.guesses import check_on_episodes
from distill.task.opening import config_for, open_task, reopen_task
from distill.task.setup import split_setup
from distill.task.sources import EnvLike, need_plant, resolve_env
from distill.task.task import Task


@lists_options
def evaluate(
    subject: Controller | EnvLike,
    *,
    env: EnvLike | None = None,
    teacher: Any = None,
    state: Any = None,
    noise: float | Sequence[float] | str | None = None,
    parameters: Mapping[str, float] | str | None = None,
    trajectories: PathLike | None = None,
    **options: Any,
) -> Evaluation:
    """Run a controller (or its file) beside its teacher; given an environment, the teacher alone.

    `state` is one or more starting states; their episodes take the reset seeds `seed`, `seed + 1`,
    and so on. `noise` is the standard deviation of sensor noise, for all states or for each.
    `parameters` fixes some of a plant's that have a range. `trajectories` names a CSV file
    to write. A controller with a shield is also run as a guard of its teacher, and that run is the
    one that is written.
    """
    setup, rest = split_setup(options, "evaluate")
    chosen = validate(EvaluateSettings, rest, "evaluate")
    with writing(trajectories):
        controller = None
        if env is not None or is_controller(subject):
            controller = open_controller(subject, env, setup.env_kwargs)
            task = reopen_task(controller, env, teacher, setup, chosen.horizon)
        else:
            source = resolve_env(subject, setup.env_kwargs)
            task = open_task(source, teacher, setup, config_for(source, setup), chosen.horizon)
            task.need_teacher()
        names = controller or task.interface
        states = None if state is None else task.parse_starts(state, names.state_names)
    if trajectories is not None and Path(trajectories).suffix.lower() not in (".csv", ".txt"):
        refuse_to_replace(Path(trajectories), "named as a CSV file")
    if states is None and chosen.reset_seed is None:
        seeds = report_seeds(chosen.seed, chosen.episodes or task.sizes.evaluating)
    else:
        first = chosen.seed if chosen.reset_seed is None else chosen.reset_seed
        states = None if states is None else states.repeat(chosen.episodes or 1, axis=0)
        seeds = first + np.arange((chosen.episodes or 1) if states is None else len(states))
    if (
        chosen.reset_seed is None
        and not chosen.episodes
        and (kept := reset_seeds_in(state)) is not None
    ):
        seeds = kept
    if parameters is not None:
        states = _with_parameters(task, states, len(seeds), parameters)
    perturbations, proposals = _perturbations(task, chosen, noise), _proposals(controller, chosen)
    with task:
        check_on_episodes(task)
        law, record = None if controller is None else law_of(controller), trajectories is not None
        result, runs = run_both(task, law, seeds, states, perturbations, record)
        if controller and controller.shield and (task.teacher or proposals):
            shielded, run, _ = run_shielded(
                task, controller, seeds, states, perturbations, record, proposals
            )
            result, runs = replace(result, shielded=shielded), [run]
    if trajectories is not None:
        interface = task.interface.renamed(names.state_names)
        write_trajectories(Path(trajectories), interface, runs[-1], task.plant)
    return result


def _with_parameters(task: Task, states: np.ndarray | None, count: int, given: Any) -> np.ndarray:
    loop = OpenLoop(need_plant(task.source, "--parameters"))
    if not loop.constants:
        raise DistillError(f"--parameters: no parameter of {loop.plant.name} has a range.")
    if not isinstance(given, Mapping | str):
        raise DistillError('--parameters takes names and values, as in "mass=0.02,length=0.5".')
    values = parse_named(given, "--parameters", (), [each.name for each in loop.constants])
    fixed = loop.placed(np.full((count, loop.plant.states), np.nan), values)
    if states is None:
        return fixed
    for each, twice in zip(loop.constants, loop.split(~np.isnan(fixed + states))[2].T, strict=True):
        if twice.any():
            raise DistillError(f"Of --state and --parameters, give {each.name} in one of them.")
    return np.where(np.isnan(fixed), states, fixed)


def _courses(task: Task, chosen: EvaluateSettings) -> Iterator[Course]:
    for keyword, lacking in (("disturbance", "disturbance"), ("sensor_error", "noisy sensor")):
        if (given := getattr(chosen, keyword)) is None:
            continue
        flag = f"--{keyword.replace('_', '-')}"
        loop = OpenLoop(need_plant(task.source, flag))
        if not len(group := loop.signal_groups[keyword]):
            raise DistillError(f"{flag}: {loop.plant.name} has no {lacking}.")
        yield parse_course(_as_text(given), loop.signals, group, flag)


def _as_text(course: Any) -> str:
    return course if isinstance(course, str) else ",".join(map(str, np.ravel(course)))


def _proposals(controller: Controller | None, chosen: EvaluateSettings) -> Course | None:
    if chosen.proposals is None:
        return None
    if not (controller and controller.shield):
        raise DistillError(
            "--proposals go to a shield, and there is none. `distill shield` makes one."
        )
    return parse_changes(
        _as_text(chosen.proposals), controller.action_names, "--proposals", finite=False
    )


def _perturbations(task: Task, chosen: EvaluateSettings, noise: Any) -> Perturbations:
    if chosen.gain != 1 and task.interface.actions.discrete:
        raise DistillError("--gain scales continuous actions; these are discrete.")
    spread = None if noise is None else parse_numbers(noise, "--noise")
    if spread is not None:
        sensors, count = task.plant and task.plant.sensors, task.interface.states
        if len(spread) > 1 and sensors and not sensors.of_the_observations:
            raise DistillError(
                "--noise takes one standard deviation here, since the teacher's observations are "
                "not the sensors. Give each sensor its own noise in the plant's file."
            )
        if len(spread) not in (1, count) or not (np.isfinite(spread) & (spread >= 0)).all():
            raise DistillError(f"--noise takes one standard deviation or {count}, none below zero.")
    return Perturbations(chosen.gain, chosen.delay, spread, tuple(_courses(task, chosen)))
