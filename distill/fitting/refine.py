"""`refine`: do better around one state, and move as little as possible elsewhere."""

from dataclasses import replace
from typing import Any

import numpy as np

from distill.core.errors import DistillError, warn
from distill.core.files import PathLike, writing
from distill.core.options import lists_options
from distill.core.schema import split_off
from distill.core.settings import Where
from distill.evaluation.advice import is_less_safe
from distill.evaluation.figures import Figures
from distill.fitting.collecting import collect_around
from distill.fitting.data import Found
from distill.fitting.goals import choose_goal
from distill.fitting.measuring import measure_change
from distill.fitting.request import Request
from distill.laws.controller import Controller, kept_settings, law_of
from distill.laws.inputs import protect_inputs, unless_replaced
from distill.readers.states import reset_seeds_in
from distill.shielding.shield import with_shield
from distill.task.controllers import open_controller
from distill.task.opening import reopen_task
from distill.task.sources import EnvLike
from distill.task.task import Task
from distill.verification.stored import claims_safety, stored_loop
from distill.verification.verdicts import Proved


@lists_options
def refine(
    controller: Controller | PathLike,
    state: Any = None,
    *,
    env: EnvLike | None = None,
    teacher: Any = None,
    output: PathLike | None = None,
    **options: Any,
) -> Controller:
    """Minimise weight · local distance + (1 − weight) · drift from `controller`. Keep its goal.

    Give `state` (numbers, text or a file of states) or `reset_seed`. For goal `return` the two
    terms are the return from there and the return overall. The result's `metrics` hold `before` and
    `after`. Of several laws, only those that it uses from there change. The options of `fit` that
    say what to find default to the controller's. A shield is made anew.
    """
    request = Request.parse("refine", output, options)
    where, rest = split_off(Where, request.keywords, "refine")
    if state is None and where.reset_seed is None:
        raise DistillError("Say where to refine, with --state or --reset-seed.")

    given = open_controller(controller, env, request.setup.env_kwargs)
    settings = replace(request, keywords=rest).settings(_inherited(given))
    if settings.regions != law_of(given).regions:
        raise DistillError("refine keeps a controller's regions. For another number, fit again.")
    if settings.memory or settings.integrate:
        raise DistillError("refine keeps a controller's memory. For another kind, fit again.")
    with writing(output) as inputs:  # it may replace the controller itself, and no other input
        protect_inputs(given)
        inputs += unless_replaced(controller, output)
        task = reopen_task(given, env, teacher, request.setup, settings.horizon)
        starts = None if state is None else task.parse_starts(state, given.state_names)
        seeds = reset_seeds_in(state) if where.reset_seed is None else None
    with task, choose_goal(task, settings, request) as goal:
        collected = collect_around(task, goal, given, starts, seeds, where)
        found = goal.find(task, collected)
        refined, figures = measure_change(task, goal, found, collected, law_of(given))
        if given.shield:
            refined, figures = _shielded_anew(refined, figures, found, task, env, settings.seed)
    if settings.goal != "match" and np.array_equal(refined.matrix, given.matrix):
        warn("Nothing better was found, so the coefficients are unchanged.")
    change = figures.refinement
    if change and is_less_safe(change.after.safe_rate, than=change.before.safe_rate):
        warn("The refined controller is less safe. Try a lower --weight, or fit with --goal safe.")
    return request.deliver(refined, figures, inputs)


def _shielded_anew(
    refined: Controller, figures: Figures, found: Found, task: Task, env: EnvLike | None, seed: int
) -> tuple[Controller, Figures]:
    proved = found.verdict if isinstance(found.verdict, Proved) else None
    try:
        shielded, statement = with_shield(refined, stored_loop(refined, env), task, seed, proved)
    except DistillError as error:
        raise DistillError(
            f"The refined law needs a new shield, so nothing was saved. {error}"
        ) from None
    return shielded, replace(figures, statement=statement)


def _inherited(given: Controller) -> dict[str, Any]:
    """A safe controller stays safe, whatever it was fitted for."""
    kept = kept_settings(given).model_dump(exclude_none=True) | {"regions": law_of(given).regions}
    return kept | ({"goal": "safe"} if claims_safety(given) else {})
