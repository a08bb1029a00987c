"""Matching a set of samples: the search behind goal `match`, and behind `refine`."""

import copy
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from distill.core.devices import breadth
from distill.core.errors import DistillError
from distill.core.settings import SearchSettings
from distill.core.spaces import Actions
from distill.fitting.context import Context
from distill.fitting.match.anchor import Anchor
from distill.fitting.match.objectives import ClippedObjective, MomentObjective
from distill.fitting.match.whitening import Chart, Coordinates, Moments, Samples, whiten
from distill.fitting.plans import for_imitation
from distill.fitting.regions.charts import for_return
from distill.laws.law import Law
from distill.optimizers.optimizer import Objective

_MAX_CLIPPED_WORK = 1 << 24  # outputs per generation of a clipped search; more states are thinned
# Shares of the actions' spread. A direction that moves them less is held to the anchor.
_JITTERS, _FRAGILE_JITTERS = (1e-3, 1e-4, 1e-5), tuple(np.geomspace(0.1, 1e-6, 11))
_PRICE, _FRAGILE_PRICE = 0.002, 0.025  # the share of the distance that this may cost
# Large coefficients that cancel on the teacher's states cost no distance, but amplify sensor noise.
_RIDGE = 1e-4
_WELL_EXCITED = 0.01  # the jitter's share of such a direction's variance is less


