"""`fit --data`: fitting logged rows, with no simulator."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distill.core.config import Config
from distill.core.errors import DistillError, warn
from distill.core.files import PathLike
from distill.core.seeds import held_out
from distill.core.settings import LogOptions
from distill.core.spaces import Actions, Interface, numbered, titled
from distill.evaluation.distance import measure_distance
from distill.evaluation.figures import Baseline, Figures, HeldOut, Switching, Work
from distill.fitting.constraints import free_columns, named
from distill.fitting.context import Context
from distill.fitting.match.anchor import anchor_along
from distill.fitting.match.imitation import Imitation
from distill.fitting.match.whitening import Samples, correlation
from distill.fitting.measuring import bounds_of
from distill.fitting.regions.scheduling import schedule
from distill.fitting.request import Request
from distill.fitting.sensors import choose_sensors
from distill.laws.controller import Controller, controller_of
from distill.plants.plant import Plant
from distill.readers.columns import Choice, Log
from distill.readers.log_checks import (
    aligned,
    check_within_limits,
    in_units_of,
    limits_shown,
    without_gaps,
)
from distill.readers.logs import log_of_arrays, read_log
from distill.readers.tables import to_number
from distill.task.guesses import check_on_episodes, check_on_log, refuse_open_questions
from distill.task.opening import config_for, open_task
from distill.task.setup import Setup
from distill.task.sources import EnvLike, Source, env_record, interface_of, resolve_env
from distill.task.teachers import open_teacher
from distill.teachers import teacher as teachers
from distill.teachers.teacher import Teacher

Logged = PathLike | tuple[Any, Any]  # a file, or states [N, n] and actions [N, m]
_FEWEST_ROWS = 5
_TIED, _FAR, _NEXT_TO_NOTHING = 2e-3, 10, 0.05


def fit_log(
    data: Logged,
    action_columns: Sequence[str] | None,
    options: LogOptions,
    env: EnvLike | None,
    teacher: Any,
    request: Request,
) -> tuple[Controller, Figures]:
    """An environment, where given, supplies the names, the limits and the sample period.

    Its episodes are run only to check a guess about a teacher, where the log has no actions.
    """
    setup = request.setup
    source = None if env is None else resolve_env(env, setup.env_kwargs)
    settings = request.settings({} if source is None else config_for(source, setup).fit)
    if settings.goal != "match" or settings.labels != "actor":
        raise DistillError(
            "--data runs no episodes and asks no critic, so its goal is always match."
        )
    if settings.asks_for_memory:
        raise DistillError(
            "--memory and --integrate need a plant's file and a teacher, and no --data: a law with "
            "memory is fitted along its own episodes."
        )
    context = Context.seeded(settings.seed, setup.device)
    device = context.place(work=0)
    known = None if source is None else interface_of(source)
    choice = Choice(
        action_columns,
        settings.features,
        teacher is None,
        skips_gaps=str(options.missing).lower() == "nan",
    )
    log = _checked_log(data, choice, options, known, source)
    states, interface = torch.tensor(log.states, device=device), _interface(log, known)
    record: dict[str, Any] = {}
    name, anchor = None, None
    asking = interface if known else replace(interface, actions=Actions.unbounded(0))
    if (opened := open_teacher(teacher, source, asking, setup)) is None:
        if not interface.actions.discrete:
            interface = replace(interface, actions=_limits(log, interface.actions, options))
        targets = _logged_targets(log, interface.actions, states)
    else:
        _check_teacher(opened, log, source, setup)
        if not known:
            prefix, size = "choice" if opened.actions.discrete else "u", opened.actions.size
            names = log.action_names if len(log.action_names) == size else numbered(prefix, size)
            interface = replace(interface, actions=opened.actions, action_names=names)
        targets = opened.scores(states) if opened.actions.discrete else opened(states)
        record, name = teachers.record(opened), opened.name
        anchor = anchor_along(opened, states, states.new_zeros(len(states), dtype=torch.long))
    interface = named(interface, settings)

    held = torch.tensor(held_out(len(states), context.rng), device=device)
    # The features may go by the log's names, where the plant has others.
    asked = set(settings.features or ())
    by_title = asked <= set(log.state_names) and not asked <= set(interface.state_names)
    naming = interface.renamed(log.state_names) if by_title else interface
    free = free_columns(naming, settings)
    imitation = Imitation([Samples(states[~held], targets[~held])], interface.actions, free, anchor)
    imitation = choose_sensors(imitation, settings.max_features, interface)
    law = imitation.solve(imitation.zero(), settings, context)
    law = schedule(imitation, law, settings.regions, settings, context)
    if (anchor is None or settings.optimizer == "lstsq") and (loose := _loose(imitation)).any():
        listed = ", ".join(np.array(titled(interface.state_names, interface.titles))[loose])
        warn(
            f"The log does not pin down the coefficients of {listed}: "
            "those states are constant, barely move, or are tied together. Log more varied data, "
            "leave some out with --features, or give a --teacher to ask."
        )
    ours, plain = (
        measure_distance(own, states[held], targets[held])
        for own in (law, imitation.least_squares(imitation.zero()))
    )
    fitted = measure_distance(law, states[~held], targets[~held]).policy_distance
    spread = imitation.moments.spread.tolist()
    rows = HeldOut(spread, len(states), int(held.sum()), fitted, log.taken)
    shares = law.region(states).bincount(minlength=law.regions).double() / len(states)
    figures = Figures(
        distance=ours,
        baseline=Baseline(plain.policy_distance),
        held_out=rows,
        work=Work(context.used, 0),
        teacher_name=name,
        switching=Switching(shares.tolist()) if law.switches else None,
        reading_bounds=bounds_of(states),
    )
    controller = controller_of(
        law,
        interface,
        env={} if source is None else env_record(source),
        teacher=record,
        settings=settings.model_dump(),
        history=context.history(),
    )
    return controller, figures


def _loose(imitation: Imitation) -> np.ndarray:
    """The free states [n] that hardly move on their own; or whose least-squares gain is far above
    the others', and yet explains next to nothing."""
    moments, free = imitation.moments, imitation.free.cpu().numpy()
    scaled = correlation(moments.state_mean, moments.state_covariance, bool(free[-1]))
    unit, inverse = (own.cpu().numpy() for own in scaled)
    used = free[:-1] & (inverse > 0)
    own = np.zeros(len(used))  # the share of each one's spread that the others do not predict
    own[used] = np.linalg.inv(unit[used][:, used] + 1e-12 * np.eye(used.sum())).diagonal() ** -0.5
    law = imitation.least_squares(imitation.zero())
    gains = law.pieces[0].weights.norm(dim=0).cpu().numpy()
    idle = (gains * own / np.where(used, inverse, 1)) ** 2 < _NEXT_TO_NOTHING * imitation.loss(law)
    return np.asarray(
        free[:-1]
        & ((own < _TIED) | idle & (gains > _FAR * gains[~idle].max(initial=0)) & ~idle.all())
    )


