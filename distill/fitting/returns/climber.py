"""One search on noisy returns, whose coordinates follow the states that it visits."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from distill.core.seeds import search_seeds
from distill.core.settings import FitSettings
from distill.evaluation.figures import Origin
from distill.fitting.context import Context
from distill.fitting.match.imitation import Imitation
from distill.fitting.match.whitening import Chart, whiten
from distill.fitting.plans import for_episodes
from distill.fitting.regions.charts import for_return
from distill.fitting.returns.noise import starting_sigma
from distill.laws.law import Law
from distill.sim.gym.workers.jobs import Result

_RIDGE, _MEMORY = 0.02, 0.9


class Climber:
    """`sigma` is the noise of each output, as a share of half its range. Where `regions` are
    given, only their laws change."""

    def __init__(
        self,
        law: Law,
        imitation: Imitation,
        settings: FitSettings,
        context: Context,
        sigma: float,
        regions: Sequence[int] | None = None,
        origin: Origin = "imitation",
    ) -> None:
        self._moments, self._regions, self.origin = imitation.moments, regions, origin
        self.law, self.steps, self._start, self._l2 = law, 0, law, settings.l2
        self._free, self._context = imitation.searched, context
        self._paired, actions = settings.optimizer == "es", imitation.actions
        self._mean = imitation.moments.state_mean
        self._covariance = imitation.moments.state_covariance
        self._unit = imitation.unit / actions.size**0.5
        if actions.bounded:
            self._unit = float(actions.half_range.mean())
        around = self._coordinates(1.0)
        self._optimizer = for_episodes(
            settings, starting_sigma(around, imitation, settings, context, sigma)
        )
        self._state = self._optimizer.start(around.zero())
        self._recent: list[float] = []

    @property
    def form(self) -> float:
        """The mean score of its last few populations."""
        return float(np.mean(self._recent[-3:])) if self._recent else -np.inf

    def _coordinates(self, scale: float) -> Chart:
        basis = whiten(self._mean, self._covariance, self._free, _RIDGE)
        basis = basis * (scale * self._unit / len(basis) ** 0.5)
        return for_return(self.law, basis, self._unit, self._moments, self._regions)

    def ask(self, scale: float) -> Law:
        """A population, with noise and step multiplied by `scale`."""
        self._around = self._coordinates(scale)
        self._candidates = self._optimizer.ask(self._state, self._context.generator(self._mean))
        return self._around.laws(self._candidates)

    def seeds(self, count: int) -> np.ndarray:
        """Reset seeds [P, 1], shared by all the candidates that are compared with each other."""
        distinct = count // 2 if self._paired else 1
        return np.resize(search_seeds(self._context.rng, distinct), count)[:, None]

    def tell(self, scores: np.ndarray, results: Sequence[Result]) -> None:
        state = self._optimizer.tell(self._state, self._candidates, self._mean.new_tensor(-scores))
        self.law = self._around.laws(state.mean)
        # The optimiser's parameters are centred anew each time, so it cannot decay them.
        if self._l2:
            self.law = self.law.map(lambda own: own.lerp(self._start.parameters, min(self._l2, 1)))
        self._state = replace(state, mean=0 * state.mean)
        self._recent.append(float(np.nan_to_num(scores.mean(), nan=-np.inf)))
        self.steps += sum(result.length for result in results)
        sums = self._mean.new_tensor(np.sum([result.moments for result in results], axis=0))
        if sums[-1, -1] > 0:
            mean = sums[-1, :-1] / sums[-1, -1]
            covariance = sums[:-1, :-1] / sums[-1, -1] - mean.outer(mean)
            # Rounding must not make a state that never moves look as if it did.
            moves = covariance.diagonal() > 1e-10 * mean**2
            shift = (mean - self._mean) * moves
            self._covariance = _MEMORY * self._covariance + (1 - _MEMORY) * (
                covariance * moves.outer(moves) + _MEMORY * shift.outer(shift)
            )
            self._mean = self._mean + (1 - _MEMORY) * shift
