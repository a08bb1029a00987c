"""`evaluate`: a controller and its teacher in closed loop, on the same fresh episodes."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from distill.analysis.distance import measure_distance
from distill.analysis.starts import parse_starts
from distill.analysis.task import Task, config_for, open_task, reopen_task, split_setup
from distill.controller import LinearController
from distill.core import settings
from distill.core.errors import DistillError
from distill.core.files import PathLike, check_output, read_text
from distill.core.progress import progress
from distill.core.schema import Horizon, NonNegative, Schema, Seed, validate
from distill.core.seeds import report_seeds
from distill.opening import open_controller
from distill.readers.matrices import SUFFIXES
from distill.readers.states import parse_numbers
from distill.sim.resolve import EnvLike, resolve_env
from distill.sim.rollout import Episodes, Hardware
from distill.writers.trajectories import write_trajectories


@dataclass(frozen=True)
class Performance:
    """One policy over some episodes. `safe_rate` is None where there is no safe box.

    `worst` lists the lowest returns, each with its `reset_seed`, `return` and `length`.
    """

    return_mean: float
    return_std: float
    return_stderr: float | None
    return_min: float
    length_mean: float
    safe_rate: float | None
    worst: list[dict[str, Any]]


@dataclass(frozen=True)
class Evaluation:
    """What is missing, such as the student when only a teacher was evaluated, is None."""

    teacher: Performance | None
    student: Performance | None
    policy_distance: float | None
    r_squared: float | None
    rms_error: list[float] | None
    episodes: int
    device: str


class _Options(Schema):
    episodes: settings.Episodes | None = None
    horizon: Horizon | None = None
    seed: Seed = 0
    reset_seed: Seed | None = None
    gain: NonNegative = 1.0
    delay: settings.Delay = 0


def evaluate(
    subject: LinearController | EnvLike,
    *,
    env: EnvLike | None = None,
    teacher: Any = None,
    state: Any = None,
    noise: float | Sequence[float] | str | None = None,
    trajectories: PathLike | None = None,
    **options: Any,
) -> Evaluation:
    """Run a controller (or its file) beside its teacher; given an environment, the teacher alone.

    `options` are `episodes`, `horizon`, `seed`, `reset_seed`, the actuator's `gain` and `delay`
    (in steps), and those that open the task (see `fit`). `state` is one or more starting states;
    their episodes take the reset seeds `seed`, `seed + 1`, and so on. `noise` is the standard
    deviation of sensor noise, for all states or for each. `trajectories` names a CSV file to write.
    """
    setup, rest = split_setup(options, "evaluate")
    chosen = validate(_Options, rest, "evaluate")
    if trajectories is not None:
        check_output(Path(trajectories))
    controller = None
    if isinstance(subject, LinearController) or env is not None or _is_controller_file(subject):
        controller = open_controller(subject, env, setup.env_kwargs)
        task = reopen_task(controller, env, teacher, setup, chosen.horizon)
    else:
        source = resolve_env(subject, setup.env_kwargs)
        task = open_task(source, teacher, setup, config_for(source, setup), chosen.horizon)
        task.need_teacher()
    names = controller or task.interface
    states = None if state is None else parse_starts(state, task, names.state_names)
    if states is None and chosen.reset_seed is None:
        seeds = report_seeds(chosen.seed, chosen.episodes or default_episodes(task))
    else:
        first = chosen.seed if chosen.reset_seed is None else chosen.reset_seed
        states = None if states is None else states.repeat(chosen.episodes or 1, axis=0)
        seeds = first + np.arange((chosen.episodes or 1) if states is None else len(states))
    hardware = _hardware(task, chosen, noise)
    with task:
        result, runs = compare(task, controller, seeds, states, hardware, trajectories is not None)
    if trajectories is not None:
        shown = runs[-1]
        trace = [column.cpu().numpy() for column in shown.trace]
        interface = replace(task.interface, state_names=names.state_names)
        write_trajectories(Path(trajectories), interface, trace, shown.final)
    return result


def _is_controller_file(subject: Any) -> bool:
    if not isinstance(subject, str | os.PathLike):
        return False
    if Path(subject).suffix.lower() in (".json", *SUFFIXES):
        return True
    return os.path.isfile(subject) and read_text(Path(subject)).lstrip().startswith("{")  # noqa: PTH113


def _hardware(task: Task, chosen: _Options, noise: Any) -> Hardware:
    if chosen.gain != 1 and task.interface.actions.discrete:
        raise DistillError("--gain scales continuous actions; these are discrete.")
    if noise is None:
        return Hardware(chosen.gain, chosen.delay)
    spread, count = parse_numbers(noise, "--noise"), task.interface.states
    if len(spread) not in (1, count) or not (np.isfinite(spread) & (spread >= 0)).all():
        raise DistillError(f"--noise takes one standard deviation or {count}, none below zero.")
    return Hardware(chosen.gain, chosen.delay, np.broadcast_to(spread, count))


def default_episodes(task: Task) -> int:
    return task.episodes_within_memory(1000) if task.env.plant else 20


def performance(task: Task, episodes: Episodes) -> Performance:
    returns, count = episodes.returns, len(episodes.returns)
    worst = [
        {
            "reset_seed": int(episodes.seeds[i]),
            "return": float(returns[i]),
            "length": int(episodes.lengths[i]),
        }
        for i in np.argsort(returns, kind="stable")[:3]
    ]
    return Performance(
        float(returns.mean()),
        float(returns.std()),
        float(returns.std(ddof=1) / np.sqrt(count)) if count > 1 else None,
        float(returns.min()),
        float(episodes.lengths.mean()),
        float(1 - episodes.terminated.mean()) if task.env.plant else None,
        worst,
    )


def compare(
    task: Task,
    controller: LinearController | None,
    seeds: np.ndarray,
    states: np.ndarray | None = None,
    hardware: Hardware | None = None,
    record: bool = False,
) -> tuple[Evaluation, list[Episodes]]:
    """Also returns the episodes run: the teacher's, then the controller's, of those there are."""
    result = Evaluation(None, None, None, None, None, len(seeds), str(task.device))
    runs = []
    if task.teacher is not None:
        progress("evaluating the teacher")
        runs.append(task.run_teacher(seeds, states, hardware, record or controller is not None))
        result = replace(result, teacher=performance(task, runs[0]))
    if controller is not None:
        if runs:
            visited = runs[0].trace
            # With a delay or noise, what the teacher applied is not its answer to that state.
            clean = hardware is None or (not hardware.delay and hardware.noise is None)
            outputs = visited.outputs if clean else task.label(visited.states, visited.step)
            result = replace(result, **vars(measure_distance(controller, visited.states, outputs)))
        progress("evaluating the controller")
        runs.append(task.run_student(controller, seeds, states, hardware, record))
        result = replace(result, student=performance(task, runs[-1]))
    return result, runs
