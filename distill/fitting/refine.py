"""`refine`: do better around one state, and move as little as possible elsewhere."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distill.analysis.distance import measure_distance
from distill.analysis.evaluation import performance
from distill.analysis.starts import parse_starts
from distill.analysis.task import Task, reopen_task, split_setup
from distill.controller import LinearController, with_matrix
from distill.core.errors import DistillError, warn
from distill.core.files import PathLike, check_output
from distill.core.schema import NonNegative, Schema, Seed, Share, split_off, validate
from distill.core.seeds import search_seeds
from distill.core.settings import FitSettings
from distill.fitting.constraints import free_columns
from distill.fitting.fit import demonstrate
from distill.fitting.gym_refine import refine_return
from distill.fitting.imitation import Imitation
from distill.fitting.long_runs import OnBest, measuring, run_long_search
from distill.fitting.outcome import fresh_seeds, resting_point
from distill.fitting.plant_return import Focus, maximise_return
from distill.fitting.safety import SafeSearch
from distill.fitting.search import Search
from distill.fitting.simulator import Compute, Simulator, check_compute
from distill.fitting.whitening import Samples
from distill.opening import open_controller
from distill.sim.resolve import EnvLike, env_record, need_plant
from distill.sim.rollout import Episodes
from distill.teachers import teacher as teachers

_NEIGHBOURS = 32
_INHERITED = ("goal", "margin", "bias", "features", "horizon")
REFINE_BUDGET = 300_000


class _Where(Schema):
    reset_seed: Seed | None = None
    radius: NonNegative = 0.0
    weight: Share = 0.5


def refine(
    controller: LinearController | PathLike,
    state: Any = None,
    *,
    env: EnvLike | None = None,
    teacher: Any = None,
    output: PathLike | None = None,
    **options: Any,
) -> LinearController:
    """Minimise weight · local distance + (1 − weight) · drift from `controller`. Keep its goal.

    Give `state` (numbers, text or a file of states) or `reset_seed`. `radius` adds starts around
    it, as a share of each state's spread. For goal `return` the two terms are the return from there
    and the return overall. Other `options` are those of `fit`. The result's `metrics` hold
    `before` and `after`.
    """
    began, path = time.perf_counter(), None if output is None else Path(output)
    if path is not None:
        check_output(path)
    setup, rest = split_setup(options, "refine")
    compute, rest = split_off(Compute, rest, "refine")
    where, rest = split_off(_Where, rest, "refine")
    if state is None and where.reset_seed is None:
        raise DistillError("Say where to refine, with --state or --reset-seed.")
    given = open_controller(controller, env, setup.env_kwargs)
    inherited = {key: given.settings[key] for key in _INHERITED if key in given.settings}
    if given.safety in ("proved", "sampled"):
        inherited["goal"] = "safe"
    settings = validate(FitSettings, inherited | rest, "refine")
    with reopen_task(given, env, teacher, setup, settings.horizon) as task:
        refined = _refine_on(task, given, state, where, settings, compute, path)
    refined.metrics["seconds"] = time.perf_counter() - began
    if path is not None:
        refined.save(path)
    return refined


def _refine_on(
    task: Task,
    given: LinearController,
    state: Any,
    where: _Where,
    settings: FitSettings,
    compute: Compute,
    path: Path | None,
) -> LinearController:
    if settings.goal == "safe":
        need_plant(task.source, "Keeping a controller safe")
    long_run = settings.goal == "return" and task.env.plant is None
    check_compute(compute, path, long_run)
    if long_run:
        settings = settings.model_copy(update={"budget": settings.budget or REFINE_BUDGET})
    if not given.action.same_limits(task.interface.actions):
        warn(f"The controller's action limits are replaced by those of {task.interface.name}.")
    states = None if state is None else parse_starts(state, task, given.state_names)
    search = Search.seeded(settings.seed)
    usual = demonstrate(task, settings, search, long_run)
    focus = _focus(task, states, where, usual, settings, search)
    local = task.run_teacher(focus.seeds, focus.states)
    unchanged = replace(
        given,
        action=task.interface.actions,
        safety="unchecked",
        env=env_record(task.source),
        teacher=teachers.record(task.need_teacher()),
        settings=settings.model_dump(),
        metrics={},
    )
    refined = _search(task, unchanged, usual, local, focus, settings, search, compute, path)
    steps = task.env.steps_taken + search.plant_steps
    if settings.goal == "return" and np.array_equal(refined.matrix, given.matrix):
        warn("Nothing better was found, so the coefficients are unchanged.")
    with measuring(path, long_run):
        metrics = _before_and_after(task, given, refined, local, focus, settings)
    metrics |= {"device": str(task.device), "env_steps": steps} | resting_point(task, refined)
    return replace(refined, metrics=metrics, history=search.history())


def _focus(
    task: Task,
    states: np.ndarray | None,
    where: _Where,
    usual: Episodes,
    settings: FitSettings,
    search: Search,
) -> Focus:
    """The given starts first, then their neighbours. Seeds count up as in `evaluate --state`."""
    first, plant = settings.seed if where.reset_seed is None else where.reset_seed, task.env.plant
    seeds = first + np.arange(1 if states is None else len(states))
    if not where.radius:
        return Focus(seeds, states, where.weight)
    if states is None and plant is not None:
        states = plant.starts(seeds)
    if states is None or states.shape[1] != task.interface.states:
        raise DistillError(
            "--radius needs --state, on an environment that observes its whole state."
        )
    spread = usual.trace.states.std(0, correction=0).cpu().numpy()
    around = states.repeat(max(_NEIGHBOURS // len(states), 1), axis=0)
    around = around + where.radius * spread * search.rng.uniform(-1, 1, around.shape)
    if plant is not None:
        around = around.clip(
            np.minimum(plant.safe[0], states.min(0)), np.maximum(plant.safe[1], states.max(0))
        )
    return Focus(
        np.append(seeds, search_seeds(search.rng, len(around))),
        np.vstack([states, around]),
        where.weight,
    )


def _search(
    task: Task,
    given: LinearController,
    usual: Episodes,
    local: Episodes,
    focus: Focus,
    settings: FitSettings,
    search: Search,
    compute: Compute,
    path: Path | None,
) -> LinearController:
    start, states = torch.tensor(given.matrix, device=task.device), usual.trace.states
    actions, plant = given.action, task.env.plant
    own: Tensor = states @ start[:, :-1].T + start[:, -1] if actions.discrete else given(states)
    # A search on return uses the samples only for their scales, which the usual states set.
    weight = 0.0 if settings.goal == "return" else focus.weight
    parts = [
        Samples(local.trace.states, local.trace.outputs, weight),
        Samples(states, own, 1 - weight),
    ]
    imitation = Imitation(parts, actions, free_columns(given.state_names, settings))
    if settings.goal == "return" and plant is None:

        def climb(simulator: Simulator, on_best: OnBest) -> None:
            refine_return(
                simulator, start, imitation, focus, task.horizon, settings, search, on_best
            )

        return run_long_search(task, given, settings, compute, path, climb, weight=focus.weight)
    if settings.goal == "return" and plant is not None:
        return with_matrix(
            given,
            maximise_return(task, plant, start, imitation, settings, search, focus).cpu().numpy(),
        )
    if settings.goal == "safe" and plant is not None:
        closest = imitation.solve(start, FitSettings(), search)
        matrix, safety = SafeSearch(plant, imitation, settings, search).run(
            closest, known_safe=start
        )
        return replace(with_matrix(given, matrix.cpu().numpy()), safety=safety)
    refined = with_matrix(given, imitation.solve(start, settings, search).cpu().numpy())
    # Closer scores do not always mean fewer different choices.
    return min(refined, given, key=lambda c: _distance(c, local)) if actions.discrete else refined


def _distance(controller: LinearController, episodes: Episodes) -> float:
    return measure_distance(
        controller, episodes.trace.states, episodes.trace.outputs
    ).policy_distance


def _before_and_after(
    task: Task,
    given: LinearController,
    refined: LinearController,
    local: Episodes,
    focus: Focus,
    settings: FitSettings,
) -> dict[str, Any]:
    seeds = fresh_seeds(task, settings)
    if focus.states is None:  # that episode was fitted to, so it is no longer fresh
        seeds = np.where(np.isin(seeds, focus.seeds), seeds.max() + 1, seeds)
    fresh, figures = task.run_teacher(seeds), {}
    for name, controller in (("before", given), ("after", refined)):
        overall = performance(task, task.run_student(controller, seeds))
        figures[name] = {
            "local_distance": _distance(controller, local),
            "local_return": float(
                task.run_student(controller, focus.seeds, focus.states).returns.mean()
            ),
            "policy_distance": _distance(controller, fresh),
            "return_mean": overall.return_mean,
            "return_stderr": overall.return_stderr,
            "safe_rate": overall.safe_rate,
        }
    return figures