class Imitation:
    """The weighted distance to some samples, as a function of the law.

    `free` [n + 1] says which columns may change. With discrete actions the targets are scores.
    """

    def __init__(
        self,
        parts: Sequence[Samples],
        actions: Actions,
        free: np.ndarray,
        anchor: Anchor | None = None,
    ) -> None:
        self.anchor = anchor
        self.parts = [part for part in parts if part.weight > 0]
        if actions.discrete:  # only the differences between scores decide
            self.parts = [
                p._replace(targets=p.targets - p.targets.mean(1, True)) for p in self.parts
            ]
        self.actions, self.moments = actions, Moments.of(self.parts)
        if not self.moments.covariance.isfinite().all():
            raise DistillError(
                "The states or actions are too large to fit: their squares overflow."
            )
        self.free = torch.tensor(free, device=self.moments.mean.device)
        self.unit = self.moments.target_size or 1.0

    def on(self, device: torch.device) -> "Imitation":
        """The same, for a search there."""
        if device == self.free.device:
            return self
        parts = [Samples(p.states.to(device), p.targets.to(device), p.weight) for p in self.parts]
        return self.of(parts, self.anchor and self.anchor.on(device))

    def of(self, parts: Sequence[Samples], anchor: Anchor | None = None) -> "Imitation":
        """The same columns, on other samples. Without an `anchor` it keeps its own."""
        return Imitation(parts, self.actions, self.free.cpu().numpy(), anchor or self.anchor)

    def with_samples(self, parts: Sequence[Samples]) -> "Imitation":
        """For the same kind of law."""
        return self.of(parts)

    def restricted(self, free: np.ndarray) -> "Imitation":
        """The same, with other columns [n + 1] free."""
        other = copy.copy(self)
        other.free = self.free.new_tensor(free)
        return other

    def zero(self) -> Law:
        return Law.zero(self.moments.n, self.actions).beside(self.moments.mean)

    @property
    def searched(self) -> Tensor:
        """The `free` columns [n + 1], without the states that are left at the teacher's slope."""
        if self.anchor is None:
            return self.free
        return self.free & ~pad(self.anchor.quiet(self.moments.spread), (0, 1))

    def coordinates(
        self, origin: Law, variance: Tensor | None = None, free: Tensor | None = None
    ) -> Coordinates:
        """Whitened, so that a unit step moves the outputs by `unit`, in root mean square.

        `variance` [n] is added to each state's, for searches that may visit other states.
        """
        covariance = self.moments.state_covariance
        covariance = covariance if variance is None else covariance + variance.diag()
        basis = whiten(self.moments.state_mean, covariance, self.free if free is None else free)
        return Coordinates(origin, self.unit * basis)

    def least_squares(self, origin: Law) -> Law:
        """The minimiser where clipping is ignored."""
        around = self.coordinates(origin)
        return around.laws(MomentObjective(self.moments, around, self.unit).least_squares())

    def loss(self, law: Law) -> float:
        """The distance of one law, as applied, on every sample."""
        total = 0.0
        for states, targets, weight in self.parts:
            errors = self.actions.clip(law.outputs(states)) - targets
            total += weight * errors.square().sum(1).mean().item()
        return total

    def distance(self, law: Law) -> float:
        """The same, measured anew where `loss` is only a model of it."""
        return self.loss(law)

    def blends(self, law: Law, other: Law, shares: Sequence[float]) -> Law:
        """The batch of laws that lie those shares of the way to the `other`."""
        along = law.parameters.new_tensor(shares)[:, None]
        return law.map(lambda own: own.lerp(other.parameters, along))

    def everywhere(self, one: Law, gated: Law) -> Law:
        """The `one` law in every region of the other."""
        return gated.with_locals(one.matrix)

    def consistent(self, law: Law) -> Law:
        """One whose matrix was changed, with any memory that goes with that, and on this device."""
        return law.beside(self.moments.mean)

    def rounded(self, law: Law) -> Law:
        """With the coefficients that may change as float32 holds them."""
        return law.rounded()

    def clipping_matters(self, law: Law) -> bool:
        """Whether the limits change this law's loss by more than a thousandth."""
        fixed = Coordinates(law, law.matrix[:0])
        plain = MomentObjective(self.moments, fixed, 1.0)(fixed.zero()).item()
        return abs(plain - self.loss(law)) > 1e-3 * plain + 1e-12 * self.unit**2

    def objective(self, around: Coordinates, clipped: bool, context: Context) -> Objective:
        """The loss in units of `unit`²."""
        if not clipped:
            return MomentObjective(self.moments, around, self.unit)
        most = self._most_states(around.size) * breadth(self.free.device) ** 2
        parts = [_thinned(part, most, context.rng) for part in self.parts]
        return ClippedObjective(parts, around, self.unit)

    def around(
        self, start: Law, variance: Tensor, free: Tensor, context: Context
    ) -> tuple[Chart, Objective]:
        """`coordinates`, with the `objective` in them."""
        around = self.coordinates(start, variance, free)
        return around, self.objective(around, self.clipping_matters(start), context)

    def regularised(
        self, start: Law, box: Tensor, free: Tensor, context: Context
    ) -> tuple[Chart, Objective]:
        """`around`, for a search that may visit states as far as `box` [n] and meets noise."""
        variance = 1e-4 * self.moments.state_covariance.diagonal() + 1e-6 * box**2
        around, distance = self.around(start, variance, free, context)

        def with_ridge(params: Tensor) -> Tensor:
            change = (around.laws(params).matrix - start.matrix)[..., :-1]
            moved = (change * self.moments.spread / self.unit).square().sum((1, 2))
            return distance(params).clamp(min=0) + _RIDGE / start.regions * moved

        return around, with_ridge

    def for_return(self, start: Law, variance: Tensor, regions: Sequence[int] | None) -> Chart:
        """For a search that may change a gate, or else only those `regions`."""
        basis = self.coordinates(start, variance, self.searched).basis
        return for_return(start, basis, self.unit, self.moments, regions)

    def _most_states(self, size: int) -> int:
        return max(_MAX_CLIPPED_WORK // (2 * max(size, 16) * self.actions.size), 20_000)

    def solve(self, start: Law, settings: SearchSettings, context: Context) -> Law:
        """Search from `start` on the moments, then on the clipped actions where limits bind.

        The result is never worse than `start`, and is `steadied` unless it is `lstsq`'s.
        """
        if settings.optimizer == "lstsq":
            return min(self.least_squares(start), start, key=self.loss)
        found = self._descend(start, settings, context, clipped=False)
        if self.clipping_matters(found) or self.clipping_matters(start):
            found = min(found, start, key=self.loss)
            polished = self._descend(found, settings, context, clipped=True)
            found = polished if settings.l2 else min(polished, found, key=self.loss)
        return self.steadied(found, at_most=self.loss(start))

    def steadied(self, law: Law, at_most: float = np.inf) -> Law:
        """The first of `steadier_nearby` whose loss is within `at_most`, or else the law."""
        return next((own for own in self.steadier_nearby(law) if self.loss(own) <= at_most), law)

    def steadier_nearby(self, law: Law) -> Iterator[Law]:
        """Those of its `steadier` versions that are hardly further from the samples."""
        if self.anchor is not None:
            price = _FRAGILE_PRICE if self.anchor.is_fragile(law) else _PRICE
            limit = (1 + price) * self.loss(law) + 1e-12 * self.anchor.spread**2
            yield from (own for own in self.steadier(law) if self.loss(own) <= limit)

    def steadier(self, law: Law) -> Iterator[Law]:
        """Versions whose weakly excited directions follow the anchor, the firmest first.

        Each minimises E|ΔW x + Δb|² + Σᵢ jitterᵢ² |Wᵢ + ΔWᵢ − anchorᵢ|², over the `free` columns.
        Directions that this would hardly move are not touched.
        """
        if self.anchor is None:
            return
        weights = law.pieces[0].weights
        for share in _FRAGILE_JITTERS if self.anchor.is_fragile(law) else _JITTERS:
            variance = self.anchor.jitter(share).square()
            basis = self.coordinates(law, variance).basis / self.unit
            pulls, axes = torch.linalg.eigh(basis[:, :-1] * variance @ basis[:, :-1].T)
            weak = axes.T[pulls > _WELL_EXCITED] @ basis
            change = (self.anchor.weights - weights) * variance @ weak[:, :-1].T @ weak
            felt = change.abs() * pad(self.anchor.jitter(1), (0, 1), value=1)
            change = change.where(felt > 1e-15 * self.anchor.spread, 0)  # so that zeros stay zero
            yield Law.of(law.matrix + change, law.actions)

    def _descend(
        self, start: Law, settings: SearchSettings, context: Context, clipped: bool
    ) -> Law:
        around = self.coordinates(start)
        if not (size := around.size):
            return start
        plan = for_imitation(settings, size, clipped)
        states = sum(min(len(part.states), self._most_states(size)) for part in self.parts)
        # For each coefficient of a candidate: its noise, and then the states or the moments.
        each = plan.optimizer.population // 2 + (states if clipped else len(around.basis))
        device = context.place(plan.evaluations * size * each)
        there = self.on(device)
        around = Coordinates(start.beside(there.moments.mean), around.basis.to(device))
        *_, last = context.descend(
            "clipped" if clipped else "match",
            for_imitation(settings, size, clipped, breadth(device)),
            there.objective(around, clipped, context),
            around.zero(),
            lambda loss: ("distance", max(loss, 0) * self.unit**2),
        )
        # With L2 decay the optimiser's own mean is the answer, not the closest candidate.
        return around.laws(last.mean if settings.l2 else last.best).beside(self.moments.mean)


def _thinned(part: Samples, most: int, rng: np.random.Generator) -> Samples:
    if len(part.states) <= most:
        return part
    picks = rng.choice(len(part.states), most, replace=False)
    rows = torch.tensor(picks, device=part.states.device)
    return Samples(part.states[rows], part.targets[rows], part.weight)
