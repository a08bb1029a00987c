"""`report`: one page of pictures about a controller, drawn with no display."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from distill.core import settings
from distill.core.errors import DistillError
from distill.core.files import PathLike, check_output, format_of, write_atomically, writing
from distill.core.options import lists_options
from distill.core.schema import validate
from distill.core.seeds import report_seeds
from distill.evaluation.closed_loop import ShieldedRun, equilibrium, run_both, run_shielded
from distill.evaluation.figures import Figures
from distill.laws.controller import Controller, for_reading, law_of
from distill.loops.closed_loop import ClosedLoop
from distill.loops.open_loop import OpenLoop
from distill.reporting import pages, regions
from distill.reporting.drawing import Panel
from distill.reporting.headline import headline
from distill.reporting.law import actions, bode, coefficients, eigenvalues
from distill.reporting.returns import distribution
from distill.reporting.search import convergence
from distill.reporting.shield import interventions
from distill.reporting.trajectories import Course, commands, requirements, trajectories
from distill.sim.episodes import Episodes
from distill.sim.flow import at_substeps
from distill.task.controllers import open_controller, within_limits_of
from distill.task.guesses import check_on_episodes
from distill.task.opening import reopen_task
from distill.task.setup import split_setup
from distill.task.sources import EnvLike
from distill.task.task import Task
from distill.verification.envelope import envelope_of
from distill.verification.reach.budget import usual_budget
from distill.verification.reach.cover import Outline
from distill.verification.reach.proof import outline_of
from distill.verification.review import review
from distill.verification.stored import check_stored, stored_loop

FORMATS = (".html", ".png", ".svg", ".pdf")
_FINELY_DRAWN = 1000  # steps, beyond which the samples alone fill a plot


def check_report_path(path: Path) -> None:
    format_of(path, FORMATS)
    check_output(path)


@lists_options
def report(
    controller: Controller | PathLike,
    output: PathLike,
    *,
    env: EnvLike | None = None,
    teacher: Any = None,
    **options: Any,
) -> None:
    """Write .html (self-contained), .png, .svg or .pdf, from fresh episodes."""
    from matplotlib import rc_context

    path = Path(output)
    check_report_path(path)
    setup, rest = split_setup(options, "report")
    chosen = validate(settings.RunSettings, rest, "report")
    with writing(path):
        opened = open_controller(controller, env, setup.env_kwargs)
        logged = env is None and not opened.env  # then there is nothing to run
        if logged and teacher is not None:
            raise DistillError("This controller was fitted to a log. To run a teacher, give --env.")
        task = None if logged else reopen_task(opened, env, teacher, setup, chosen.horizon)
    stored = Figures.from_metrics(opened.metrics)
    (opened, statement, _), reviewed = check_stored(opened, env), None
    if task is None:
        opened = for_reading(opened)
        name = "logged data"
        figures = stored if stored.held_out else Figures()
        spread = stored.held_out.state_spread if stored.held_out else []
        complete = len(spread) == opened.weights.shape[-1]  # the file may have been edited
        shown = [coefficients(opened, np.array(spread) if complete else None)]
        shown += [bode(opened, 0)] if opened.memory else []
    else:
        with task:
            check_on_episodes(task)
            seeds = report_seeds(chosen.seed, chosen.episodes or task.sizes.evaluating)
            evaluation, runs = run_both(task, law_of(opened), seeds, record=True)
            guarded = None
            if opened.shield and task.teacher:
                guarded = run_shielded(task, opened, seeds, record=True)
                evaluation = replace(evaluation, shielded=guarded.figures)
        outline = _outline(opened, env, task.horizon) if opened.safety == "proved" else None
        opened = for_reading(opened, task.interface.renamed(opened.state_names).titles)
        name = task.interface.name
        at_rest = equilibrium(task, law_of(opened))
        figures = replace(Figures.of(evaluation), equilibrium=at_rest, statement=statement)
        envelope = None
        if task.plant:
            loop = ClosedLoop(within_limits_of(opened, task.plant), law_of(opened))
            envelope = envelope_of(loop, task.horizon)
            reviewed = review(loop, envelope)
        shown = _closed_loop(task, opened, runs, outline, envelope, guarded)
    if search := convergence(opened, stored, figures):
        shown.insert(int(task is not None), search)
    head = headline(opened, name, figures, task.plant if task else None, reviewed)
    with rc_context(pages.STYLE):  # type: ignore[arg-type]
        kind = path.suffix.lower()[1:]
        page = pages.to_html(head, shown) if kind == "html" else pages.to_image(head, shown, kind)
    write_atomically(path, page)


def _outline(controller: Controller, env: EnvLike | None, horizon: int) -> Outline | None:
    loop = stored_loop(controller, env)
    steps = horizon if loop.plant.endless else loop.plant.steps_to_prove
    return outline_of(loop, steps, usual_budget(loop))


def _closed_loop(
    task: Task,
    controller: Controller,
    runs: list[Episodes],
    outline: Outline | None,
    envelope: np.ndarray | None,
    guarded: ShieldedRun | None,
) -> list[Panel]:
    plant, dt, visited = task.plant, task.interface.dt, runs[-1 if controller.memory else 0].trace
    named = dict(zip(("teacher", "controller")[-len(runs) :], runs, strict=True))
    drawn = list(filter(None, [distribution(named)]))
    if guarded:
        drawn.append(interventions(controller, guarded.episodes, guarded.stepped_in, dt))
        named = named | {"shielded teacher": guarded.episodes}
    # The controller's worst episode is always among those drawn.
    picks = {int(runs[-1].returns.argmin()), *range(min(task.sizes.plotting, len(runs[0].seeds)))}
    episodes = {who: [_course(task, run, i) for i in sorted(picks)] for who, run in named.items()}
    names = plant.state_names if plant and plant.sensed else controller.state_names
    drawn += [
        trajectories(names, dt, episodes, plant, outline, envelope),
        commands(controller, dt, episodes),
    ]
    if law_of(controller).switches:
        drawn += regions.of_run(controller, runs[-1], sorted(picks), dt)
    if plant and plant.requirements:
        drawn.append(requirements(plant, episodes, outline))
    law, point = law_of(controller), task.operating_point(law_of(controller))
    if len(runs) == 2:
        labels = task.label(visited.states, visited.step) if law.memory else visited.outputs
        theirs, ours = task.interface.actions.apply(labels), law(visited.law_inputs)
        drawn.append(actions(controller, theirs.cpu().numpy(), ours.cpu().numpy()))
    drawn.append(coefficients(controller, visited.law_inputs.std(0, correction=0).cpu().numpy()))
    if law.memory:
        drawn.append(bode(controller, point.region if point else 0))
    if point and point.at_rest and not point.on_boundary:
        drawn.append(eigenvalues(point.eigenvalues(), point.eigenvalues(gain=0)))
    return drawn


def _course(task: Task, run: Episodes, index: int) -> Course:
    states, plant = run.path(index), task.plant
    outputs = run.trace.outputs[run.trace.episode == index].cpu().numpy()
    held, steps = task.interface.actions.apply(outputs).reshape(len(outputs), -1), len(outputs)
    if plant:
        loop, before = OpenLoop(plant), states[:-1]
        signals = loop.drawn(run.seeds[index : index + 1], np.arange(steps))[:, 0]
        held, states = (
            loop.held(before, loop.send(before, held).inputs, signals),
            loop.split(states)[0],
        )
        if plant.continuous and steps < _FINELY_DRAWN:
            pushes = signals[:, : len(plant.disturbed)] * plant.noise_bound
            states = np.vstack([at_substeps(plant, states[:-1], held, pushes), states[-1]])
    held = np.vstack([held.repeat((len(states) - 1) // steps, 0), held[-1]])
    times = np.linspace(0, steps * (task.interface.dt or 1), len(states))
    return Course(times, np.where(np.abs(states) < 1e100, states, np.nan), held)