def _checked_log(
    data: Logged, choice: Choice, options: LogOptions, env: Interface | None, source: Source | None
) -> Log:
    is_file = isinstance(data, str | os.PathLike)
    log = read_log(Path(str(data)), env, choice) if is_file else log_of_arrays(data, choice)
    if len(log.states) >= _FEWEST_ROWS:
        _interface(log, env)
        log = aligned(without_gaps(log, _marker(options.missing)), options.lag)
    if len(log.states) < _FEWEST_ROWS:
        raise DistillError(
            f"{log.source} has {len(log.states)} rows; at least {_FEWEST_ROWS} are needed."
        )
    plant = source if isinstance(source, Plant) else None
    return in_units_of(log, env, plant, _factors(options.column_scale))


def _marker(given: str | float | None) -> str | float | None:
    if not isinstance(given, str) or given == "none":
        return given
    if (value := to_number(given)) is None:
        raise DistillError(f"--missing takes a number, or none; got {given!r:.40}.")
    return value


def _factors(given: str | dict[str, float] | None) -> dict[str, float] | None:
    if not isinstance(given, str):
        return given
    pairs = [part.rpartition("=")[::2] for part in given.split(",")]
    factors = {name.strip(): to_number(text) or math.nan for name, text in pairs}
    if "" in factors or not all(map(math.isfinite, factors.values())):
        raise DistillError('--column-scale takes names and factors, as in "angle=0.01745,rate=1".')
    return factors


def _limits(log: Log, limits: Actions, options: LogOptions) -> Actions:
    if log.actions is None or log.actions.shape[1] != limits.size:
        return limits  # which is refused with the targets
    if options.column_scale is None:
        check_within_limits(log, limits)
    return limits_shown(log, limits)


def _check_teacher(teacher: Teacher, log: Log, source: Source | None, setup: Setup) -> None:
    if teachers.needs_episodes(teacher):
        raise DistillError(f"{teacher.name} reads time or past frames, which a log's rows lack.")
    if isinstance(source, Plant) and source.sensors and not source.sensors.of_the_observations:
        raise DistillError(
            f"A log of {source.name} holds its sensors, which are not what {teacher.name} sees. "
            "Leave out --teacher to fit the log's own actions, or --data to run episodes."
        )
    width = 1 if teacher.actions.discrete else teacher.actions.size
    if log.actions is not None and log.actions.shape[1] == width:
        check_on_log(teacher, log.states, log.actions)
    elif source is None:
        refuse_open_questions(teacher)
    else:
        bare = Setup(device=setup.device, workers=setup.workers)
        with open_task(source, None, bare, Config(), None) as task:
            check_on_episodes(replace(task, teacher=teacher))


def _interface(log: Log, env: Interface | None) -> Interface:
    path = log.source
    if env is None:
        count = 0 if log.actions is None else log.actions.shape[1]
        actions = Actions.unbounded(count)
        return Interface(path.name, log.state_names, log.action_names, actions)
    if len(log.state_names) != env.states:
        raise DistillError(
            f"{path} has {len(log.state_names)} state columns; {env.name} has {env.states} states "
            f"({', '.join(env.state_names)})."
        )
    unnamed = env.state_names == numbered("x", env.states)
    return env.renamed(log.state_names) if unnamed else env


def _logged_targets(log: Log, actions: Actions, like: Tensor) -> Tensor:
    path, logged = log.source, log.actions
    assert logged is not None
    if logged.shape[1] != (1 if actions.discrete else actions.size):
        raise DistillError(
            f"{path} has {logged.shape[1]} action columns; the environment takes {actions}."
        )
    if not actions.discrete:
        return like.new_tensor(actions.apply(logged))
    one_hot = logged - actions.start == np.arange(actions.size)
    if not one_hot.any(1).all():
        raise DistillError(f"{path} has an action that is not {actions}.")
    return like.new_tensor(one_hot)
