"""`fit`: from a teacher, or from logged data, to a linear controller."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distill.analysis.task import Task, config_for, open_task, split_setup
from distill.controller import LinearController, from_matrix, with_matrix
from distill.core.errors import DistillError
from distill.core.files import PathLike, check_output
from distill.core.progress import progress
from distill.core.schema import split_off, validate
from distill.core.seeds import search_seeds
from distill.core.settings import FitSettings, SearchSettings
from distill.fitting.constraints import free_columns, named
from distill.fitting.critic_labels import improve_actions
from distill.fitting.gym_return import ReturnSearch
from distill.fitting.imitation import Imitation
from distill.fitting.logged import fit_log
from distill.fitting.long_runs import OnBest, measuring, run_long_search
from distill.fitting.outcome import measure
from distill.fitting.plant_return import maximise_return
from distill.fitting.safety import SafeSearch
from distill.fitting.search import Search
from distill.fitting.simulator import DEFAULT_BUDGET, Compute, Simulator, check_compute
from distill.fitting.whitening import Samples
from distill.sim.resolve import EnvLike, env_record, need_plant, resolve_env
from distill.sim.rollout import Episodes, moments_of
from distill.teachers import teacher as teachers

_MAX_CRITIC_STATES = 30_000


def fit(
    env: EnvLike | None = None,
    teacher: Any = None,
    *,
    data: PathLike | None = None,
    actions: Sequence[str] | None = None,
    output: PathLike | None = None,
    **options: Any,
) -> LinearController:
    """Distil `teacher` into u = clip(Wx + b). The result's `metrics` hold its fresh figures.

    `env` is a plant's file, a built-in plant, a Gymnasium id, `module:factory` or a function that
    makes an environment. `teacher` is a file, a torch module, a function or anything with
    `predict`; built-in plants have their own. `data` is a log to fit instead of episodes, and
    `actions` names its action columns. `output` is saved to, also while a long search runs.

    `options` are the command's flags, as keywords:

    - what to find: `goal`, `margin`, `labels`, `bias`, `features`, `names`
    - how much to run: `seed`, `episodes`, `eval_episodes`, `horizon`, `budget`
    - the optimiser: `optimizer`, `population`, `iterations`, `sigma`, `step_size`, `adam`, `l2`,
      `ranks`, `top_pairs`, `action_noise`
    - opening the task: `device`, `config`, `env_kwargs`, `activation`, `squash`, `normalize`,
      `trust`, `workers`
    - long searches: `ray`, `resume`
    """
    began, path = time.perf_counter(), None if output is None else Path(output)
    if path is not None:
        check_output(path)
    setup, rest = split_setup(options, "fit")
    compute, rest = split_off(Compute, rest, "fit")
    if env is None and data is None:
        raise DistillError("fit needs an environment, or a log given with --data.")
    if actions is not None and data is None:
        raise DistillError("--actions names the action columns of a log; give the log with --data.")
    source = None if env is None else resolve_env(env, setup.env_kwargs)
    config = None if source is None else config_for(source, setup)
    settings = validate(FitSettings, (config.fit if config else {}) | rest, "fit")
    if data is not None:
        controller = fit_log(Path(data), actions, source, teacher, setup, settings)
    else:
        assert source is not None and config is not None
        if settings.goal == "safe":
            need_plant(source, "--goal safe")
        with open_task(source, teacher, setup, config, settings.horizon) as task:
            controller = _fit_episodes(task, settings, compute, path)
    controller.metrics["seconds"] = time.perf_counter() - began
    if path is not None:
        controller.save(path)
    return controller


def _fit_episodes(
    task: Task, settings: FitSettings, compute: Compute, path: Path | None
) -> LinearController:
    teacher, plant, search = task.need_teacher(), task.env.plant, Search.seeded(settings.seed)
    long_run = settings.goal == "return" and plant is None
    check_compute(compute, path, long_run)
    if settings.labels == "critic" and not teacher.has_critic:
        raise DistillError(f"--labels critic needs a critic, and {teacher.name} has none.")
    interface = named(task.interface, settings)
    free = free_columns(interface.state_names, settings)
    demonstrations = demonstrate(task, settings, search, long_run)
    samples = Samples(demonstrations.trace.states, demonstrations.trace.outputs)
    imitation = Imitation([samples], interface.actions, free)
    yardstick = imitation.least_squares(imitation.zero())
    if settings.labels == "critic":
        imitation = Imitation(
            [_critic_samples(task, demonstrations, search)], interface.actions, free
        )
    # The optimiser's options belong to the goal's own search, which starts from a plain imitation.
    matrix = imitation.solve(
        imitation.zero(), settings if settings.goal == "match" else SearchSettings(), search
    )
    controller = from_matrix(
        matrix.cpu().numpy(),
        interface,
        env=env_record(task.source),
        teacher=teachers.record(teacher),
        settings=settings.model_dump(),
    )
    if long_run:

        def climb(simulator: Simulator, on_best: OnBest) -> None:
            ReturnSearch(task, simulator, settings, search, on_best).run(
                matrix, imitation, demonstrations
            )

        controller = run_long_search(task, controller, settings, compute, path, climb)
    elif plant is not None and settings.goal == "safe":
        matrix, safety = SafeSearch(plant, imitation, settings, search).run(matrix)
        controller = replace(with_matrix(controller, matrix.cpu().numpy()), safety=safety)
    elif plant is not None and settings.goal == "return":
        matrix = maximise_return(task, plant, matrix, imitation, settings, search)
        controller = with_matrix(controller, matrix.cpu().numpy())
    steps = task.env.steps_taken + search.plant_steps
    with measuring(path, long_run):
        metrics = measure(task, controller, yardstick, settings) | {"env_steps": steps}
    return replace(controller, metrics=metrics, history=search.history())


def demonstrate(
    task: Task, settings: FitSettings, search: Search, long_run: bool = False
) -> Episodes:
    """The teacher's episodes. Rare transients carry most of the error, so plants get thousands."""
    count = settings.episodes or (task.episodes_within_memory(2048) if task.env.plant else 48)
    budget = settings.budget or (DEFAULT_BUDGET if long_run else None)
    if budget is not None:
        if budget < task.horizon:
            raise DistillError(
                f"A budget of {budget:,} steps is less than one episode of {task.horizon:,}."
            )
        share = (
            1.0 if settings.episodes or settings.goal != "return" else 0.006 if long_run else 0.1
        )
        count = min(count, max(int(share * budget) // task.horizon, 1))
    progress(f"collecting {count:,} of the teacher's episodes")
    return task.run_teacher(search_seeds(search.rng, count))


def _critic_samples(task: Task, demonstrations: Episodes, search: Search) -> Samples:
    teacher, trace = task.need_teacher(), demonstrations.trace
    picks = np.sort(search.rng.permutation(len(trace.step))[:_MAX_CRITIC_STATES])
    rows: Tensor = torch.tensor(picks, device=task.device)
    frames = moments_of(trace.states, trace.step, teachers.depth(teacher)).frames
    inputs = teachers.inputs(teacher, frames[rows], trace.step[rows])
    better = improve_actions(
        teacher.critic, inputs, trace.outputs[rows], teacher.actions, search.generator
    )
    return Samples(trace.states[rows], better)
