"""Trying the other usual forward passes of a teacher whose file does not settle its own.

It only warns. A return never chooses how a network is read.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from distill.core.errors import DistillError, warn
from distill.core.progress import note, progress
from distill.core.seeds import search_seeds
from distill.core.wording import number
from distill.sim.episodes import Driver, Moment, run_episodes
from distill.task.task import Task
from distill.teachers import teacher as teachers
from distill.teachers.teacher import Teacher

_BUDGET_SHARE, _MOST_STEPS = 0.1, 1000
_CONFIRMING = 5  # times the task's `trying` episodes
# A better return is higher by this share, and by so many standard errors.
_PROMISING, _CLEAR, _ERRORS = 0.1, 0.2, 2.5


def check_guesses(task: Task, budget: int | None = None) -> None:
    """A few episodes of each reading, and then fresh ones of each activation's best."""
    readings = {} if task.teacher is None else teachers.other_readings(task.teacher)
    if len(readings) < 2:
        return
    name, horizon, rng = (
        task.need_teacher().name,
        min(task.horizon, _MOST_STEPS),
        np.random.default_rng(0),
    )
    count, room = task.sizes.trying, _BUDGET_SHARE * (budget or np.inf) / horizon
    if room < len(readings) * count + 4 * len({activation for activation, _ in readings}):
        note(f"{name}: the budget leaves no room to try other activations and outputs.")
        return
    progress("trying other activations and outputs")
    screened = _returns(task, list(readings.values()), search_seeds(rng, count), horizon)
    means = dict(zip(readings, screened.mean(1), strict=True))
    best: dict[str, tuple[str, str]] = {}
    for flags in readings:  # the assumed output comes first, and stays unless another beats it
        if flags[0] not in best or _beats(means[flags], means[best[flags[0]]], _PROMISING):
            best[flags[0]] = flags
    rivals = [flags for flags in best.values() if _beats(means[flags], means["", ""], _PROMISING)]
    if not rivals:
        return
    left = (room - screened.size) / (len(rivals) + 1)
    seeds = search_seeds(rng, int(min(_CONFIRMING * count, left)))
    ours, *theirs = _returns(
        task, [readings[flags] for flags in [("", ""), *rivals]], seeds, horizon
    )
    better = [
        f"{number(returns.mean())} with {' '.join(filter(None, flags))}"
        for flags, returns in sorted(zip(rivals, theirs, strict=True), key=lambda r: -r[1].mean())
        if _clearly_beats(returns, ours)
    ]
    if better:
        warn(
            f"{name} may be read wrongly. Its return is {number(ours.mean())} as assumed, and "
            f"{', or '.join(better)}, over {len(seeds)} episodes. Say how it was trained."
        )


def _beats(theirs: float, ours: float, share: float) -> bool:
    return bool(theirs - ours > share * max(abs(theirs), abs(ours)))


def _clearly_beats(theirs: np.ndarray, ours: np.ndarray) -> bool:
    """On the same episodes."""
    gains = theirs - ours
    error = gains.std(ddof=1) / len(gains) ** 0.5
    return _beats(theirs.mean(), ours.mean(), _CLEAR) and bool(gains.mean() > _ERRORS * error)


def _returns(task: Task, readings: list[Teacher], seeds: np.ndarray, horizon: int) -> np.ndarray:
    """[readings, seeds], in one batch. NaN where a wrong reading breaks the environment."""

    @lru_cache(maxsize=1)  # until some episodes end
    def counts(episode: Tensor) -> list[int]:
        return np.bincount(episode.cpu().numpy() // len(seeds), minlength=len(readings)).tolist()

    def outputs(now: Moment) -> Tensor:
        own = counts(now.episode)
        parts = zip(readings, now.frames.split(own), now.step.split(own), strict=True)
        return torch.cat([teachers.outputs(*p) for p in parts if len(p[2])])

    try:
        run = run_episodes(task.env, Driver(outputs), np.tile(seeds, len(readings)), horizon)
    except DistillError:
        task.env.close()
        return np.full((len(readings), len(seeds)), np.nan)
    return run.returns.reshape(len(readings), -1)
