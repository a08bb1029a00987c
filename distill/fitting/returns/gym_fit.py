"""Goal `return` on a Gymnasium task: DAgger, a race between searches, then a final test.

docs/methods.md gives the reason for each part.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from distill.core.progress import note, progress
from distill.core.seeds import search_seeds
from distill.core.settings import FitSettings
from distill.core.wording import number
from distill.evaluation.figures import Descent, Origin
from distill.fitting.context import Context
from distill.fitting.data import Data
from distill.fitting.match.imitation import Imitation
from distill.fitting.returns.climber import Climber
from distill.fitting.returns.dagger import AMPLIFICATIONS, dagger_rounds
from distill.fitting.returns.finalists import AtTheCeiling, Finalists
from distill.fitting.returns.several import mixture_rounds
from distill.fitting.returns.simulator import OutOfSteps, Simulator, mean_return, returns_of
from distill.laws.law import Law
from distill.sim.episodes import Episodes
from distill.sim.gym.workers.jobs import Result

# Shares of the budget at which each stage ends.
_DAGGER_ENDS, _HEAT_ENDS, _RACE_ENDS, _SEARCH_ENDS = 0.05, 0.15, 0.36, 0.9
_RACE_EPISODES = 900  # a budget of fewer, or a set number of generations, goes to one search
_CHECKPOINTS, _SEVERAL_CHECKPOINTS = 12, 4
_CLEARLY = 6  # standard errors, which four episodes estimate only roughly
# DAgger for several laws: its steps, its least and most share, and the rounds that are validated.
_STEPS_PER_COEFFICIENT, _SEVERAL_ENDS, _BEST_ROUNDS = 400, (0.2, 0.8), 5


class ReturnSearch:
    """It leaves its result as the simulator's `best`."""

    def __init__(self, simulator: Simulator, settings: FitSettings, context: Context) -> None:
        self._task, self._simulator = simulator.task, simulator
        self._settings, self._context = settings, context
        self._finalists = Finalists(simulator, search_seeds(context.rng, 256))
        self._bonus, self._shortest, self._longest, self._generations = 0.0, 1.0, 1.0, 0
        self._sigma = 0.25
        self._begin = 0  # the steps that went before the stages, to DAgger for several laws

    def run(self, clone: Law, data: Data) -> Descent:
        simulator, finalists, early = self._simulator, self._finalists, False
        # Where rewards are above zero, no episode earns more than the highest one at every step.
        highest = data.episodes.trace.rewards.max().item()
        finalists.ceiling = highest * self._task.horizon if highest > 0 else np.nan
        try:
            self._search(clone, data)
        except OutOfSteps as stop:
            if not self._generations:
                simulator.warn_of_no_search(stop)
        except AtTheCeiling:
            early = True
        if not early:
            finalists.decide()
        if not finalists.entries:
            return Descent("imitation")
        law, origin, _, visited, found_at = finalists.entries[0]
        visited |= set(law.region(data.episodes.trace.states).tolist())
        simulator.best = law.only(sorted(visited))
        if self._settings.regions > 1 and not simulator.best.switches:
            note("One law did at least as well as several, so the controller has one.")
        return Descent(origin, early, found_at)

    def _search(self, clone: Law, data: Data) -> None:
        blank, imitation = clone.map(lambda parameters: 0 * parameters), data.imitation
        self._validate(clone)
        self._study(blank, data.episodes)
        if self._settings.regions == 1 or not imitation.searched.any():
            starts, imitation = self._imitate(imitation)
        elif not (starts := self._imitate_with_several(clone, data)):
            return
        climbers = [self._climber(law, imitation) for law in starts]
        steps, limited = self._simulator.budget - self._begin, self._settings.iterations is not None
        if steps >= _RACE_EPISODES * self._schedule()[0] and not limited:
            self._climb(climbers, _HEAT_ENDS, "racing")
            # A teacher's gait can be a trap, so the best imitation must beat a start from zero.
            leader = max(climbers, key=lambda climber: climber.form)
            climbers = [leader, self._climber(blank, imitation, "zero")]
            self._climb(climbers, _RACE_ENDS, "racing")
            climbers.sort(key=lambda climber: -climber.form)
        checkpoints = _SEVERAL_CHECKPOINTS if climbers[0].law.switches else _CHECKPOINTS
        for end in np.linspace(_RACE_ENDS, _SEARCH_ENDS, checkpoints + 1)[1:]:
            if self._climb(climbers[:1], end, "searching"):
                climbers[0] = self._checked(climbers[0], imitation)

    @property
    def _used(self) -> float:
        """The share that is spent of the stages' budget."""
        return (self._simulator.spent - self._begin) / (self._simulator.budget - self._begin)

    def _study(self, blank: Law, demonstrations: Episodes) -> None:
        """Decide from a few episodes how long the search's own should be, and what they earn."""
        task, ends = self._task, np.cumsum(demonstrations.lengths) - 1
        rewards = demonstrations.trace.rewards.cpu().numpy()
        paid_at_end = np.abs(rewards[ends]).mean() > 10 * np.abs(rewards).mean()
        if paid_at_end or rewards.mean() <= 0:
            return  # there is a goal to reach, which a short episode would never see
        seeds = search_seeds(self._context.rng, 2)
        first = self._simulator.run([blank], seeds, 2)
        idle = self._simulator.run([blank], seeds, task.horizon // 2 + 1)
        can_fall = demonstrations.terminated.any() or any(result.terminated for result in idle)
        if can_fall:
            self._shortest = 0.4
        else:  # nothing is lost by bold steps on very short episodes, which find better gaits
            self._shortest, self._longest, self._sigma = 0.1, 0.35, 0.35
        # A survival bonus, earned for each step not fallen, makes standing still a trap.
        bonus = sum(result.total for result in first) / sum(result.length for result in first)
        self._bonus = bonus if can_fall and 0 < bonus < rewards.mean() / 1.5 else 0.0

    def _schedule(self) -> tuple[int, float, float]:
        """The episode length, the scale of the steps, and the survival bonus to take off, now."""
        late = float(np.clip((self._used - _RACE_ENDS) / (_SEARCH_ENDS - _RACE_ENDS), 0, 1))
        share = self._shortest + (self._longest - self._shortest) * late
        horizon = max(round(share * self._task.horizon), min(self._task.horizon, 100))
        return horizon, 1 - 0.7 * late, self._bonus * (1 - late)

    def _scores(self, results: Sequence[Result]) -> np.ndarray:
        bonus = self._schedule()[2]
        return np.array([result.total - bonus * result.length for result in results])

    def _imitate(self, imitation: Imitation) -> tuple[list[Law], Imitation]:
        """The best fits of three different rounds, and the samples of all."""
        simulator, rng = self._simulator, self._context.rng
        factors = (1.0,) if imitation.actions.discrete else AMPLIFICATIONS
        seeds, horizon = search_seeds(rng, 2), self._schedule()[0]
        rounds = dagger_rounds(simulator, imitation, seeds, horizon, rng, factors)
        fits: list[tuple[float, Law]] = []
        while len(fits) < 3 or (
            len(fits) < 30 and simulator.spent < _DAGGER_ENDS * simulator.budget
        ):
            laws, results, imitation = next(rounds)
            scores = [mean_return(row) for row in self._scores(results).reshape(len(laws), -1)]
            fits.append((max(scores), laws[int(np.argmax(scores))]))
            progress("DAgger", simulator.spent, simulator.budget, f"round {len(fits)}")
        starts = [law for _, law in sorted(fits, key=lambda fit: -fit[0])[:3]]
        self._validate(starts[0])
        return starts, imitation

    def _imitate_with_several(self, one: Law, data: Data) -> list[Law]:
        """Where to search from, unless the budget has no room for a search of that size."""
        simulator, regions, fits = self._simulator, self._settings.regions, []
        rounds = mixture_rounds(simulator, data, one, regions, self._context)
        size = Law.zero(data.interface.states, one.actions, regions).parameters.size
        wanted, (least, most) = _STEPS_PER_COEFFICIENT * size / simulator.budget, _SEVERAL_ENDS
        share = min(max(wanted, least), most / 2 if self._settings.iterations else most)
        with suppress(OutOfSteps):
            while self._used < share:
                law, results = next(rounds)
                fits.append((score := mean_return(returns_of(results)), law))
                self._context.record("DAgger", "return", score, steps=simulator.spent)
                progress("DAgger", simulator.spent, simulator.budget, f"return {number(score, 5)}")
                simulator.best = max(fits, key=lambda fit: fit[0])[1]
                if np.isclose(score, self._finalists.ceiling):
                    self._validate(law)
        for _, law in sorted(fits, key=lambda fit: -fit[0])[:_BEST_ROUNDS]:
            self._validate(law)
        self._begin = min(simulator.spent, simulator.budget - 1)
        if share == most:
            steps = round(_STEPS_PER_COEFFICIENT * size / most, -4)
            note(f"The budget went to imitating. One above {steps:,.0f} also searches on return.")
            return []
        lengths, ended = data.episodes.lengths, data.episodes.terminated
        if self._longest == self._shortest == 1 and ended.mean() > 0.5:
            # An imitation that hovers short of the goal would take most of the steps.
            self._shortest = self._longest = min(1.5 * np.median(lengths) / self._task.horizon, 1)
        return [self._finalists.entries[0].law]

    def _climb(self, climbers: list[Climber], until: float, stage: str) -> bool:
        """Share the steps up to `until` of the budget among the climbers. Say if any moved."""
        simulator, before = self._simulator, self._generations
        most = self._settings.iterations or np.inf
        while self._used < until and self._generations < most:
            climber = min(climbers, key=lambda c: c.steps)
            horizon, scale, _ = self._schedule()
            laws = climber.ask(scale)
            results = simulator.run(laws, climber.seeds(len(laws)), horizon)
            climber.tell(self._scores(results), results)
            self._generations += 1
            ceiling = self._finalists.ceiling * horizon / self._task.horizon
            if np.isclose(returns_of(results), ceiling).mean() > 0.9:
                self._validate(climber.law, climber.origin)
            best = mean_return(self._finalists.entries[0].returns)
            progress(
                stage, simulator.spent, simulator.budget, f"best validated return {number(best, 5)}"
            )
        return self._generations > before

    def _validate(self, law: Law, origin: Origin = "imitation") -> list[float]:
        returns = self._finalists.add(law, origin)
        self._context.record("return", "return", mean_return(returns), steps=self._simulator.spent)
        self._finalists.stop_at_the_ceiling()
        return returns

    def _checked(self, climber: Climber, imitation: Imitation) -> Climber:
        """Short episodes can reward what loses in the long run. Where validation shows that
        clearly, go back to the best controller, with full episodes and smaller steps."""
        returns = np.array(self._validate(climber.law, climber.origin))
        best, origin, theirs, *_ = self._finalists.entries[0]
        error = np.hypot(returns.std(ddof=1), np.std(theirs, ddof=1)) / len(returns) ** 0.5
        if self._longest == 1 or not np.mean(theirs) - returns.mean() > _CLEARLY * error:
            return climber
        self._shortest = self._longest = 1.0
        self._sigma /= 3
        return self._climber(best, imitation, origin)

    def _climber(self, law: Law, imitation: Imitation, origin: Origin = "imitation") -> Climber:
        settings, sigma = self._settings, self._sigma
        if law.switches:  # it starts near the teacher's return, with little budget left
            population = settings.population or max(16, 2 * (settings.top_pairs or 0))
            settings, sigma = settings.model_copy(update={"population": population}), 0.6 * sigma
        return Climber(law, imitation, settings, self._context, sigma, origin=origin)
