"""The least distance to the teacher under some constraints, by antithetic ES and by SQP."""

from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from distill.core.devices import breadth
from distill.core.progress import progress
from distill.core.settings import FitSettings, SearchSettings
from distill.evaluation.figures import Figure
from distill.fitting.context import Context
from distill.fitting.match.imitation import Imitation
from distill.fitting.match.whitening import Chart
from distill.fitting.plans import for_plant
from distill.fitting.safe.constraints import Constraints
from distill.fitting.safe.lqr import lqr_corrections
from distill.fitting.safe.sqp import sqp_steps
from distill.laws.law import Law
from distill.optimizers.optimizer import Objective
from distill.plants.plant import Plant

LARGE = 32  # coefficients, beyond which ranking alone is slow
_MOST_SQP_STEPS, _POLISH_WORK, _POLISH_SIGMA = 60, 1e10, 1e-3
_BLENDS = 64  # of the imitation and its best correction, that a first step may start from
_IDLE = 2  # times the slack. With that in every margin, a law is not yet the closest.
_STEADIER_TRIES = 3
_HOPELESS = 10.0  # a shortfall in a margin
NEGLIGIBLE = 1e-4  # a distance, as a share of the mean square of the teacher's actions


@dataclass(frozen=True)
class Program:
    """Each margin should be at least `slack`. To get that for one, the distance may double."""

    plant: Plant
    imitation: Imitation
    settings: FitSettings
    context: Context
    free: Tensor  # the columns [n + 1] that may change
    constraints: Constraints
    slack: float
    most_work: float | None = None  # of a search by ranks

    def solve(self, start: Law, sigma: float, near: bool) -> tuple[Law, bool]:
        """The best law found, and whether it meets the constraints.

        A start that solved much the same program is `near`: slopes lead the rest of the way.
        """
        chosen = any(getattr(self.settings, key) != default for key, default in SearchSettings())
        size, most = start.regions * start.actions.size * int(self.free.sum()), self.most_work
        if (
            size > LARGE or near or start.memory
        ) and not chosen:  # a user's choice of optimiser is kept to
            start = self._by_sqp(self._best_start(start))
            if not self._meets(start):  # ranking gets past a kink at which slopes are stuck
                start = self._by_sqp(self._by_ranks(start, sigma, _POLISH_WORK))
            stalled = size <= LARGE and not start.memory and self._meets(start, _IDLE * self.slack)
            if self._meets(start, self.slack / 2) and not stalled:
                return self._steadied(start), True
            if self._meets(start) and not stalled:
                sigma, most = _POLISH_SIGMA, _POLISH_WORK
        law = self._by_ranks(start, sigma, most)
        return (self._steadied(law), True) if self._meets(law) else (law, False)

    def _meets(self, law: Law, slack: Tensor | float = 0.0) -> bool:
        return bool((self.constraints.standing(law[None])[1] >= slack).all())

    def _around(self, start: Law) -> tuple[Chart, Objective]:
        """A little of the safe box is mixed into the coordinates: safety may need a direction that
        the teacher's states never excite."""
        safe, seen = self.plant.safe, self.plant.sensed
        box = safe.unit * safe.bounded
        box = np.abs(seen.slopes[:, : len(box)]) @ box if seen else box
        return self.imitation.regularised(
            start, start.parameters.new_tensor(box), self.free, self.context
        )

    def _rank(self, laws: Law, distance: Tensor) -> Tensor:
        """Below 1 for the laws that meet the constraints, by distance. The rest come after."""
        violation, least = self.constraints.standing(laws)
        lacking = (1 - least / self.slack).clamp(0, 1).sum(1)
        priced = distance + lacking * (distance + NEGLIGIBLE)
        priced = priced / (1 + priced)
        return priced.where((least >= 0).all(1), 1 + violation + 1e-6 * priced)

    def _by_ranks(self, start: Law, sigma: float, most_work: float | None) -> Law:
        around, distance = self._around(start)
        plan = for_plant(self.settings, around.size, sigma, breadth(self.free.device))._replace(
            tolerance=1e-3
        )
        if most_work is not None:
            each = plan.optimizer.population * self.constraints.work
            plan = plan._replace(iterations=int(min(most_work / each, plan.patience or 0)))

        def describe(loss: float) -> tuple[Figure, float]:
            if loss < 1:
                return "distance", loss / (1 - loss) * self.imitation.unit**2
            return "violation", loss - 1

        def objective(params: Tensor) -> Tensor:
            return self._rank(around.laws(params), distance(params))

        if not (around.size and plan.iterations):
            return start
        *_, last = self.context.descend("safe", plan, objective, around.zero(), describe)
        return around.laws(last.best)

    def _best_start(self, law: Law) -> Law:
        """The margins of an unstable loop have no useful slopes."""
        if not self.free.all() or self._meets(law, -_HOPELESS):
            return law
        laws = [law, *map(self.imitation.consistent, lqr_corrections(self.plant, law.numpy()))]
        # The firmer the correction, and the further along the way, the greater the distance.
        batch = replace(law, parameters=torch.stack([each.parameters for each in laws]))
        best = laws[int(self._rank(batch, law.parameters.new_tensor(range(len(laws)))).argmin())]
        shares = law.parameters.new_tensor(np.linspace(1, 0, _BLENDS, endpoint=False))
        blends = self.imitation.blends(law, best, shares.tolist())
        return blends[int(self._rank(blends, shares**2).argmin())]

    def _by_sqp(self, start: Law) -> Law:
        around, distance = self._around(start)
        steps = sqp_steps(
            distance,
            lambda params, rows: self.constraints.margins(around.laws(params), rows),
            around.zero(),
            self.slack,
        )
        reached = [around.zero()]
        for step in islice(steps, _MOST_SQP_STEPS):
            reached.append(step.params)
            if step.margin < 0:
                self.context.record("safe", "violation", -step.margin)
            else:
                self.context.record("safe", "distance", step.distance * self.imitation.unit**2)
            progress("safe", len(reached) - 1, _MOST_SQP_STEPS, f"least margin {step.margin:.3g}")
        params = torch.stack(reached)
        return around.laws(reached[int(self._rank(around.laws(params), distance(params)).argmin())])

    def _steadied(self, law: Law) -> Law:
        """Take back the fragile gains that the search made, as far as most of the slack stays."""
        if not (self.imitation.anchor and self.imitation.anchor.is_fragile(law)):
            return law
        kept = self.constraints.standing(law[None])[1].clamp(max=self.slack) / 2
        steadier = islice(self.imitation.steadier_nearby(law), _STEADIER_TRIES)
        return next((other for other in steadier if self._meets(other, kept)), law)
