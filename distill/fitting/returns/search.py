"""Goal `return` on a Gymnasium task, for one law or several, and for `fit` and `refine`.

Imitation supplies starts, ARS runs from them race for the budget, and successive halving chooses
among the laws that they found. docs/methods.md gives the reason for each part.
"""

from dataclasses import dataclass

import numpy as np

from distill.core.errors import warn
from distill.core.progress import note, progress
from distill.core.seeds import search_seeds
from distill.core.settings import FitSettings
from distill.core.wording import number
from distill.evaluation.figures import Descent
from distill.fitting.context import Context
from distill.fitting.data import Data
from distill.fitting.returns.ars import ARSRun
from distill.fitting.returns.halving import AtTheCeiling, Entry, SuccessiveHalving
from distill.fitting.returns.simulator import OutOfSteps, Simulator, returns_of
from distill.fitting.returns.starts import Starts
from distill.laws.law import Law

# σ, and the share of the budget at which the race ends. `refine` must stay near the given law, and
# needs more episodes to show that it is no worse elsewhere.
_FITTING, _REFINING = (0.28, 0.92), (0.1, 0.6)
_HEAT = 0.06  # of the budget, between two validations of a run
_SCALES, _LENGTHS = (1, 0.15), (0.2, 0.6)  # of σ and of the horizon, as a run begins and ends
_ENDING_EARLY = 0.25  # of a generation's episodes, beyond which none is cut short any more
_LOCAL_EPISODES = 4  # of a candidate in `refine`, at most


@dataclass
class Contestant:
    run: ARSRun
    best: Entry  # of the laws that it has had validated
    latest: Entry
    least_length: int = 0  # of its episodes
    caution: float = 1.0  # multiplies its σ
    steps: int = 0  # that its generations have taken


