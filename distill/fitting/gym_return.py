"""Goal `return` on a Gymnasium task: DAgger, a race between searches, then a final test.

docs/methods.md gives the reason for each part.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from distill.analysis.task import Task
from distill.core.progress import progress
from distill.core.seeds import search_seeds
from distill.core.settings import FitSettings
from distill.fitting.climber import Climber
from distill.fitting.dagger import AMPLIFICATIONS, dagger_rounds
from distill.fitting.imitation import Imitation
from distill.fitting.search import Search
from distill.fitting.simulator import OutOfSteps, Simulator, warn_of_no_search
from distill.sim.rollout import Episodes
from distill.sim.workers.episodes import Result

# Shares of the budget at which each stage ends.
_DAGGER_ENDS, _HEAT_ENDS, _RACE_ENDS, _SEARCH_ENDS = 0.05, 0.15, 0.36, 0.9
_RACE_EPISODES = 900  # a budget of fewer, or a set number of generations, goes to one search
_CHECKPOINTS, _CHECK_EPISODES = 12, 4
_CLEARLY = 6  # standard errors, which four episodes estimate only roughly


@dataclass
class Finalists:
    """Controllers with their returns on a shared sequence of full-length validation episodes."""

    simulator: Simulator
    seeds: np.ndarray
    horizon: int
    on_best: Callable[[Tensor], None]
    entries: list[tuple[Tensor, list[float]]] = field(default_factory=list)

    def add(self, matrix: Tensor) -> list[float]:
        entry: tuple[Tensor, list[float]] = matrix, []
        self._extend([entry], _CHECK_EPISODES)
        self.entries.append(entry)
        self._rank()
        return entry[1]

    def winner(self) -> None:
        """Successive halving on fresh episodes, since a few lucky ones flatter a controller."""
        with suppress(OutOfSteps):
            for kept, share in ((6, 3), (3, 2), (2, 1)):
                self.entries = self.entries[:kept]
                count = len(self.entries)
                more = count > 1 and min(self.simulator.left // (share * count * self.horizon), 64)
                if more:
                    progress("testing the finalists", self.simulator.spent, self.simulator.budget)
                    self._extend(self.entries, more)
                    self._rank()

    def _extend(self, entries: list[tuple[Tensor, list[float]]], count: int) -> None:
        done = len(entries[0][1])
        seeds = np.tile(self.seeds[done : done + count], (len(entries), 1))
        results = self.simulator.run(torch.stack([m for m, _ in entries]), seeds, self.horizon)
        for index, (_, returns) in enumerate(entries):
            returns += [result.total for result in results[index * count : (index + 1) * count]]

    def _rank(self) -> None:
        self.entries.sort(key=lambda entry: -mean_return(entry[1]))
        self.on_best(self.entries[0][0])


def mean_return(returns: Sequence[float] | np.ndarray) -> float:
    return float(np.nan_to_num(np.mean(returns), nan=-np.inf, neginf=-np.inf))


class ReturnSearch:
    """`on_best` gets each new best controller, the last time with the result."""

    def __init__(
        self,
        task: Task,
        simulator: Simulator,
        settings: FitSettings,
        search: Search,
        on_best: Callable[[Tensor], None],
    ) -> None:
        self._task, self._simulator = task, simulator
        self._settings, self._search = settings, search
        self._finalists = Finalists(simulator, search_seeds(search.rng, 256), task.horizon, on_best)
        self._bonus, self._shortest, self._longest, self._generations = 0.0, 1.0, 1.0, 0
        self._sigma = 0.25

    def run(self, clone: Tensor, imitation: Imitation, demonstrations: Episodes) -> None:
        try:
            self._finalists.add(clone)
            self._study(clone, demonstrations)
            starts, imitation = self._imitate(imitation)
            climbers = [self._climber(m, imitation) for m in starts]
            limited = self._settings.iterations is not None
            if self._simulator.budget >= _RACE_EPISODES * self._schedule()[0] and not limited:
                self._climb(climbers, _HEAT_ENDS, "racing")
                # A teacher's gait can be a trap, so the best imitation must beat a start from zero.
                blank = self._climber(0 * clone, imitation)
                climbers = [max(climbers, key=lambda climber: climber.form), blank]
                self._climb(climbers, _RACE_ENDS, "racing")
                climbers.sort(key=lambda climber: -climber.form)
            for end in np.linspace(_RACE_ENDS, _SEARCH_ENDS, _CHECKPOINTS + 1)[1:]:
                if self._climb(climbers[:1], end, "searching"):
                    climbers[0] = self._checked(climbers[0], imitation)
        except OutOfSteps as stop:
            if not self._generations:
                warn_of_no_search(self._simulator, stop)
        self._finalists.winner()

    def _study(self, clone: Tensor, demonstrations: Episodes) -> None:
        """Decide from a few episodes how long the search's own should be, and what they earn."""
        task, ends = self._task, np.cumsum(demonstrations.lengths) - 1
        rewards = demonstrations.trace.rewards.cpu().numpy()
        paid_at_end = np.abs(rewards[ends]).mean() > 10 * np.abs(rewards).mean()
        if paid_at_end or rewards.mean() <= 0:
            return  # there is a goal to reach, which a short episode would never see
        seeds = search_seeds(self._search.rng, 2)[None]
        first = self._simulator.run(0 * clone[None], seeds, 2)
        idle = self._simulator.run(0 * clone[None], seeds, task.horizon // 2 + 1)
        can_fall = demonstrations.terminated.any() or any(result.terminated for result in idle)
        if can_fall:
            self._shortest = 0.4
        else:  # nothing is lost by bold steps on very short episodes, which find better gaits
            self._shortest, self._longest, self._sigma = 0.1, 0.35, 0.35
        # Where doing nothing is paid, standing still is a trap. Take that pay off the scores.
        wage = sum(result.total for result in first) / sum(result.length for result in first)
        self._bonus = wage if can_fall and 0 < wage < rewards.mean() / 1.5 else 0.0

    def _schedule(self) -> tuple[int, float, float]:
        """The episode length, the scale of the steps, and the bonus taken off, at this point."""
        used = self._simulator.spent / self._simulator.budget
        late = float(np.clip((used - _RACE_ENDS) / (_SEARCH_ENDS - _RACE_ENDS), 0, 1))
        share = self._shortest + (self._longest - self._shortest) * late
        horizon = max(round(share * self._task.horizon), min(self._task.horizon, 100))
        return horizon, 1 - 0.7 * late, self._bonus * (1 - late)

    def _scores(self, results: Sequence[Result]) -> np.ndarray:
        bonus = self._schedule()[2]
        return np.array([result.total - bonus * result.length for result in results])

    def _imitate(self, imitation: Imitation) -> tuple[list[Tensor], Imitation]:
        """The best fits of three different rounds, and the samples of all."""
        simulator, rng = self._simulator, self._search.rng
        factors = (1.0,) if imitation.actions.discrete else AMPLIFICATIONS
        rounds = dagger_rounds(
            self._task,
            simulator,
            imitation,
            search_seeds(rng, 2),
            self._schedule()[0],
            rng,
            factors,
        )
        fits: list[tuple[float, Tensor]] = []
        while len(fits) < 3 or (
            len(fits) < 30 and simulator.spent < _DAGGER_ENDS * simulator.budget
        ):
            matrices, results, imitation = next(rounds)
            scores = [mean_return(row) for row in self._scores(results).reshape(len(matrices), -1)]
            fits.append((max(scores), matrices[int(np.argmax(scores))]))
            progress("DAgger", simulator.spent, simulator.budget, f"round {len(fits)}")
        starts = [matrix for _, matrix in sorted(fits, key=lambda fit: -fit[0])[:3]]
        self._validate(starts[0])
        return starts, imitation

    def _climb(self, climbers: list[Climber], until: float, stage: str) -> bool:
        """Share the steps up to `until` of the budget among the climbers. Say if any moved."""
        simulator, before = self._simulator, self._generations
        most = self._settings.iterations or np.inf
        while simulator.spent < until * simulator.budget and self._generations < most:
            climber = min(climbers, key=lambda c: c.steps)
            horizon, scale, _ = self._schedule()
            matrices = climber.ask(scale)
            results = simulator.run(matrices, climber.seeds(len(matrices)), horizon)
            climber.tell(self._scores(results), results)
            self._generations += 1
            best = mean_return(self._finalists.entries[0][1])
            progress(stage, simulator.spent, simulator.budget, f"best validated return {best:.5g}")
        return self._generations > before

    def _validate(self, matrix: Tensor) -> list[float]:
        returns = self._finalists.add(matrix)
        self._search.log("return", steps=self._simulator.spent, **{"return": mean_return(returns)})
        return returns

    def _checked(self, climber: Climber, imitation: Imitation) -> Climber:
        """Short episodes can reward what loses in the long run. Where validation shows that
        clearly, go back to the best controller, with full episodes and smaller steps."""
        returns = np.array(self._validate(climber.matrix))
        best, theirs = self._finalists.entries[0]
        error = np.hypot(returns.std(ddof=1), np.std(theirs, ddof=1)) / len(returns) ** 0.5
        if self._longest == 1 or not np.mean(theirs) - returns.mean() > _CLEARLY * error:
            return climber
        self._shortest = self._longest = 1.0
        self._sigma /= 3
        return self._climber(best, imitation)

    def _climber(self, matrix: Tensor, imitation: Imitation) -> Climber:
        return Climber(matrix, imitation, self._settings, self._search, self._sigma)
