"""A law and its teacher in closed loop, on the same episodes."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from distill.core.progress import progress
from distill.evaluation.distance import along_its_own, measure_distance
from distill.evaluation.figures import Equilibrium, Evaluation, Performance, Shielded, Switching
from distill.evaluation.statistics import interquartile_mean, standard_error
from distill.evaluation.switching import Switches
from distill.laws.controller import Controller
from distill.laws.law import Law
from distill.loops.closed_loop import ClosedLoop
from distill.plants.plant import Plant
from distill.sim.episodes import Episodes, Perturbations
from distill.sim.monitor import Monitor
from distill.task.task import Task


def performance(task: Task, episodes: Episodes, beside: Episodes | None = None) -> Performance:
    """An environment may tell of success only where there is some, as in the run `beside` it."""
    returns = episodes.returns
    told = not np.isnan([episodes.success, (beside or episodes).success]).all()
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
        standard_error(returns),
        float(returns.min()),
        float(episodes.lengths.mean()),
        float(1 - episodes.failed.mean()) if task.plant else None,
        worst,
        _requirements(task.plant, episodes.monitor) if task.plant and episodes.monitor else [],
        interquartile_mean(returns),
        float((episodes.success == 1).mean()) if told else None,
        returns.tolist(),
    )


def _requirements(plant: Plant, monitor: Monitor) -> list[dict[str, Any]]:
    return [
        {
            "requirement": each.text,
            "met": float(np.isinf(monitor.broken_at[:, index]).mean()),
            "least_margin": float(each.written_margin(monitor.margins[index]).min()),
        }
        for index, each in enumerate(plant.requirements, 1)
    ]


def run_both(
    task: Task,
    law: Law | None,
    seeds: np.ndarray,
    states: np.ndarray | None = None,
    perturbations: Perturbations | None = None,
    record: bool = False,
) -> tuple[Evaluation, list[Episodes]]:
    """Also returns the episodes run: the teacher's, then the law's, of those there are."""
    result = Evaluation(None, None, None, None, None, len(seeds), str(task.device))
    runs = []
    if task.teacher is not None:
        progress("evaluating the teacher")
        runs.append(task.run_teacher(seeds, states, perturbations, record or law is not None))
        result = replace(result, teacher=performance(task, runs[0]), teacher_name=task.teacher.name)
    if law is not None:
        if runs and not law.memory:
            visited = runs[0].trace
            # With a delay or noise, what the teacher applied is not its answer to that state.
            clean = perturbations is None or (
                not perturbations.delay and perturbations.noise is None
            )
            outputs = visited.outputs if clean else task.label(visited.states, visited.step)
            result = replace(result, **vars(measure_distance(law, visited.readings, outputs)))
        progress("evaluating the controller")
        own_too = bool(runs and (law.memory or (task.plant and task.plant.is_rig)))
        run, switching = run_counting(task, law, seeds, states, perturbations, record or own_too)
        if own_too:
            distance = along_its_own(task, law, run)
            result = replace(result, own_distance=distance.policy_distance)
            # The teacher's episodes have no memory to go with them.
            result = replace(result, **vars(distance)) if law.memory else result
        result = replace(result, student=performance(task, run, *runs), switching=switching)
        if runs:
            result = replace(
                result, difference_stderr=standard_error(run.returns - runs[0].returns)
            )
        runs.append(run)
    return result, runs


class ShieldedRun(NamedTuple):
    figures: Shielded
    episodes: Episodes
    stepped_in: list[np.ndarray]  # for each step, the episodes in which the shield did


def run_shielded(
    task: Task, controller: Controller, seeds: np.ndarray, *args: Any, **options: Any
) -> ShieldedRun:
    """`Task.run_guarded`, with its figures."""
    progress("evaluating the shield")
    run, stepped_in = task.run_guarded(controller, seeds, *args, **options)
    share = sum(map(len, stepped_in)) / int(run.lengths.sum())
    return ShieldedRun(
        Shielded(**vars(performance(task, run)), interventions=share), run, stepped_in
    )


def run_counting(
    task: Task,
    law: Law,
    seeds: np.ndarray,
    states: np.ndarray | None = None,
    perturbations: Perturbations | None = None,
    record: bool = False,
) -> tuple[Episodes, Switching | None]:
    """A law's episodes, and its switches if it has any."""
    switches = Switches(law, len(seeds), task.device) if law.switches else None
    run = task.run_student(law, seeds, states, perturbations, record, switches)
    return run, switches.figures(task.interface.dt) if switches else None


def equilibrium(task: Task, law: Law) -> Equilibrium | None:
    point, plant = task.operating_point(law), task.plant
    if point is None or plant is None:
        return None
    names, radius = list(plant.state_names) if plant.sensed else None, point.spectral_radius()
    if not point.at_rest:
        return Equilibrium(None, None, radius, names)
    rest = point.local.state[: plant.states]
    safe = bool(ClosedLoop(plant, law).may_rest(point.local.state, point.local.inputs))
    return Equilibrium(rest.tolist(), safe, radius, names, point.on_boundary)
