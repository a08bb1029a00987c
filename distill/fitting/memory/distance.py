"""The distance to the teacher near one law with memory, by the Gauss-Newton model.

A filter's output depends on its tuning, and an integral makes up for any steady change in the rest
of the law. So no fixed set of samples gives this distance, and episodes are run again for a small
change in each coefficient.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distill.core.progress import progress
from distill.core.settings import SearchSettings
from distill.fitting.context import Context
from distill.fitting.match.imitation import Imitation
from distill.fitting.match.whitening import Chart, Samples
from distill.fitting.memory.episodes import Recording, Runs
from distill.fitting.memory.filters import Filters
from distill.fitting.plans import for_imitation
from distill.laws.law import Law
from distill.optimizers.optimizer import Objective

MOST_STEPS = 8  # of Gauss-Newton
SHARES = 1.0, 0.6, 0.3, 0.1  # of a step, that are tried
_SETTLED = 0.02  # of the distance: a step that gains less is the last
_NUDGE = -1e-3  # of a coefficient's usual size
# What a change of one usual size counts for beside the model, as a share of the distance; and in
# the coordinates of a search, as a share of the variance of the teacher's actions.
_DAMPING, _FLOOR = 0.02, 1e-3
_SETTLED_DAMPING = 1.0  # keeps a later search from wandering, where the distance hardly changes


class _Model(NamedTuple):
    """distance = value + 2 slope · δ + δ · curvature δ, for δ = vector − centre."""

    centre: Tensor
    value: float
    slope: Tensor
    curvature: Tensor

    def at(self, vectors: Tensor) -> Tensor:
        moves = vectors - self.centre
        return self.value + ((2 * self.slope + moves @ self.curvature) * moves).sum(-1)


@dataclass(frozen=True)
class _Chart:
    filters: Filters
    origin: Tensor
    basis: Tensor  # [r, D]

    @property
    def size(self) -> int:
        return len(self.basis)

    def zero(self) -> Tensor:
        return self.basis.new_zeros(self.size)

    def vectors(self, params: Tensor) -> Tensor:
        return self.origin + params @ self.basis

    def laws(self, params: Tensor) -> Law:
        laws = self.filters.laws(self.vectors(params.view(-1, self.size)))
        return laws if params.dim() > 1 else laws[0]


class FilteredImitation(Imitation):
    """Of laws with those `filters` and the gate of `law`. Only `regions` may change, where given.

    The `samples` are of [y; m] under that law, and give the sizes of things. The model is at first
    measured on the `first` episodes, and then on the law's `own`.
    """

    def __init__(
        self,
        filters: Filters,
        law: Law,
        samples: Samples,
        free: np.ndarray,
        first: Recording | Runs,
        own: Recording | Runs,
        regions: Sequence[int] | None = None,
    ) -> None:
        super().__init__([samples], law.actions, free)
        self.filters, self.own = filters, own
        vector, n = self.vector(law), self.moments.n
        features = filters.features(filters.split(vector[None])[1])[0, :n, :n]
        spread = (features @ self.moments.state_covariance @ features.T).diagonal().sqrt()
        self._swing = self.moments.covariance.diagonal()[n:].sum().sqrt().item() or self.unit
        self._sizes, self._moving = torch.ones_like(vector), torch.ones_like(vector).bool()
        sizes, moving = filters.split(self._sizes)[0], filters.split(self._moving)[0]
        sizes[:, :-1] /= spread.where(spread > 0, 1)
        sizes *= self._swing
        moving &= self.free
        if law.switches:
            blocks = moving.unflatten(0, (law.regions, -1))
            blocks[:, 0] = False
            blocks[[k for k in range(law.regions) if regions and k not in regions]] = False
        self._model = self._measured(vector, first)
        self._model = self.damped(_DAMPING)._model

    @property
    def law(self) -> Law:
        """The one that it was measured at."""
        return self.law_of(self._model.centre)

    def law_of(self, vector: Tensor) -> Law:
        return self.filters.laws(vector[None])[0]

    def vector(self, law: Law) -> Tensor:
        return self.filters.vectors(law.beside(self.moments.mean)[None])[0]

    def zero(self) -> Law:
        return self.law

    def at(self, law: Law, samples: Samples) -> "FilteredImitation":
        """For a law with other regions, and with samples from its episodes."""
        free = self.free.cpu().numpy()
        return FilteredImitation(self.filters, law, samples, free, self.own, self.own)

    def on(self, device: torch.device) -> Imitation:
        other = copy.copy(self)
        vars(other).update(vars(self.of(self.parts).on(device)))
        other._sizes, other._moving = self._sizes.to(device), self._moving.to(device)
        centre, value, slope, curvature = self._model
        other._model = _Model(centre.to(device), value, slope.to(device), curvature.to(device))
        return other

    # The model, and the episodes behind it.

    def loss(self, law: Law) -> float:
        return max(self._model.at(self.vector(law)).item(), 0.0)

    def distance(self, law: Law) -> float:
        return float(self.distances(law[None])[0])

    def distances(self, laws: Law) -> np.ndarray:
        return np.asarray(np.square(self.own.errors(laws.numpy()).values).sum((1, 2)))

    def _measured(self, vector: Tensor, episodes: Recording | Runs) -> _Model:
        """Outside the safe box a loop is seldom smooth, so those steps give no slopes."""
        nudges = (_NUDGE * self._sizes).diag()[self._moving]
        laws = self.filters.laws(torch.cat([vector[None], vector + nudges]))
        errors, safe = episodes.errors(laws.numpy(), alike=True)
        value, within = float(np.square(errors[0]).sum()), errors[:, safe].reshape(len(laws), -1)
        changes = within[1:] - within[0]
        inverse, slopes = nudges / nudges.square().sum(1, keepdim=True), changes @ within[0]
        pinned, tuning = torch.zeros_like(self._moving), self.filters.split(vector)[1]
        self.filters.split(pinned)[1][:] = tuning >= self.filters.estimator.highest + _NUDGE
        changes[pinned[self._moving].cpu().numpy() & (slopes > 0)] = 0  # it can go no further
        curvature = inverse.T @ vector.new_tensor(changes @ changes.T) @ inverse
        return _Model(vector, value, vector.new_tensor(changes @ within[0]) @ inverse, curvature)

    def damped(self, damping: float) -> "FilteredImitation":
        """With so much more on a change, as `_DAMPING`."""
        other, (centre, value, slope, curvature) = copy.copy(self), self._model
        curvature = curvature + (damping * value / self._sizes.square()).diag()
        other._model = _Model(centre, value, slope, curvature)
        return other

    def near(self, law: Law) -> "FilteredImitation":
        """Measured on that law's own episodes, for a search that should not stray from it."""
        here = copy.copy(self)
        here._model = self._measured(self.vector(law), self.own)
        return here.damped(_SETTLED_DAMPING)

    def descended(
        self, law: Law, steps: Callable[["FilteredImitation"], Law], context: Context
    ) -> "FilteredImitation":
        """Measured at a law that is no further from the teacher, by Levenberg-Marquardt.

        `steps` gives a batch of laws to try, the boldest first.
        """
        here, damping, idle = copy.copy(self), _DAMPING, 0
        here._model = self._measured(self.vector(law), self.own)
        for done in range(MOST_STEPS):
            progress("running the law's own episodes", done, MOST_STEPS)
            context.record("memory", "distance", before := here._model.value)
            if not len(laws := steps(here.damped(damping))):
                break
            best = int((distances := self.distances(laws)).argmin())
            damping *= 30 if distances[best] >= before else 3 if best else 0.3
            if distances[best] < before:
                here._model = self._measured(self.vector(laws[best]), self.own)
            # After a step that was too bold, a shorter one may still do better.
            idle += distances[best] > (1 - _SETTLED) * before
            if idle > (best > 0 or distances[best] >= before):
                break
        return here.damped(_SETTLED_DAMPING)

    # Searching on the model.

    def _chart(self, start: Law, floor: float) -> _Chart:
        """A unit step adds about `unit`² to the distance."""
        axes = self._sizes.diag()[self._moving]
        values, vectors = torch.linalg.eigh(axes @ self._model.curvature @ axes.T / self._swing**2)
        basis = (vectors / (values.clamp(min=0) + floor).sqrt()).T @ axes
        return _Chart(self.filters, self.vector(start), basis * self.unit / self._swing)

    def _objective(self, chart: _Chart) -> Objective:
        return lambda params: self._model.at(chart.vectors(params)) / self.unit**2

    def regularised(
        self, start: Law, box: Tensor, free: Tensor, context: Context
    ) -> tuple[Chart, Objective]:
        objective = self._objective(chart := self._chart(start, _FLOOR))
        return chart, lambda params: objective(params).clamp(min=0)

    def for_return(self, start: Law, variance: Tensor, regions: Sequence[int] | None) -> Chart:
        return self._chart(start, _FLOOR**0.5)

    def least_squares(self, origin: Law) -> Law:
        basis, (centre, _, slope, _) = self._chart(origin, 1e-12).basis, self._model
        return self.law_of(centre - basis @ slope @ basis / self.unit**2)

    def solve(self, start: Law, settings: SearchSettings, context: Context) -> Law:
        """The optimiser finds the least of each model."""

        def steps(here: FilteredImitation) -> Law:
            if settings.optimizer == "lstsq":
                return here.blends(here.law, here.least_squares(here.law), SHARES)
            chart, unrecorded = here._chart(here.law, 1e-12), replace(context, points=[])
            *_, last = unrecorded.descend(
                "match",
                for_imitation(settings, chart.size, clipped=False),
                here._objective(chart),
                chart.zero(),
                lambda loss: ("distance", max(loss, 0) * self.unit**2),
            )
            return here.blends(here.law, chart.laws(last.best), SHARES)

        return self.descended(start, steps, context).law if self._moving.any() else start

    # Other laws with the same filters.

    def consistent(self, law: Law) -> Law:
        return self.law_of(self.vector(law))

    def blends(self, law: Law, other: Law, shares: Sequence[float]) -> Law:
        first, last = self.vector(law), self.vector(other)
        return self.filters.laws(first.lerp(last, first.new_tensor(shares)[:, None]))

    def everywhere(self, one: Law, gated: Law) -> Law:
        vector, split = self.vector(gated), self.filters.split
        (gains, tuning), (own_gains, own_tuning) = split(vector), split(self.vector(one))
        gains.unflatten(0, (-1, 1 + self.actions.size))[:, 1:], tuning[:] = own_gains, own_tuning
        return self.law_of(vector)
