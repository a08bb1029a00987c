"""`compare`: several controllers and their teacher, on the same fresh episodes."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from distill.core.errors import DistillError
from distill.core.files import PathLike, write_atomically, writing
from distill.core.options import lists_options
from distill.core.progress import progress
from distill.core.schema import validate
from distill.core.seeds import report_seeds
from distill.core.settings import FitSettings, RunSettings
from distill.evaluation import statistics, tables
from distill.evaluation.closed_loop import performance, run_shielded
from distill.evaluation.distance import along_its_own, distance_along
from distill.evaluation.figures import (
    Comparison,
    Contender,
    Figures,
    Gap,
    Pooled,
    ShieldedContender,
)
from distill.laws.controller import Controller, kept_settings, law_of
from distill.sim.episodes import Episodes
from distill.task.controllers import open_controller
from distill.task.guesses import check_on_episodes
from distill.task.opening import reopen_task
from distill.task.setup import Setup, split_setup
from distill.task.sources import EnvLike
from distill.task.task import Task

Subject = Controller | PathLike


@lists_options
def compare(
    *controllers: Subject | Sequence[Subject],
    env: EnvLike | None = None,
    teacher: Any = None,
    output: PathLike | None = None,
    **options: Any,
) -> Comparison:
    """Run each controller (or file, or list of them) and their teacher on the same episodes.

    Fits that differ only in their seed are also pooled. `output` is a table to write, as .csv, .md
    or .tex.
    """
    setup, rest = split_setup(options, "compare")
    chosen = validate(RunSettings, rest, "compare")
    given = [
        one for own in controllers for one in (own if isinstance(own, list | tuple) else [own])
    ]
    if not given:
        raise DistillError("compare needs at least one controller.")
    write = None if output is None else tables.writer_for(Path(output))
    names = [
        os.fspath(one) if isinstance(one, str | os.PathLike) else f"controller {place}"
        for place, one in enumerate(given, 1)
    ]
    with writing(output):
        opened = [open_controller(one, env, setup.env_kwargs) for one in given]
        task = _shared_task(names, opened, env, teacher, setup, chosen.horizon)
    with task:
        result = _run(task, names, opened, chosen)
    if output is not None and write is not None:
        write_atomically(Path(output), write(result))
    return result


def _shared_task(
    names: list[str],
    controllers: list[Controller],
    env: EnvLike | None,
    teacher: Any,
    setup: Setup,
    horizon: int | None,
) -> Task:
    """What the caller does not say, the controllers that stored it must agree on."""

    def agreed(what: str, flag: str, said: Any, of: Callable[[Controller], Any]) -> Controller:
        knowing = [(name, own) for name, own in zip(names, controllers, strict=True) if of(own)]
        for name, own in knowing[1:] if said is None else ():
            if of(own) != of(knowing[0][1]):
                raise DistillError(
                    f"{knowing[0][0]} and {name} were fitted with different {what}. "
                    f"Say which one to compare them on with {flag}."
                )
        return knowing[0][1] if knowing else controllers[0]

    def lasting(controller: Controller) -> Any:
        """A fit with no horizon of its own ran for its environment's."""
        stored = Figures.from_metrics(controller.metrics)
        return (stored.evaluation or stored.refinement) and [kept_settings(controller).horizon]

    def options(own: Controller) -> Any:
        """They still apply where the caller names the task that it was fitted on."""
        return own.env.get("name") == env and "kwargs" in own.env and [own.env["kwargs"]]

    if env is None:
        placed = agreed("environments", "--env", None, lambda own: _wherever(own.env))
    else:
        placed = agreed("options", "--env-kwargs", setup.env_kwargs or None, options)
    taught = agreed("teachers", "--teacher", teacher, lambda own: _wherever(own.teacher))
    timed = agreed("horizons", "--horizon", horizon, lasting)
    both = replace(placed, teacher=taught.teacher, settings=timed.settings)
    task = reopen_task(both, env, teacher, setup, horizon)
    for name, own in zip(names, controllers, strict=True):
        try:
            own.check_fits(task.interface)
        except DistillError as error:
            raise DistillError(f"{name}: {error}") from None
    return task


