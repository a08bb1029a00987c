"""One search on noisy returns, whose coordinates follow the states that it visits."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from distill.core.seeds import search_seeds
from distill.core.settings import FitSettings
from distill.fitting.imitation import Imitation
from distill.fitting.noise import starting_sigma
from distill.fitting.optimizers import for_episodes
from distill.fitting.search import Search
from distill.fitting.whitening import Space, whiten
from distill.sim.workers.episodes import Result

_RIDGE, _MEMORY = 0.02, 0.9


class Climber:
    """`sigma` is the noise of each output, as a share of half its range."""

    def __init__(
        self,
        matrix: Tensor,
        imitation: Imitation,
        settings: FitSettings,
        search: Search,
        sigma: float,
    ) -> None:
        self.matrix, self.steps, self._start, self._l2 = matrix, 0, matrix, settings.l2
        self._free, self._search, self._paired = imitation.free, search, settings.optimizer == "es"
        n, actions = imitation.moments.n, imitation.actions
        self._mean = imitation.moments.mean[:n]
        self._covariance = imitation.moments.covariance[:n, :n]
        self._unit = imitation.unit / actions.size**0.5
        if actions.bounded:
            self._unit = float(actions.half_range.mean())
        space = self._space(1.0)
        self._optimizer = for_episodes(
            settings, starting_sigma(space, imitation, settings, search, sigma)
        )
        self._state = self._optimizer.start(space.zero())
        self._recent: list[float] = []

    @property
    def form(self) -> float:
        """The mean score of its last few populations."""
        return float(np.mean(self._recent[-3:])) if self._recent else -np.inf

    def _space(self, scale: float) -> Space:
        basis = whiten(self._mean, self._covariance, self._free, _RIDGE)
        return Space(self.matrix, basis * (scale * self._unit / len(basis) ** 0.5))

    def ask(self, scale: float) -> Tensor:
        """Candidate matrices [P, m, n + 1], with noise and step multiplied by `scale`."""
        self._around = self._space(scale)
        self._candidates = self._optimizer.ask(self._state, self._search.generator)
        return self._around.matrices(self._candidates)

    def seeds(self, count: int) -> np.ndarray:
        """Reset seeds [P, 1], shared by all the candidates that are compared with each other."""
        distinct = count // 2 if self._paired else 1
        return np.resize(search_seeds(self._search.rng, distinct), count)[:, None]

    def tell(self, scores: np.ndarray, results: Sequence[Result]) -> None:
        state = self._optimizer.tell(self._state, self._candidates, self.matrix.new_tensor(-scores))
        self.matrix = self._around.matrices(state.mean)
        # The optimiser's parameters are centred anew each time, so it cannot decay them.
        if self._l2:
            self.matrix = self.matrix.lerp(self._start, min(self._l2, 1))
        self._state = state._replace(mean=0 * state.mean)
        self._recent.append(float(np.nan_to_num(scores.mean(), nan=-np.inf)))
        self.steps += sum(result.length for result in results)
        sums = self.matrix.new_tensor(np.sum([result.moments for result in results], axis=0))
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
