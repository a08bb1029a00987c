"""Matching a set of samples: the search behind goal `match`, and behind `refine`."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from distill.core.errors import DistillError
from distill.core.settings import SearchSettings
from distill.core.spaces import Actions
from distill.fitting.objectives import ClippedObjective, MomentObjective
from distill.fitting.optimizers import for_imitation
from distill.fitting.search import Search
from distill.fitting.whitening import Moments, Samples, Space
from distill.search.optimizer import Objective

_MAX_CLIPPED_WORK = 1 << 24  # outputs per generation of a clipped search; more states are thinned


class Imitation:
    """The weighted distance to some samples, as a function of the coefficient matrix.

    `free` [n + 1] says which columns may change. With discrete actions the targets are scores.
    """

    def __init__(self, parts: Sequence[Samples], actions: Actions, free: np.ndarray) -> None:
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

    def zero(self) -> Tensor:
        return self.moments.mean.new_zeros(self.actions.size, self.moments.n + 1)

    def space(self, origin: Tensor) -> Space:
        return Space.whitened(origin, self.moments, self.free, self.unit)

    def least_squares(self, origin: Tensor) -> Tensor:
        """The minimiser where clipping is ignored."""
        space = self.space(origin)
        return space.matrices(MomentObjective(self.moments, space, self.unit).least_squares())

    def loss(self, matrix: Tensor) -> float:
        """The distance of one matrix, as applied, on every sample."""
        total = 0.0
        for states, targets, weight in self.parts:
            outputs = states @ matrix[:, :-1].T + matrix[:, -1]
            outputs = outputs if self.actions.discrete else self.actions.apply(outputs)
            total += weight * (outputs - targets).square().sum(1).mean().item()
        return total

    def clipping_matters(self, matrix: Tensor) -> bool:
        """Whether the limits change this matrix's loss by more than a thousandth."""
        space = Space(matrix, matrix[:0])
        plain = MomentObjective(self.moments, space, 1.0)(space.zero()).item()
        return abs(plain - self.loss(matrix)) > 1e-3 * plain + 1e-12 * self.unit**2

    def objective(self, space: Space, clipped: bool, search: Search) -> Objective:
        """The loss over `space`, in units of `unit`²."""
        if not clipped:
            return MomentObjective(self.moments, space, self.unit)
        most = max(_MAX_CLIPPED_WORK // (2 * max(space.size, 16) * self.actions.size), 20_000)
        parts = [_thinned(part, most, search) for part in self.parts]
        return ClippedObjective(parts, self.actions, space, self.unit)

    def solve(self, start: Tensor, settings: SearchSettings, search: Search) -> Tensor:
        """Search from `start` on the moments, then on the clipped actions where limits bind.

        The result is never worse than `start`.
        """
        if settings.optimizer == "lstsq":
            return min(self.least_squares(start), start, key=self.loss)
        found = self._descend(start, settings, search, clipped=False)
        if self.clipping_matters(found) or self.clipping_matters(start):
            found = min(found, start, key=self.loss)
            polished = self._descend(found, settings, search, clipped=True)
            return polished if settings.l2 else min(polished, found, key=self.loss)
        return found

    def _descend(
        self, start: Tensor, settings: SearchSettings, search: Search, clipped: bool
    ) -> Tensor:
        space = self.space(start)
        if not space.size:
            return start
        plan = for_imitation(settings, space.size, clipped)
        # Annealed searches only settle near their end, so they run their whole schedule.
        exact = getattr(plan[0], "weighting", None) == "raw" and not settings.iterations
        last = search.best(
            "clipped" if clipped else "match",
            plan,
            self.objective(space, clipped, search),
            space.zero(),
            lambda loss: {"distance": max(loss, 0) * self.unit**2},
            patience=(10 if clipped else 3) if exact else None,
            gain=1e-4 if clipped else 1e-9,
        )
        # With L2 decay the optimiser's own mean is the answer, not the closest candidate.
        return space.matrices(last.state.mean if settings.l2 else last.best)


def _thinned(part: Samples, most: int, search: Search) -> Samples:
    if len(part.states) <= most:
        return part
    rows = torch.tensor(
        search.rng.choice(len(part.states), most, replace=False), device=part.states.device
    )
    return Samples(part.states[rows], part.targets[rows], part.weight)
