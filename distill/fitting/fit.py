"""`fit`: from a teacher, or from logged data, to a linear controller."""

from collections.abc import Sequence
from typing import Any

from distill.core.errors import DistillError, warn
from distill.core.files import PathLike, writing
from distill.core.options import lists_options
from distill.core.schema import split_off
from distill.core.settings import LogOptions, given
from distill.evaluation.advice import shortfall
from distill.fitting.collecting import collect
from distill.fitting.goals import choose_goal
from distill.fitting.logged import Logged, fit_log
from distill.fitting.measuring import measure
from distill.fitting.request import Request
from distill.laws.controller import Controller
from distill.task.opening import config_for, open_task
from distill.task.sources import EnvLike, resolve_env


@lists_options
def fit(
    env: EnvLike | None = None,
    teacher: Any = None,
    *,
    data: Logged | None = None,
    actions: Sequence[str] | None = None,
    output: PathLike | None = None,
    **options: Any,
) -> Controller:
    """Distil `teacher` into u = clip(Wx + b). The result's `metrics` hold its fresh figures.

    `env` is a plant's file, a built-in plant, a Gymnasium id, `module:factory`, an environment or
    a function that makes one. `teacher` is a file, a torch module, a function or anything with
    `predict`; built-in plants have their own. `data` is a log to fit instead of episodes: arrays
    (states [N, n], actions [N, m]), or a file, whose action columns `actions` names. `output` is
    saved to, also while a long search runs.

    With `regions` above 1 the result is a `ScheduledController`, unless one law does as well.
    """
    of_the_log, options = split_off(LogOptions, given(**options), "fit")
    request = Request.parse("fit", output, options)
    if data is not None:
        with writing(output) as inputs:
            fitted = fit_log(data, actions, of_the_log, env, teacher, request)
        return request.deliver(*fitted, inputs)
    if env is None:
        raise DistillError("fit needs an environment, or a log given with --data.")
    for key in given(actions=actions, **of_the_log.model_dump()):
        raise DistillError(f"--{key.replace('_', '-')} is about a log; give the log with --data.")

    with writing(output) as inputs:
        source = resolve_env(env, request.setup.env_kwargs)
        config = config_for(source, request.setup)
        settings = request.settings(config.fit)
        task = open_task(source, teacher, request.setup, config, settings.horizon)
    with task, choose_goal(task, settings, request) as goal:
        collected = collect(task, goal)
        found = goal.find(task, collected)
        controller, figures = measure(task, goal, found, collected)
    controller = request.deliver(controller, figures, inputs)
    if worse := shortfall(controller, figures, task.plant):
        warn(worse)
    return controller
