"""Measuring a finished law on fresh episodes, for its summary and its file."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from distill.core.seeds import report_seeds
from distill.core.settings import FitSettings
from distill.core.spaces import titled
from distill.evaluation.closed_loop import equilibrium, performance, run_both, run_counting
from distill.evaluation.distance import along_its_own, distance_along
from distill.evaluation.figures import Baseline, Figures, Refinement, Standing, Work
from distill.fitting.data import Data, Found, as_controller
from distill.fitting.goals import Goal
from distill.laws.controller import Controller
from distill.laws.law import Law
from distill.loops.closed_loop import ClosedLoop
from distill.sim.episodes import Episodes
from distill.task.task import Task
from distill.verification.claim import Claim
from distill.verification.verdicts import Statement


def measure(task: Task, goal: Goal[Any], found: Found, data: Data) -> tuple[Controller, Figures]:
    """Beside its teacher, and with the distance of plain least squares for scale."""
    work, imitation = _work(task, goal), data.imitation
    if imitation.anchor and not found.law.memory:
        spread = imitation.moments.spread
        names = titled(data.interface.state_names, data.interface.titles)
        imitation.anchor.warn_of_fragile(found.law.beside(spread), spread, names)
    evaluation, (teacher_run, _) = run_both(task, found.law, _fresh_seeds(task, goal.settings))
    plain = data.plain.least_squares(data.plain.zero())
    # A law with memory is measured on other episodes, so that figure would be no scale for it.
    baseline = None if found.law.memory else Baseline(distance_along(plain, teacher_run))
    figures = replace(Figures.of(evaluation), baseline=baseline, work=work)
    return _completed(task, goal, found, data, figures)


def measure_change(
    task: Task, goal: Goal[Any], found: Found, data: Data, before: Law
) -> tuple[Controller, Figures]:
    """Beside the law that it was refined from."""
    work, seeds, focus = _work(task, goal), _fresh_seeds(task, goal.settings), data.focus
    assert focus is not None
    if focus.states is None:  # that episode was fitted to, so it is no longer fresh
        seeds = np.where(np.isin(seeds, focus.seeds), seeds.max() + 1, seeds)
    fresh, own = task.run_teacher(seeds), bool(before.memory)

    def distance(law: Law, its: Episodes, teachers: Episodes) -> float:
        return (
            along_its_own(task, law, its).policy_distance if own else distance_along(law, teachers)
        )

    def standing(law: Law, run: Episodes) -> Standing:
        overall = performance(task, run)
        local = task.run_student(law, focus.seeds, focus.states, record=own)
        return Standing(
            local_distance=distance(law, local, focus.episodes),
            local_return=float(local.returns.mean()),
            policy_distance=distance(law, run, fresh),
            return_mean=overall.return_mean,
            return_stderr=overall.return_stderr,
            safe_rate=overall.safe_rate,
            requirements=overall.requirements,
        )

    run, switching = run_counting(task, found.law, seeds, record=own)
    earlier = task.run_student(before, seeds, record=own)
    change = Refinement(standing(before, earlier), standing(found.law, run))
    name = task.need_teacher().name
    figures = Figures(refinement=change, work=work, teacher_name=name, switching=switching)
    return _completed(task, goal, found, data, figures)


def bounds_of(states: Tensor) -> list[list[float]]:
    """The least and the greatest [2, n] of states [N, n]."""
    return [states.amin(0).tolist(), states.amax(0).tolist()]


def _fresh_seeds(task: Task, settings: FitSettings) -> np.ndarray:
    return report_seeds(settings.seed, settings.eval_episodes or task.sizes.evaluating)


def _work(task: Task, goal: Goal[Any]) -> Work:
    """Read it before measuring, whose steps do not count."""
    return Work(goal.context.used, task.env.steps_taken + goal.context.kernel_steps)


def _completed(
    task: Task, goal: Goal[Any], found: Found, data: Data, figures: Figures
) -> tuple[Controller, Figures]:
    """The controller, and `figures` with the parts that fitting and refining share."""
    statement = None
    if found.verdict and task.plant:
        loop = ClosedLoop(task.plant, found.law, goal.settings.margin)
        statement = Statement.of(found.verdict, Claim.of(loop))
    rest = equilibrium(task, found.law)
    return (
        replace(as_controller(found, task, data, goal.settings), history=goal.context.history()),
        replace(
            figures,
            equilibrium=rest,
            statement=statement,
            descent=found.descent,
            obstacles=found.obstacles,
            memory_reasons=found.memory_reasons,
            reading_bounds=None if task.plant else bounds_of(data.episodes.trace.states),
        ),
    )