def _wherever(record: dict[str, Any]) -> dict[str, Any]:
    """An environment or a teacher, wherever its file was."""
    return {key: value for key, value in record.items() if key not in ("path", "titles")}


def _run(
    task: Task, names: list[str], controllers: list[Controller], chosen: RunSettings
) -> Comparison:
    seeds = report_seeds(chosen.seed, chosen.episodes or task.sizes.evaluating)
    check_on_episodes(task)
    progress("evaluating the teacher")
    theirs = task.run_teacher(seeds) if task.teacher else None
    rows: list[Contender] = []
    for name, controller in zip(names, controllers, strict=True):
        progress("evaluating the controllers", len(rows), len(names))
        law = law_of(controller)
        run, distance = task.run_student(law, seeds, record=bool(theirs and law.memory)), None
        if theirs and law.memory:
            distance = along_its_own(task, law, run).policy_distance
        elif theirs:
            distance = distance_along(law, theirs)
        shielded = None
        if theirs and controller.shield:
            figures, guarded, _ = run_shielded(task, controller, seeds)
            gap = _gap(guarded.returns[None], theirs, chosen.seed)
            shielded = ShieldedContender(**vars(figures), **vars(gap))
        rows.append(
            Contender(
                name=name,
                student=performance(task, run, theirs),
                policy_distance=distance,
                coefficients=int(np.count_nonzero(law.parameters)),
                shielded=shielded,
                **vars(_gap(run.returns[None], theirs, chosen.seed)),
            )
        )
    pools = [_pooled([rows[i] for i in own], theirs, chosen.seed) for own in _repeats(controllers)]
    return Comparison(
        performance(task, theirs) if theirs else None,
        rows,
        pools,
        len(seeds),
        str(task.device),
        task.teacher.name if task.teacher else None,
    )


def _gap(runs: np.ndarray, theirs: Episodes | None, seed: int) -> Gap:
    if theirs is None:
        return Gap()
    means = runs.mean(), theirs.returns.mean()
    bootstrap = statistics.Bootstrap(runs, theirs.returns, np.random.default_rng(seed))
    return Gap(
        share=float(statistics.share(*means)) if means[1] else None,
        share_interval=(
            bootstrap.interval(statistics.share) if bootstrap.teacher_has_a_sign else None
        ),
        difference=float(statistics.difference(*means)),
        difference_interval=bootstrap.interval(statistics.difference),
    )


def _repeats(controllers: list[Controller]) -> list[list[int]]:
    """The places of fits that differ only in their seed, with one for each seed.

    A refined controller does not say where it was refined, nor a log's fit what the log held.
    """
    groups: dict[str, dict[str, int]] = {}
    for place, fitted in enumerate(controllers):
        if Figures.from_metrics(fitted.metrics).evaluation and "seed" in fitted.settings:
            settings = FitSettings().model_dump() | fitted.settings | {"seed": None}
            recipe = json.dumps(
                [_wherever(fitted.env), _wherever(fitted.teacher), settings], sort_keys=True
            )
            groups.setdefault(recipe, {}).setdefault(str(fitted.settings["seed"]), place)
    return [list(group.values()) for group in groups.values() if len(group) > 1]


def _pooled(rows: list[Contender], theirs: Episodes | None, seed: int) -> Pooled:
    runs = np.array([row.student.returns for row in rows])

    def mean(values: list[Any]) -> float | None:
        return None if None in values else float(np.mean(values))

    return Pooled(
        names=[row.name for row in rows],
        return_mean=float(runs.mean()),
        return_iqm=statistics.interquartile_mean(runs),
        safe_rate=mean([row.student.safe_rate for row in rows]),
        success_rate=mean([row.student.success_rate for row in rows]),
        policy_distance=mean([row.policy_distance for row in rows]),
        coefficients=max(row.coefficients for row in rows),
        **vars(_gap(runs, theirs, seed)),
    )
