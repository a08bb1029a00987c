"""Collecting a goal's data: the teacher's episodes, and the distance that they define."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from distill.core.errors import DistillError, warn
from distill.core.progress import progress
from distill.core.seeds import search_seeds
from distill.core.settings import Where
from distill.core.spaces import Actions
from distill.fitting.constraints import free_columns, named
from distill.fitting.context import Context
from distill.fitting.data import Data, Focus
from distill.fitting.goals import Goal, Return
from distill.fitting.match.anchor import anchor_on_readings
from distill.fitting.match.critic_labels import critic_samples
from distill.fitting.match.imitation import Imitation
from distill.fitting.match.whitening import Samples
from distill.fitting.memory.equipping import around
from distill.fitting.regions.by_region import ByRegion
from distill.fitting.sensors import Trial, choose_sensors
from distill.laws.controller import Controller, law_of
from distill.sim.episodes import Episodes, check_recording
from distill.task.guesses import check_on_episodes
from distill.task.task import Task
from distill.teachers.guesses import has_guessed_units
from distill.teachers.teacher import Teacher

_NEIGHBOURS = 32  # starts that `radius` adds


def collect(task: Task, goal: Goal[Any]) -> Data:
    """For `fit`: the distance to the teacher, on the states that it visits."""
    settings, teacher = goal.settings, task.need_teacher()
    if settings.labels == "critic" and not teacher.has_critic:
        raise DistillError(f"--labels critic needs a critic, and {teacher.name} has none.")
    interface = named(task.interface, settings)
    free = free_columns(interface, settings)
    episodes = _demonstrate(task, goal)
    samples = Samples(episodes.trace.readings, episodes.trace.outputs)
    _check_not_stuck(teacher, samples.targets, interface.actions)
    anchor = anchor_on_readings(task, episodes.trace)
    trial = Trial(task, goal.budget, goal.context.rng)
    plain = Imitation([samples], interface.actions, free, anchor)
    plain = imitation = choose_sensors(plain, settings.max_features, interface, trial)
    if settings.labels == "critic":
        samples = critic_samples(teacher, episodes.trace, goal.context)
        imitation = plain.of([samples])
    return Data(interface, episodes, plain, imitation)


def _check_not_stuck(teacher: Teacher, outputs: Tensor, actions: Actions) -> None:
    """That contradicts a guess at its units. A teacher that was not guessed at may really be so."""
    at_limit = outputs[:, None] == outputs.new_tensor(actions.limits)
    if not at_limit.all(0).any(0).all():
        return
    fault = f"{teacher.name} never leaves its action limit, so the law would be a constant."
    if has_guessed_units(teacher):
        raise DistillError(
            f"{fault} If its output is in other units, give --action-scale or --action-offset. "
            "Otherwise pass --action-scale 1."
        )
    warn(fault)


def collect_around(
    task: Task,
    goal: Goal[Any],
    given: Controller,
    states: np.ndarray | None,
    seeds: np.ndarray | None,
    where: Where,
) -> Data:
    """For `refine`: the distance to the teacher from there, and to `given` everywhere else."""
    actions, settings = task.interface.actions, goal.settings
    if not given.action.same_limits(actions):
        warn(f"The controller's action limits are replaced by those of {task.interface.name}.")
    usual = _demonstrate(task, goal)
    first = settings.seed if where.reset_seed is None else where.reset_seed
    if seeds is None:
        seeds = first + np.arange(1 if states is None else len(states))  # as in `evaluate --state`
    if where.radius:
        seeds, states = _with_neighbours(task, seeds, states, where.radius, usual, goal.context)
    local, visited = task.run_teacher(seeds, states), usual.trace.readings
    law = replace(law_of(given).map(visited.new_tensor), actions=actions)
    interface = replace(
        task.interface.renamed(given.state_names), action_names=given.action_names, dt=given.dt
    )
    free, regions = free_columns(interface, settings), [0]
    if settings.max_features:
        free[:-1] &= law_of(given).reads
        if free[:-1].sum() > settings.max_features:
            raise DistillError("refine does not choose states. Fit again with --max-features.")
    if law.switches:
        own = task.run_student(law, seeds, states, record=True).trace.law_inputs
        regions = law.region(own).unique().tolist()
    focus = Focus(seeds, states, where.weight, local, law, regions)
    # A search on return uses the distance only for its scales, which the usual states set.
    weight = 0.0 if isinstance(goal, Return) else where.weight
    if law.memory:
        filtered = around(task, interface, usual.seeds, focus, free, weight, goal.budget)
        return Data(interface, usual, filtered, filtered, focus)
    parts = [
        Samples(local.trace.readings, local.trace.outputs, weight),
        Samples(visited, actions.clip(law.outputs(visited)), 1 - weight),
    ]
    # What neither set of states decides stays as it was given.
    anchor = anchor_on_readings(task, usual.trace)
    imitation = Imitation(parts, actions, free, anchor and anchor.holding_to(law))
    imitation = ByRegion(imitation, law, regions) if law.switches else imitation
    return Data(interface, usual, imitation, imitation, focus)


def _demonstrate(task: Task, goal: Goal[Any]) -> Episodes:
    check_on_episodes(task, goal.budget)
    count = goal.settings.episodes or task.sizes.fitting
    if (budget := goal.budget) is not None:
        if budget < task.horizon:
            raise DistillError(
                f"A budget of {budget:,} steps is less than one episode of {task.horizon:,}."
            )
        share = 1.0 if goal.settings.episodes else goal.teacher_share
        steps = min(int(share * budget), budget - task.env.steps_taken)
        count = min(count, max(steps // task.horizon, 1))
    progress(f"collecting {count:,} of the teacher's episodes")
    episodes = task.run_teacher(search_seeds(goal.context.rng, count))
    check_recording(task.interface, episodes.lengths.mean(), goal.settings.eval_episodes or 0)
    return episodes


def _with_neighbours(
    task: Task,
    seeds: np.ndarray,
    states: np.ndarray | None,
    radius: float,
    usual: Episodes,
    context: Context,
) -> tuple[np.ndarray, np.ndarray]:
    """The given seeds and starts first, then others within `radius` of each state's spread."""
    states = task.starts(seeds, states)
    if states is None or (not task.plant and states.shape[1] != task.interface.states):
        raise DistillError(
            "--radius needs --state, on an environment that observes its whole state."
        )
    visited = usual.trace.inner if usual.final_inner.size else usual.trace.states
    spread = visited.std(0, correction=0).cpu().numpy()
    around = states.repeat(max(_NEIGHBOURS // len(states), 1), axis=0)
    around = around + radius * spread * context.rng.uniform(-1, 1, around.shape)
    if task.plant:  # only its own states move, and they stay in the safe box
        box, (low, high) = np.array([states.min(0), states.max(0)]), task.plant.safe.bounds
        box[:, : len(low)] = (
            np.minimum(low, box[0, : len(low)]),
            np.maximum(high, box[1, : len(low)]),
        )
        around = around.clip(*box)
    return np.append(seeds, search_seeds(context.rng, len(around))), np.vstack([states, around])
