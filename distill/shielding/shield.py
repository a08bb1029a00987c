"""`shield`: give a proved law the rows with which it guards another controller."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from distill.core.errors import DistillError
from distill.core.files import PathLike, writing
from distill.core.options import lists_options
from distill.core.schema import validate
from distill.core.seeds import report_seeds, search_seeds
from distill.core.settings import ShieldSettings
from distill.evaluation.closed_loop import equilibrium, run_both, run_shielded
from distill.evaluation.figures import Figures
from distill.laws.controller import Controller, law_of
from distill.laws.inputs import unless_replaced, with_inputs
from distill.loops.closed_loop import ClosedLoop
from distill.loops.shielded import kept_by_a_shield
from distill.shielding.candidates import Candidates
from distill.task.controllers import controlled_plant, open_controller
from distill.task.guesses import check_on_episodes
from distill.task.opening import reopen_task
from distill.task.setup import split_setup
from distill.task.sources import EnvLike, env_record
from distill.task.task import Task
from distill.teachers import teacher as teachers
from distill.verification.caveats import warn_of_caveats
from distill.verification.claim import Claim
from distill.verification.reach.budget import usual_budget
from distill.verification.stored import loop_on, runs_at_dt_of
from distill.verification.verdicts import Proved, Statement
from distill.verification.verify import verify, verify_shield

_EPISODES = 64  # that show where the network and the law go
_WITHOUT_A_TEACHER = 3  # times as far as the law goes


@lists_options
def shield(
    controller: Controller | PathLike,
    *,
    env: EnvLike | None = None,
    teacher: Any = None,
    output: PathLike | None = None,
    **options: Any,
) -> Controller:
    """The same law, with a proved shield. Its `guard` then lets any proposal through from which
    the law is sure to recover.

    The law is proved again first. The teacher is not needed for that, and the proof does not depend
    on it: it only shows which readings the rows should make room for. The result's `metrics` hold
    the `shielded` teacher's figures, with its `interventions`.
    """
    began = time.perf_counter()
    setup, rest = split_setup(options, "shield")
    chosen = validate(ShieldSettings, rest, "shield")
    given = open_controller(controller, env)
    with writing(output) as inputs:  # it may replace the controller itself, and no other input
        inputs += unless_replaced(controller, output)
        plant = controlled_plant(given, env, "A shield")[1]
        task = reopen_task(given, env, teacher, setup, None)
    if not runs_at_dt_of(given, plant):
        raise DistillError(f"The controller's dt is not that of {plant.name}, so it has no proof.")
    given = replace(given, env=env_record(task.source))
    if task.teacher and (teacher is not None or not given.teacher):
        given = replace(given, teacher=teachers.record(task.teacher))
    if chosen.margin is not None:
        given = replace(given, settings=given.settings | {"margin": chosen.margin})
    with task:
        check_on_episodes(task)
        shielded, statement = with_shield(given, loop_on(plant, given), task, chosen.seed)
        seeds = report_seeds(chosen.seed, chosen.episodes)
        evaluation = run_both(task, law_of(shielded), seeds)[0]
        if task.teacher:
            evaluation = replace(evaluation, shielded=run_shielded(task, shielded, seeds).figures)
    figures = replace(
        Figures.of(evaluation),
        equilibrium=equilibrium(task, law_of(shielded)),
        statement=statement,
        memory_reasons=Figures.from_metrics(given.metrics).memory_reasons,
        seconds=time.perf_counter() - began,
    )
    shielded = with_inputs(replace(shielded, metrics=figures.to_metrics()), inputs)
    if output is not None:
        shielded.save(Path(output))
    return shielded


def with_shield(
    controller: Controller, loop: ClosedLoop, task: Task, seed: int, proved: Proved | None = None
) -> tuple[Controller, Statement]:
    """`loop` is the controller's, and `proved` its law's verdict, if that was just found."""
    loop = replace(loop, shield=None)
    if not kept_by_a_shield(loop.plant).constrained:
        raise DistillError(
            f"{loop.plant.name} has nothing that a shield could keep. It needs a safe bound, or a "
            "requirement that holds from the start and has no `by`."
        )
    verdict = proved or verify(loop)
    if not isinstance(verdict, Proved):
        raise DistillError(
            f"A shield needs a proved law. At --margin {loop.gain_tolerance:g}, this one is not: "
            f"{Statement.of(verdict, Claim.of(loop)).reason}. Fit it with --goal safe."
        )
    warn_of_caveats(loop, safe=True)
    candidates, reasons = _candidates(loop, task, np.random.default_rng(seed)), []
    for rows in candidates:
        guarded = replace(loop, shield=rows)
        found = verify_shield(guarded, usual_budget(loop))
        if isinstance(found, Proved):
            statement = Statement.of(verdict + found, Claim.of(guarded))
            return replace(controller, shield=rows, safety="proved"), statement
        reasons = [f"for the tightest rows tried, {Statement.of(found, Claim.of(guarded)).reason}"]
    advice = "fit it with a larger --margin, and give shield a smaller one"
    advice = "fit a single law, without --regions" if loop.law.switches else advice
    causes = "; ".join(dict.fromkeys(candidates.obstacles + reasons))
    raise DistillError(f"No shield could be proved: {causes}. To leave it more room, {advice}.")


def _candidates(loop: ClosedLoop, task: Task, rng: np.random.Generator) -> Candidates:
    seeds = search_seeds(rng, _EPISODES)
    traces = [task.run_student(loop.law, seeds, record=True).trace]
    traces += [task.run_teacher(seeds).trace] if task.teacher else []
    readings = [trace.readings.cpu().numpy() for trace in traces]
    actions = loop.law.actions.clip(traces[-1].outputs.cpu().numpy())
    visited = np.vstack(readings)
    if not task.teacher:  # whatever is to be guarded may well go further than the law does
        visited = np.vstack(
            [visited, _WITHOUT_A_TEACHER * (visited - visited.mean(0)) + visited.mean(0)]
        )
    return Candidates(loop, visited, np.hstack([readings[-1], actions]), rng)
