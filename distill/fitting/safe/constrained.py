"""The least distance to the teacher, under a constraint that is given as a function of the law."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

import numpy as np
from torch import Tensor

from distill.core.devices import breadth
from distill.core.progress import progress
from distill.core.settings import FitSettings, SearchSettings
from distill.evaluation.figures import Figure
from distill.fitting.context import Context
from distill.fitting.match.imitation import Imitation
from distill.fitting.match.whitening import Chart
from distill.fitting.plans import for_plant
from distill.fitting.safe.projection import projected_steps
from distill.laws.law import Law
from distill.optimizers.optimizer import Objective
from distill.plants.plant import Plant

# Large coefficients that cancel on the teacher's states cost no distance, but amplify sensor noise.
_RIDGE = 1e-4
_LARGE = 32  # coefficients, beyond which ranking alone is slow
_MOST_PROJECTIONS = 60


@dataclass(frozen=True)
class Constrained:
    plant: Plant
    imitation: Imitation
    settings: FitSettings
    context: Context
    free: Tensor  # the columns [n + 1] that may change

    def _around(self, start: Law) -> tuple[Chart, Objective]:
        """A little of the safe box is mixed into the coordinates: safety may need a direction that
        the teacher's states never excite."""
        imitation, safe, seen = self.imitation, self.plant.safe, self.plant.observations
        variance, box = imitation.moments.state_covariance.diagonal(), safe.unit * safe.bounded
        extra = variance.new_tensor(1e-6 * (np.abs(seen.slopes) @ box if seen else box) ** 2)
        around, distance = imitation.around(start, 1e-4 * variance + extra, self.free, self.context)

        def with_ridge(params: Tensor) -> Tensor:
            change = (around.laws(params).matrix - start.matrix)[..., :-1]
            moved = change * imitation.moments.spread / imitation.unit
            return distance(params).clamp(min=0) + _RIDGE / start.regions * moved.square().sum(
                (1, 2)
            )

        return around, with_ridge

    def by_ranks(
        self, start: Law, violation: Callable[[Law], Tensor], sigma: float
    ) -> tuple[list[Law], bool]:
        """Safe candidates are ranked by distance, and the rest after them by their violation.

        Gives every best law so far, oldest first: the safe ones, if it found any.
        """
        around, distance = self._around(start)
        if not around.size:
            return [start], False

        def objective(params: Tensor) -> Tensor:
            far, past = distance(params), violation(around.laws(params))
            far = far / (1 + far)
            return far.where(past <= 0, 1 + past + 1e-6 * far)

        def describe(loss: float) -> tuple[Figure, float]:
            if loss < 1:
                return "distance", loss / (1 - loss) * self.imitation.unit**2
            return "violation", loss - 1

        plan = for_plant(self.settings, around.size, sigma, breadth(self.free.device))
        plan = plan._replace(tolerance=1e-3)
        steps = self.context.descend("safe", plan, objective, around.zero(), describe)
        bests = [(around.laws(step.best), step.best_loss < 1) for step in steps if step.improved]
        safe = [law for law, fine in bests if fine]
        return safe or [law for law, _ in bests] or [start], bool(safe)

    def suits_projection(self, law: Law) -> bool:
        """A user's choice of optimiser is kept to."""
        chosen = any(getattr(self.settings, key) != own for key, own in SearchSettings())
        return not chosen and law.regions * law.actions.size * int(self.free.sum()) > _LARGE

    def by_projection(
        self, start: Law, margins: Callable[[Law, np.ndarray | None], Tensor], room: float
    ) -> Law:
        """`margins` gives those [P, S, K] of the chosen starts, or of all."""
        around, distance = self._around(start)
        steps = projected_steps(
            distance, lambda p, rows: margins(around.laws(p), rows), around.zero(), room
        )
        reached = []
        for step in islice(steps, _MOST_PROJECTIONS):
            reached.append(step)
            if step.margin < 0:
                self.context.record("safe", "violation", -step.margin)
            else:
                self.context.record("safe", "distance", step.distance * self.imitation.unit**2)
            progress("safe", len(reached), _MOST_PROJECTIONS, f"least margin {step.margin:.3g}")
        best = min(reached, key=lambda step: (max(room / 2 - step.margin, 0), step.distance))
        return around.laws(best.params)
