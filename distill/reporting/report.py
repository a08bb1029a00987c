"""`report`: one page of pictures about a controller, drawn with no display."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from distill.analysis import summaries
from distill.analysis.evaluation import compare, default_episodes
from distill.analysis.stability import linearise
from distill.analysis.task import Task, reopen_task, split_setup
from distill.controller import LinearController
from distill.core import settings
from distill.core.errors import DistillError
from distill.core.files import PathLike, check_output, write_atomically
from distill.core.schema import Horizon, Schema, Seed, validate
from distill.core.seeds import report_seeds
from distill.opening import open_controller
from distill.reporting import pages, panels
from distill.sim.resolve import EnvLike
from distill.sim.rollout import Episodes

FORMATS = (".html", ".png", ".svg", ".pdf")


class _Options(Schema):
    episodes: settings.Episodes | None = None
    horizon: Horizon | None = None
    seed: Seed = 0


def check_report_path(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise DistillError(f"Cannot tell the format of {path}. Use one of {', '.join(FORMATS)}.")
    check_output(path)


def report(
    controller: LinearController | PathLike,
    output: PathLike,
    *,
    env: EnvLike | None = None,
    teacher: Any = None,
    **options: Any,
) -> None:
    """Write .html (self-contained), .png, .svg or .pdf, from fresh episodes.

    `options` are `episodes`, `horizon`, `seed` and those that open the task (see `fit`).
    """
    from matplotlib import rc_context

    path = Path(output)
    check_report_path(path)
    setup, rest = split_setup(options, "report")
    chosen = validate(_Options, rest, "report")
    law = open_controller(controller, env, setup.env_kwargs)
    yardstick = law.metrics.get("least_squares_distance")
    yardstick = yardstick if isinstance(yardstick, float) and not law.action.discrete else None
    shown = [
        panels.convergence([entry for entry in law.history if isinstance(entry, dict)], yardstick)
    ]
    if env is None and not law.env:  # fitted to a log alone: there is nothing to run
        name, figures = "logged data", law.metrics if "held_out_rows" in law.metrics else {}
        spread = figures.get("state_spread")
        shown.append(panels.coefficients(law, None if spread is None else np.array(spread, float)))
    else:
        with reopen_task(law, env, teacher, setup, chosen.horizon) as task:
            seeds = report_seeds(chosen.seed, chosen.episodes or default_episodes(task))
            evaluation, runs = compare(task, law, seeds, record=True)
        name, figures = task.interface.name, asdict(evaluation)
        shown += _closed_loop(task, law, runs)
    title, drawn = f"Linear controller for {name}", [panel for panel in shown if panel]
    with rc_context(pages.STYLE):  # type: ignore[arg-type]
        if path.suffix.lower() == ".html":
            lines = [
                *summaries.control_law(law),
                "",
                *summaries.figures(figures),
                summaries.safety(law),
            ]
            write_atomically(path, pages.to_html(title, "\n".join(lines).strip("\n"), drawn))
        else:
            write_atomically(path, pages.to_image(title, drawn, path.suffix.lower()[1:]))


def _closed_loop(task: Task, law: LinearController, runs: list[Episodes]) -> list[panels.Panel]:
    visited, plant, drawn = runs[0].trace, task.env.plant, []
    if len(runs) == 2:
        theirs = task.interface.actions.apply(visited.outputs)
        drawn.append(panels.actions(law, theirs.cpu().numpy(), law(visited.states).cpu().numpy()))
    # The controller's worst episode is always among those drawn.
    picks = {int(runs[-1].returns.argmin()), *range(min(5 if plant else 0, len(runs[0].seeds)))}
    named = zip(("teacher", "controller")[-len(runs) :], runs, strict=True)
    episodes = {who: [_states_of(run, index) for index in sorted(picks)] for who, run in named}
    drawn.append(panels.trajectories(law, episodes, plant))
    drawn.append(panels.coefficients(law, visited.states.std(0, correction=0).cpu().numpy()))
    if plant is not None and (loop := linearise(plant, law.matrix)).equilibrium is not None:
        drawn.append(panels.eigenvalues(loop.eigenvalues(), loop.eigenvalues(gain=0)))
    return drawn


def _states_of(run: Episodes, index: int) -> np.ndarray:
    states = np.vstack(
        [run.trace.states[run.trace.episode == index].cpu().numpy(), run.final[index]]
    )
    return np.where(np.abs(states) < 1e100, states, np.nan)
