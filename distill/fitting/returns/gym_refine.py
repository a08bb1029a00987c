"""Refining a controller that was fitted for return, on a Gymnasium task.

Pulling it back toward its teacher would undo the search, so both terms are returns.
"""

import numpy as np

from distill.core.progress import progress
from distill.core.seeds import search_seeds
from distill.core.settings import FitSettings
from distill.core.wording import number
from distill.fitting.context import Context
from distill.fitting.data import Focus
from distill.fitting.match.imitation import Imitation
from distill.fitting.returns.climber import Climber
from distill.fitting.returns.simulator import OutOfSteps, Simulator, mean_return, returns_of
from distill.laws.law import Law

_SIGMA, _SEARCH_ENDS, _FINALISTS, _LOCAL_EPISODES = 0.04, 0.55, 6, 4


def refine_return(
    simulator: Simulator,
    imitation: Imitation,
    focus: Focus,
    settings: FitSettings,
    context: Context,
) -> None:
    """Climb on the weighted returns, then test what raised the local one against the given law."""
    start, horizon = focus.given, simulator.task.horizon
    seeds = focus.seeds[:_LOCAL_EPISODES]
    states = [None] * len(seeds) if focus.states is None else list(focus.states[:_LOCAL_EPISODES])

    def local_returns(laws: Law) -> np.ndarray:
        results = simulator.run(laws, seeds, horizon, states)
        return returns_of(results).reshape(len(laws), -1).mean(1)

    climber = Climber(start, imitation, settings, context, _SIGMA, focus.regions)
    means: list[tuple[float, Law]] = []
    lucky: list[tuple[float, Law]] = []
    try:
        before = float(local_returns(start[None])[0])
        while simulator.spent < _SEARCH_ENDS * simulator.budget and len(means) < (
            settings.iterations or np.inf
        ):
            laws = climber.ask(1.0)
            local = local_returns(laws)
            results = simulator.run(laws, climber.seeds(len(laws)), horizon)
            overall = returns_of(results)
            climber.tell(focus.weight * local + (1 - focus.weight) * overall, results)
            means.append((mean_return(local_returns(climber.law[None])), climber.law))
            index = int(np.nan_to_num(local, nan=-np.inf).argmax())
            lucky.append((float(local[index]), laws[index]))
            context.record("return", "return", means[-1][0], steps=simulator.spent)
            progress(
                "refining",
                simulator.spent,
                simulator.budget,
                f"local return {number(means[-1][0], 5)}",
            )
    except OutOfSteps as stop:
        if not means:
            simulator.warn_of_no_search(stop)
    if means:
        # One episode's return is rough, so single candidates may raise it where no mean does.
        raised = [entry for entry in means if entry[0] > before]
        raised = raised or [entry for entry in lucky if entry[0] > before]
        every = len(raised) // _FINALISTS + 1
        entries = [(before, start), *raised[::-every]]
        _choose(simulator, entries, focus.weight, context.rng)


def _choose(
    simulator: Simulator, entries: list[tuple[float, Law]], weight: float, rng: np.random.Generator
) -> None:
    """The first entry is the given controller. One episode's gain is easily bought with the rest,
    so unless `weight` is 1, an entry may not be worse overall by more than a standard error."""
    laws, overall = [law for _, law in entries], np.zeros((len(entries), 0))
    horizon = simulator.task.horizon
    while (
        len(laws) > 1
        and overall.shape[1] < 100
        and (count := min(simulator.left // (len(laws) * horizon), 20))
    ):
        progress("testing the finalists", simulator.spent, simulator.budget)
        results = simulator.run(laws, search_seeds(rng, count), horizon)
        overall = np.hstack([overall, returns_of(results).reshape(-1, count)])
    if overall.size:
        means = np.array([mean_return(row) for row in overall])
        allowed = (means >= means[0] - overall[0].std() / overall.shape[1] ** 0.5) | (weight == 1)
        scores = weight * np.array([local for local, _ in entries]) + (1 - weight) * means
        scores = np.where(allowed, np.nan_to_num(scores, nan=-np.inf), -np.inf)
        simulator.best = laws[int(scores.argmax())]
