"""The one rule for a guess at how a teacher runs: the evidence at hand checks it.

The evidence is a log's own actions, the return of some episodes, and a return saved in training.
Where it contradicts the guess, or cannot answer a question that has no usual answer, the work
stops with the readings and their flags. It never picks another reading by itself.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from distill.core.errors import DistillError
from distill.core.progress import note, progress
from distill.core.seeds import search_seeds
from distill.core.settings import ACTIVATION_NAMES
from distill.core.wording import number
from distill.sim.episodes import Driver, Moment, run_episodes
from distill.task.task import Task
from distill.teachers import teacher as teachers
from distill.teachers.guesses import (
    Reading,
    doing_nothing,
    has_guessed_units,
    open_questions,
    readings_of,
)
from distill.teachers.teacher import Confidence, Teacher

_BUDGET_SHARE, _MOST_STEPS = 0.5, 1000
_RIVALS, _CONFIRMING = 3, 5  # that get a second look, on so many times the episodes of the first
# A better return is higher by such a share, and by so many standard errors.
_PROMISING, _CLEAR, _FAR, _ERRORS = 0.1, 0.2, 0.7, 2.5
_POOR_QUANTILE = 0.1  # of the returns of episodes
_MOST_ROWS, _MOST_LISTED = 2000, 9
_EXPLAINED, _EXACT = 0.5, 1e-6  # shares of the variance of a log's actions that are left
_SCALED = 30  # times less of it, that one factor must leave


def check_on_episodes(task: Task, budget: int | None = None) -> None:
    if task.teacher is not None:
        _compare_readings(task, task.teacher, budget)
        _compare_with_training(task, task.teacher)


def check_on_log(teacher: Teacher, states: np.ndarray, actions: np.ndarray) -> None:
    """`actions` [N, m] are the log's own, or its choices as [N, 1]."""
    guess, *others = readings = readings_of(teacher, Confidence.LIKELY, ACTIVATION_NAMES)
    rows = slice(None, None, max(len(states) // _MOST_ROWS, 1))
    left = [_unexplained(each.teacher, states[rows], actions[rows]) for each in readings]
    ours, *theirs = left
    if has_guessed_units(teacher) and 2 * min(left) + _EXACT >= ours:
        _compare_scales(teacher, states[rows], actions[rows], ours)
    # A file with a whole forward pass may well be asked about another controller's log.
    doubtful = len(readings_of(teacher, Confidence.USUAL)) > 1
    if any(2 * share + _EXACT < ours and share < _EXPLAINED for share in theirs):
        verdict = "another reading explains them better"
    elif doubtful and ours >= _EXPLAINED:
        verdict = "no reading explains them, so the log may be another controller's"
    elif any(
        other.answers_otherwise(guess) and share <= 2 * ours
        for other, share in zip(others, theirs, strict=True)
    ):
        verdict = "they do not choose between its readings"
    else:
        note(f"{teacher.name} leaves {ours:.1%} of the variance of the log's own actions.")
        return
    listed = _listed(readings, [f"{100 * share:.3g}%" for share in left], np.argsort(left))
    raise _unsettled(
        teacher,
        f"The log's actions were compared with it, and {verdict}. What is left of their "
        f"variance is {listed}",
    )


def _compare_scales(teacher: Teacher, states: np.ndarray, actions: np.ndarray, left: float) -> None:
    """The log's actions may be the teacher's, times a factor."""
    ours, limits = teacher(states), teacher.actions
    free = (
        (limits.low < ours)
        & (ours < limits.high)
        & (limits.low < actions)
        & (actions < limits.high)
    )
    factor = (ours * actions)[free].sum() / (np.square(ours[free]).sum() + 1e-300)
    rest = np.square(factor * ours - actions)[free].sum() / (
        len(ours) * actions.var(0).sum() + 1e-300
    )
    if free.mean() > _EXPLAINED and _SCALED * rest + _EXACT < min(left, 1):
        raise DistillError(
            f"The log's actions are {factor:.4g} times those of {teacher.name}. If it made the "
            f"log, pass --action-scale {factor:.4g}, and otherwise --action-scale 1."
        )


def refuse_open_questions(teacher: Teacher, but: Sequence[str] = ()) -> None:
    """Where there is no evidence to be had."""
    guess, *others = readings_of(teacher, Confidence.OPEN)
    if others and set(open_questions(teacher)) - set(but):
        raise _unsettled(teacher, f"It may be {', or '.join(map(str, [guess, *others]))}")


def _unsettled(teacher: Teacher, evidence: str) -> DistillError:
    return DistillError(
        f"{teacher.name} does not say how it is run. {evidence}. Pass the flags that match how it "
        "was trained."
    )


def _listed(readings: list[Reading], figures: list[str], order: np.ndarray) -> str:
    shown = dict.fromkeys([0, *order[:_MOST_LISTED].tolist()])
    return "; ".join(
        f"{figures[index]} {'with' if index else 'as assumed, with'} {readings[index]}"
        for index in shown
    )


def _unexplained(teacher: Teacher, states: np.ndarray, actions: np.ndarray) -> float:
    """As a share of what the best constant action leaves."""
    ours = np.reshape(teacher(states), actions.shape)
    if teacher.actions.discrete:
        commonest = np.unique(actions, return_counts=True)[1].max() / len(actions)
        return float((ours != actions).mean() / max(1 - commonest, _EXACT))
    actions = teacher.actions.apply(actions)
    return float(np.square(ours - actions).mean(0).sum() / (actions.var(0).sum() + 1e-300))


def _compare_readings(task: Task, teacher: Teacher, budget: int | None) -> None:
    """A few episodes of each, and then fresh ones of the guess and its closest rivals."""
    guess, *others = readings = readings_of(teacher, Confidence.USUAL)
    if not others:
        return
    episodes = len(readings) + _CONFIRMING * (min(len(others), _RIVALS + 1) + 2)
    room, rng = _BUDGET_SHARE * (budget or np.inf) / episodes, np.random.default_rng(0)
    horizon = min(task.interface.horizon, _MOST_STEPS)
    horizon = horizon if horizon <= room else min(horizon, task.horizon)
    count = int(min(task.sizes.trying, room / horizon))
    if not count:
        needed = int(horizon * episodes / _BUDGET_SHARE)
        raise _unsettled(teacher, f"To check that it runs with {guess} takes --budget {needed}")
    progress("trying other activations and outputs")
    seeds = search_seeds(rng, count)
    means = _returns(task, [each.teacher for each in readings], seeds, horizon).mean(1)
    order = np.argsort(-means, kind="stable")
    better = [index for index in order if _beats(means[index], means[0], _PROMISING)][:_RIVALS]
    unusual = [index for index in order if readings[index].answers_otherwise(guess)][:1]
    if not (rivals := list(dict.fromkeys(better + unusual))):
        return
    seeds = search_seeds(rng, _CONFIRMING * count)
    finalists = [teacher, doing_nothing(teacher), *(readings[index].teacher for index in rivals)]
    ours, idle, *theirs = _returns(task, finalists, seeds, horizon)
    changes = (readings[index].changes(guess) for index in rivals)
    if any(_contradicts(*rival, ours, idle) for rival in zip(theirs, changes, strict=True)):
        verdict = "Another reading does clearly better than the one assumed"
    elif unusual and not _clearly_beats(ours, theirs[rivals.index(unusual[0])]):
        verdict = "Its episodes do not choose between the readings"
    else:
        return
    listed = _listed(readings, [number(mean) for mean in means], order)
    raise _unsettled(teacher, f"{verdict}. Over {count} episodes its return is {listed}")


def _compare_with_training(task: Task, teacher: Teacher) -> None:
    """One whole episode, and then more. Its better ones must not be far below the poorer saved."""
    if (saved := teachers.saved_returns(teacher)) is None:
        return
    poor = np.quantile(saved.returns, _POOR_QUANTILE)
    bar, rng = poor - saved.far_below * abs(poor), np.random.default_rng(0)
    for count in (1, _CONFIRMING * task.sizes.trying):
        seeds = search_seeds(rng, count)
        returns = _returns(task, [teacher], seeds, task.interface.horizon)[0]
        if not np.quantile(returns, 1 - _POOR_QUANTILE) < bar:
            return
    raise DistillError(
        f"{teacher.name} scores {number(returns.mean())} on {task.interface.name}, far below the "
        f"{number(saved.returns.mean())} of {saved.source}. Check that the environment, its "
        "wrappers and the statistics are those of training. If it should score that here, pass "
        f"--expected-return {number(returns.mean())}."
    )


def _contradicts(theirs: np.ndarray, changes: int, ours: np.ndarray, idle: np.ndarray) -> bool:
    """Whether a rival with so many changes looks like the network that was trained.

    Real teachers are imperfect: a wrong reading may beat one by merely acting less, and has been
    seen to cost a third as much. So the rival must beat doing nothing, and the guess must either be
    far worse in the usual episode, or lose a good part of what the rival gains over doing nothing.
    That part grows with the changes, as there are more such rivals to be lucky.
    """
    if not _clearly_beats(theirs, ours):
        return False
    if np.isnan(idle).any():
        return True
    far_worse = _beats(np.median(theirs), np.median(ours), _FAR)
    loses_much = np.mean(theirs - ours) > changes * _CLEAR * np.mean(theirs - idle)
    return _beats(np.median(theirs), np.median(idle), _PROMISING) and bool(far_worse or loses_much)


def _beats(theirs: float, ours: float, share: float) -> bool:
    return bool(theirs - ours > share * max(abs(theirs), abs(ours)))


def _clearly_beats(theirs: np.ndarray, ours: np.ndarray) -> bool:
    """On the same episodes."""
    gains = theirs - ours
    error = gains.std(ddof=1) / len(gains) ** 0.5
    return _beats(theirs.mean(), ours.mean(), _CLEAR) and bool(gains.mean() > _ERRORS * error)


def _returns(task: Task, readings: list[Teacher], seeds: np.ndarray, horizon: int) -> np.ndarray:
    """[readings, seeds], in one batch. NaN for a reading that breaks the environment."""

    @lru_cache(maxsize=1)  # until some episodes end
    def counts(episode: Tensor) -> list[int]:
        return np.bincount(episode.cpu().numpy() // len(seeds), minlength=len(readings)).tolist()

    def outputs(now: Moment) -> Tensor:
        sizes = counts(now.episode)
        parts = zip(readings, now.frames.split(sizes), now.step.split(sizes), strict=True)
        return torch.cat([teachers.outputs(*part) for part in parts if len(part[2])])

    driver = Driver(outputs, teachers.depth(readings[0]))
    try:
        run = run_episodes(task.env, driver, np.tile(seeds, len(readings)), horizon)
    except DistillError:
        task.env.close()
        if len(readings) == 1:
            return np.full((1, len(seeds)), np.nan)
        return np.vstack([_returns(task, [each], seeds, horizon) for each in readings])
    return run.returns.reshape(len(readings), -1)
