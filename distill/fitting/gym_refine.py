"""Refining a controller that was fitted for return, on a Gymnasium task.

Pulling it back toward its teacher would undo the search, so both terms are returns.
"""

import numpy as np
import torch
from torch import Tensor

from distill.core.progress import progress
from distill.core.seeds import search_seeds
from distill.core.settings import FitSettings
from distill.fitting.climber import Climber
from distill.fitting.gym_return import mean_return
from distill.fitting.imitation import Imitation
from distill.fitting.long_runs import OnBest
from distill.fitting.plant_return import Focus
from distill.fitting.search import Search
from distill.fitting.simulator import OutOfSteps, Simulator, warn_of_no_search

_SIGMA, _SEARCH_ENDS, _FINALISTS, _LOCAL_EPISODES = 0.04, 0.55, 6, 4


def refine_return(
    simulator: Simulator,
    start: Tensor,
    imitation: Imitation,
    focus: Focus,
    horizon: int,
    settings: FitSettings,
    search: Search,
    on_best: OnBest,
) -> None:
    """Climb on the weighted returns, then test what raised the local one against `start`."""
    seeds = focus.seeds[:_LOCAL_EPISODES]
    states = [None] * len(seeds) if focus.states is None else list(focus.states[:_LOCAL_EPISODES])

    def local_returns(matrices: Tensor) -> np.ndarray:
        results = simulator.run(matrices, np.tile(seeds, (len(matrices), 1)), horizon, states)
        return np.array([result.total for result in results]).reshape(len(matrices), -1).mean(1)

    climber = Climber(start, imitation, settings, search, _SIGMA)
    means: list[tuple[float, Tensor]] = []
    lucky: list[tuple[float, Tensor]] = []
    try:
        before = float(local_returns(start[None])[0])
        while simulator.spent < _SEARCH_ENDS * simulator.budget and len(means) < (
            settings.iterations or np.inf
        ):
            matrices = climber.ask(1.0)
            local = local_returns(matrices)
            results = simulator.run(matrices, climber.seeds(len(matrices)), horizon)
            overall = np.array([result.total for result in results])
            climber.tell(focus.weight * local + (1 - focus.weight) * overall, results)
            means.append((mean_return(local_returns(climber.matrix[None])), climber.matrix))
            index = int(np.nan_to_num(local, nan=-np.inf).argmax())
            lucky.append((float(local[index]), matrices[index]))
            search.log("return", steps=simulator.spent, **{"return": means[-1][0]})
            progress(
                "refining", simulator.spent, simulator.budget, f"local return {means[-1][0]:.5g}"
            )
    except OutOfSteps as stop:
        if not means:
            warn_of_no_search(simulator, stop)
    if means:
        # One episode's return is rough, so single candidates may raise it where no mean does.
        raised = [entry for entry in means if entry[0] > before]
        raised = raised or [entry for entry in lucky if entry[0] > before]
        every = len(raised) // _FINALISTS + 1
        entries = [(before, start), *raised[::-every]]
        _choose(simulator, entries, focus.weight, horizon, search, on_best)


def _choose(
    simulator: Simulator,
    entries: list[tuple[float, Tensor]],
    weight: float,
    horizon: int,
    search: Search,
    on_best: OnBest,
) -> None:
    """The first entry is the given controller. One episode's gain is easily bought with the rest,
    so unless `weight` is 1, an entry may not be worse overall by more than a standard error."""
    matrices, overall = torch.stack([matrix for _, matrix in entries]), np.zeros((len(entries), 0))
    while (
        len(entries) > 1
        and overall.shape[1] < 100
        and (count := min(simulator.left // (len(entries) * horizon), 20))
    ):
        progress("testing the finalists", simulator.spent, simulator.budget)
        results = simulator.run(
            matrices, np.tile(search_seeds(search.rng, count), (len(entries), 1)), horizon
        )
        overall = np.hstack(
            [overall, np.reshape([result.total for result in results], (-1, count))]
        )
    if overall.size:
        means = np.array([mean_return(row) for row in overall])
        allowed = (means >= means[0] - overall[0].std() / overall.shape[1] ** 0.5) | (weight == 1)
        scores = weight * np.array([local for local, _ in entries]) + (1 - weight) * means
        on_best(
            matrices[int(np.where(allowed, np.nan_to_num(scores, nan=-np.inf), -np.inf).argmax())]
        )
