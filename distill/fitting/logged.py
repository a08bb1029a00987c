"""`fit --data`: fitting logged rows, with no simulator."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distill.analysis.distance import measure_distance
from distill.analysis.task import Setup, open_teacher
from distill.controller import LinearController, from_matrix, with_matrix
from distill.core.devices import resolve_device
from distill.core.errors import DistillError, warn
from distill.core.settings import FitSettings
from distill.core.spaces import Actions, Interface, numbered
from distill.fitting.constraints import free_columns, named
from distill.fitting.imitation import Imitation
from distill.fitting.search import Search
from distill.fitting.whitening import Samples
from distill.readers.logs import Log, read_log
from distill.sim.resolve import Source, env_record, interface_of
from distill.teachers import teacher as teachers

_BLOCKS, _HELD_OUT = 100, 0.2


def fit_log(
    path: Path,
    action_columns: Sequence[str] | None,
    source: Source | None,
    teacher: Any,
    setup: Setup,
    settings: FitSettings,
) -> LinearController:
    """An environment, where given, only supplies the names, the limits and the sample period."""
    if settings.goal != "match" or settings.labels != "actor":
        raise DistillError(
            "--data runs no episodes and asks no critic, so its goal is always match."
        )
    device, search = resolve_device(setup.device), Search.seeded(settings.seed)
    env = None if source is None else interface_of(source)
    log = read_log(path, env, action_columns, labelled=teacher is None)
    if len(log.states) < 5:
        raise DistillError(f"{path} has {len(log.states)} rows; at least 5 are needed.")
    states, interface = (
        torch.tensor(log.states, device=device),
        _interface(path, log, env, settings),
    )
    record: dict[str, Any] = {}
    if teacher is None:
        targets = _logged_targets(path, log, interface.actions, states)
    else:
        opened = open_teacher(teacher, source, interface, setup)
        if teachers.needs_episodes(opened):
            raise DistillError(f"{opened.name} reads time or past frames, which a log's rows lack.")
        if not interface.actions.size:
            prefix = "choice" if opened.actions.discrete else "u"
            names = numbered(prefix, opened.actions.size)
            interface = replace(interface, actions=opened.actions, action_names=names)
        targets = opened.scores(states) if opened.actions.discrete else opened(states)
        record = teachers.record(opened)
    interface = named(interface, settings)

    held = torch.tensor(_held_out(len(states), search.rng), device=device)
    free = free_columns(interface.state_names, settings)
    imitation = Imitation([Samples(states[~held], targets[~held])], interface.actions, free)
    if (lost := int(free.sum()) - len(imitation.space(imitation.zero()).basis)) > 0:
        warn(
            f"The log leaves {lost} of the coefficients' directions open: "
            "states are constant or tied together."
        )
    controller = from_matrix(
        imitation.solve(imitation.zero(), settings, search).cpu().numpy(),
        interface,
        env={} if source is None else env_record(source),
        teacher=record,
        settings=settings.model_dump(),
        history=search.history(),
    )
    yardstick = with_matrix(controller, imitation.least_squares(imitation.zero()).cpu().numpy())
    ours, theirs = (
        measure_distance(c, states[held], targets[held]) for c in (controller, yardstick)
    )
    metrics = asdict(ours) | {"least_squares_distance": theirs.policy_distance}
    metrics |= {"teacher": None, "student": None, "device": str(device), "env_steps": 0}
    metrics |= {"state_spread": imitation.moments.spread.tolist()}
    return replace(
        controller, metrics=metrics | {"rows": len(states), "held_out_rows": int(held.sum())}
    )


def _interface(path: Path, log: Log, env: Interface | None, settings: FitSettings) -> Interface:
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
    return replace(env, state_names=log.state_names) if unnamed else env


def _logged_targets(path: Path, log: Log, actions: Actions, like: Tensor) -> Tensor:
    logged = log.actions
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


def _held_out(count: int, rng: np.random.Generator) -> np.ndarray:
    """Whole blocks of rows, since neighbours in a log are nearly copies of each other."""
    blocks = min(_BLOCKS, count)
    chosen = rng.permutation(blocks) < round(_HELD_OUT * blocks)
    return chosen[np.arange(count) * blocks // count]
