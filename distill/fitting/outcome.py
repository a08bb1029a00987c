"""Measuring a finished controller on fresh episodes, for its summary and its file."""

from dataclasses import asdict
from typing import Any

import numpy as np
from torch import Tensor

from distill.analysis.distance import measure_distance
from distill.analysis.evaluation import compare, default_episodes
from distill.analysis.stability import linearise
from distill.analysis.task import Task
from distill.controller import LinearController, with_matrix
from distill.core.seeds import report_seeds
from distill.core.settings import FitSettings


def fresh_seeds(task: Task, settings: FitSettings) -> np.ndarray:
    return report_seeds(settings.seed, settings.eval_episodes or default_episodes(task))


def measure(
    task: Task, controller: LinearController, yardstick: Tensor, settings: FitSettings
) -> dict[str, Any]:
    """The evaluation, with the distance of the least-squares matrix `yardstick` beside it."""
    evaluation, (teacher_run, _) = compare(task, controller, fresh_seeds(task, settings))
    visited = teacher_run.trace
    least_squares = with_matrix(controller, yardstick.cpu().numpy())
    distance = measure_distance(least_squares, visited.states, visited.outputs).policy_distance
    return (
        asdict(evaluation) | {"least_squares_distance": distance} | resting_point(task, controller)
    )


def resting_point(task: Task, controller: LinearController) -> dict[str, Any]:
    plant = task.env.plant
    if plant is None:
        return {}
    loop = linearise(plant, controller.matrix)
    rest = loop.equilibrium
    return {
        "equilibrium": None if rest is None else rest.tolist(),
        "equilibrium_is_safe": None if rest is None else bool(plant.contains(rest)),
        "spectral_radius": loop.spectral_radius(),
    }