class ReturnSearch:
    """It leaves its result as the simulator's `best`."""

    def __init__(
        self, simulator: Simulator, data: Data, settings: FitSettings, context: Context
    ) -> None:
        self._simulator, self._data, self._horizon = simulator, data, simulator.task.horizon
        self._settings, self._context, self._imitation = settings, context, data.imitation
        self._sigma, share = _REFINING if data.focus else _FITTING
        self._end, self._generations, self._heats = share * simulator.budget, 0, 0
        self._idle_return, self._survival_bonus, self._last_generation_steps = -np.inf, 0.0, 0
        self._halving = SuccessiveHalving(simulator, context, data.focus)
        if data.focus:
            simulator.shortest = self._horizon
        elif (highest := data.episodes.trace.rewards.max().item()) > 0:
            self._halving.ceiling = highest * self._horizon  # no episode could earn more

    def run(self, first: Law) -> Descent | None:
        """`first` is the teacher's clone, or the law to refine."""
        simulator, halving, at_the_ceiling = self._simulator, self._halving, False
        try:
            entry = halving.validate(first)
            self._race([entry] if self._data.focus else self._starts(first))
        except OutOfSteps as stop:
            if not self._heats:
                warn(
                    f"The budget of {simulator.budget:,} steps was too small to search on return: "
                    f"the next episodes {stop}. Raise --budget, or lower --population or --horizon."
                )
        except AtTheCeiling:
            at_the_ceiling = True
        if not at_the_ceiling:
            halving.decide()
        if self._data.focus or not halving.entries:
            return None if self._data.focus else Descent("imitation")
        best = halving.entries[0]
        visited = best.visited | set(best.law.region(self._data.episodes.trace.states).tolist())
        simulator.best = best.law.only(sorted(visited))
        if self._settings.regions > 1 and not simulator.best.switches:
            note("Nothing better than one law was found, so the controller has one.")
        return Descent(best.origin, at_the_ceiling, best.found_at)

    def _starts(self, clone: Law) -> list[Entry]:
        zero = self._halving.validate(clone.map(lambda parameters: 0 * parameters), "zero")
        (first_steps,) = self._simulator.run([zero.law], search_seeds(self._context.rng, 1), 2)
        self._idle_return, self._survival_bonus = zero.mean, first_steps.total / first_steps.length
        starts = Starts(self._simulator, self._halving, self._data, self._settings, self._context)
        entries, self._imitation = starts.find(clone, zero)
        return entries[:1] if self._settings.iterations else entries

    def _race(self, starts: list[Entry]) -> None:
        """After each heat a third go on. They are ranked by their best episode, since a search
        cures falls more easily than it finds a faster gait."""
        field = [Contestant(self._run_from(start), start, start) for start in starts]
        while field and self._goes_on():
            for contestant in field:
                self._heat(contestant, "racing" if len(field) > 1 else "searching")
            field.sort(key=lambda each: -np.fmax.reduce(each.latest.returns, initial=-np.inf))
            field = field[: (len(field) + 2) // 3]

    def _goes_on(self) -> bool:
        """Not if another generation like the last would leave halving under half of its share."""
        spent, most = self._simulator.spent, self._settings.iterations or np.inf
        fits = spent + self._last_generation_steps < (self._end + self._simulator.budget) / 2
        return spent < self._end and fits and self._generations < most

    def _heat(self, contestant: Contestant, stage: str) -> None:
        """Run it for a while and validate it. After a collapse it goes back to its best law."""
        simulator, best, length = self._simulator, contestant.best, 0
        end = simulator.spent + _HEAT * simulator.budget
        while (before := simulator.spent) < end and self._goes_on():
            length = self._generation(contestant)
            self._last_generation_steps = simulator.spent - before
            shown = f"best validated return {number(self._halving.entries[0].mean, 5)}"
            progress(stage, simulator.spent, simulator.budget, shown)
        if not length:
            return
        contestant.latest = latest = self._halving.validate(contestant.run.average, best.origin)
        self._heats += 1
        error = np.hypot(best.standard_error, latest.standard_error)
        if latest.mean > best.mean:
            contestant.best = latest
        elif best.mean - latest.mean > max((best.mean - self._idle_return) / 2, 3 * error):
            contestant.run, contestant.latest = self._run_from(best), best
            if length < self._horizon:
                contestant.least_length = min(2 * length, self._horizon)
            else:
                contestant.caution /= 2

    def _generation(self, contestant: Contestant) -> int:
        """One step of its run. Returns the length that its episodes were given."""
        simulator, focus, run = self._simulator, self._data.focus, contestant.run
        late = contestant.steps / (contestant.steps + self._end - simulator.spent)
        late = max(late, self._generations / (self._settings.iterations or np.inf))
        scale, share = (float(np.interp(late, (0, 1), ends)) for ends in (_SCALES, _LENGTHS))
        length = max(simulator.shortened(share), contestant.least_length)
        laws, seeds = run.ask(contestant.caution * scale)
        results = simulator.run(laws, seeds, length)
        returns, lengths = returns_of(results), np.array([result.length for result in results])
        if np.mean(lengths < length) > _ENDING_EARLY:
            contestant.least_length = self._horizon
        # Paid in full, the bonus would teach a walker to stand still.
        bonus = max(0, min(self._survival_bonus, np.nansum(returns) / lengths.sum() / 2))
        scores = returns - (1 - late) * bonus * lengths
        if focus:
            local = self._halving.local_returns(laws, focus, _LOCAL_EPISODES)
            scores = focus.weight * local + (1 - focus.weight) * scores
        run.tell(scores, results)
        self._generations += 1
        contestant.steps += int(lengths.sum())
        if np.isclose(returns, self._halving.ceiling * length / self._horizon).mean() > 0.9:
            self._halving.validate(run.law, contestant.best.origin)
        return length

    def _run_from(self, start: Entry) -> ARSRun:
        focus, settings = self._data.focus, self._settings
        regions = focus.regions if focus else None
        return ARSRun(start.law, self._imitation, settings, self._context, self._sigma, regions)
