"""Augmented random search (Mania et al., arXiv 1803.07055): the antithetic ES on noisy returns, in
coordinates that are whitened on the states that it visits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from distill.core.seeds import search_seeds
from distill.core.settings import FitSettings
from distill.fitting.context import Context
from distill.fitting.match.imitation import Imitation
from distill.fitting.match.whitening import Chart, whiten
from distill.fitting.plans import for_episodes
from distill.fitting.regions.charts import for_return
from distill.fitting.returns.noise import starting_sigma
from distill.laws.law import Law
from distill.sim.gym.workers.jobs import Result

_RIDGE = 0.05  # keeps the gains on poorly excited directions from growing large
_MEMORY = 0.9  # of the states' moments, from one generation to the next
_AVERAGING = 0.3  # the newest law's share of the average
# A step's noise harms a law in proportion to its coefficients. So beyond this many, σ and the
# step's share of σ shrink: with those of one law down to that factor, or with the root of all.
_USUAL_SIZE, _LEAST_FACTOR = 110, 0.4


@dataclass
class ARSRun:
    """One run from a `start`. Its `average` is that of its last few laws, in which the noise of
    their steps cancels."""

    start: Law
    imitation: Imitation
    settings: FitSettings
    context: Context
    sigma: float  # the noise of each output, as a share of half its range
    regions: Sequence[int] | None = None  # whose laws alone may change

    def __post_init__(self) -> None:
        imitation, actions = self.imitation, self.imitation.actions
        self.law = self.average = self.start
        self._mean = imitation.moments.state_mean
        self._covariance = imitation.moments.state_covariance
        self._unit = imitation.unit / actions.size**0.5
        if actions.bounded:
            self._unit = float(actions.half_range.mean())
        around = self._coordinates(1.0)
        of_one_law = _USUAL_SIZE / max(int(imitation.searched.sum()) * actions.size, 1)
        factor = min(1, max(of_one_law, _LEAST_FACTOR), (_USUAL_SIZE / max(around.size, 1)) ** 0.5)
        sigma = starting_sigma(around, imitation, self.settings, self.context, factor * self.sigma)
        self._optimizer = for_episodes(self.settings, sigma, factor * sigma)
        self._state = self._optimizer.start(around.zero())

    def _coordinates(self, scale: float) -> Chart:
        basis = whiten(self._mean, self._covariance, self.imitation.searched, _RIDGE)
        basis = basis * (scale * self._unit / len(basis) ** 0.5)
        return for_return(self.law, basis, self._unit, self.imitation.moments, self.regions)

    def ask(self, scale: float) -> tuple[Law, np.ndarray]:
        """P laws, with noise and step multiplied by `scale`, and their reset seeds [P, 1].

        Laws that are compared with each other share a seed.
        """
        self._around = self._coordinates(scale)
        self._candidates = self._optimizer.ask(self._state, self.context.generator(self._mean))
        count = len(self._candidates)
        distinct = count // 2 if self.settings.optimizer == "es" else 1
        seeds = np.resize(search_seeds(self.context.rng, distinct), count)
        return self._around.laws(self._candidates), seeds[:, None]

    def tell(self, scores: np.ndarray, results: Sequence[Result]) -> None:
        """Step toward the higher of the `scores` [P], and follow the states of the episodes."""
        state = self._optimizer.tell(self._state, self._candidates, self._mean.new_tensor(-scores))
        self._state = replace(state, mean=0 * state.mean)
        # The optimiser's parameters are centred anew each time, so it cannot decay them.
        decay, moved = min(self.settings.l2, 1), self._around.laws(state.mean)
        self.law = moved.map(lambda parameters: parameters.lerp(self.start.parameters, decay))
        self.average = self.average.map(lambda mean: mean.lerp(self.law.parameters, _AVERAGING))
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
