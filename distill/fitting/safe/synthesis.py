"""Goal `safe`: counterexample-guided synthesis of the closest law that keeps a loop safe.

Solve on a set of scenarios, and verify. Add what failed. On `Unknown` widen the slack, since an
enclosure is wider than the trajectories in it. After Solar-Lezama et al., "Combinatorial sketching
for finite programs" (2006).
"""

import math
from dataclasses import replace

import numpy as np

from distill.core.devices import breadth
from distill.core.settings import FitSettings
from distill.fitting.context import Context
from distill.fitting.data import Found
from distill.fitting.match.imitation import Imitation
from distill.fitting.plans import plant_work
from distill.fitting.safe.closed_form import MAX_STATES, ClosedForm
from distill.fitting.safe.constraints import Constraints
from distill.fitting.safe.program import NEGLIGIBLE, Program
from distill.laws.law import Law
from distill.loops.closed_loop import ClosedLoop
from distill.loops.scenarios import Scenarios
from distill.plants.plant import Plant
from distill.verification.falsifier import Trial, falsify, rollouts_for
from distill.verification.minimiser import lowest
from distill.verification.reach.budget import usual_budget
from distill.verification.timescales import usual_steps
from distill.verification.verdicts import Proved, Refuted, Unknown, Verdict, safety_of
from distill.verification.verify import attempt, verify

_ROUNDS = 24
_FIRST_SLACK, _WIDENING, _MOST_SLACK = 0.004, 4, 0.8  # of a margin, where 1 is far from failing
_FAILURES_TO_LEARN = 3  # candidates, after which each that fails doubles the slack
_TRIES_TO_SETTLE = 1  # searches in a row, for a law that brings the loop to rest
_SIGMAS = (0.05, 0.5, 5.0)  # a search that finds no law starts again, with wider steps
_ADDED = 16  # scenarios in each round, or one for each coefficient
# A first try at a proof gets a share of the usual budget that grows with the law's least margin.
_LEAST_SHARE, _SHARE_PER_MARGIN = 0.08, 6
_EFFORT_IS_WORTH = 1.02  # a law that is this much closer than the next gets the whole budget
_PROOF_IS_WORTH = 1.3  # a law with no proof must be this much closer to be preferred


def price(found: Found, imitation: Imitation) -> float:
    """Its distance, with what it lacks in safety added. Less is better."""
    distance = imitation.loss(found.law) + NEGLIGIBLE * imitation.unit**2
    return distance * {"proved": 1.0, "sampled": _PROOF_IS_WORTH}.get(found.safety, math.inf)


def closest_safe(
    plant: Plant,
    settings: FitSettings,
    context: Context,
    imitation: Imitation,
    closest: Law,
    known: Law | None,
) -> Found:
    """`closest` ignores safety. The result is no worse than a `known` law, where it starts."""
    work = plant_work(settings, plant, 4 * _ADDED * plant.interface.horizon)
    there = imitation.on(context.place(work))
    synthesis = _Synthesis(
        ClosedLoop(plant, closest.numpy(), settings.margin), there, settings, context
    )
    found = synthesis.run(
        *(law.beside(there.moments.mean) for law in (closest, closest if known is None else known))
    )
    context.kernel_steps += synthesis.rollouts.steps_taken
    found = found._replace(law=found.law.beside(imitation.moments.mean))
    if known is not None and price(found, imitation) > price(Found(known, "proved"), imitation):
        found = min(
            found, _found(known, synthesis.verified(known)), key=lambda each: price(each, imitation)
        )
    return found


def _found(law: Law, verdict: Verdict) -> Found:
    return Found(law, safety_of(verdict), verdict)


class _Synthesis:
    def __init__(
        self, loop: ClosedLoop, imitation: Imitation, settings: FitSettings, context: Context
    ) -> None:
        self._loop, self._imitation = loop, imitation
        self._settings, self._context = settings, context
        self.rollouts, plant = rollouts_for(loop, imitation.free.device), loop.plant
        self._scenarios: Scenarios | None = None
        self._steps, self._slack = max(plant.interface.horizon, plant.steps_to_prove), _FIRST_SLACK
        # The closed form is exact for a linear plant. Others get it once rollouts prove too short.
        self._may_look_ahead = plant.endless and loop.moving <= MAX_STATES
        self._looks_ahead = plant.linear
        self._failures = self._restless = 0
        self._verdicts: dict[Law, Verdict] = {}
        self._least: np.ndarray | None = None  # the last solution's margins on the scenarios

    def run(self, law: Law, start: Law) -> Found:
        """`law` is the first candidate, and the first search is from `start`."""
        sampled: list[Law] = []  # those in which no failure was found, with ever more slack
        for _ in range(_ROUNDS):
            law = self._rounded(law)
            found = self._examine(law)
            if isinstance(found, Proved):
                return _found(law, found)
            widens = isinstance(found, Unknown) and found.sampled
            if widens:
                sampled.append(law)
            if widens and not self._widen(found):
                candidate, feasible = law, False
            else:
                candidate, feasible = self._solve(start if self._least is None else law)
            worth_the_effort = widens and self._dearer(candidate, law, _EFFORT_IS_WORTH)
            if worth_the_effort and isinstance(verdict := self.verified(law), Proved):
                return _found(law, verdict)
            if not feasible or (sampled and self._dearer(candidate, sampled[0], _PROOF_IS_WORTH)):
                if not sampled:
                    return _found(candidate, self.verified(candidate))
                if (best := self._best_of(sampled)).safety != "unsafe":
                    return best
                sampled.clear()
                candidate, _ = self._solve(best.law)
            law = candidate
        return self._best_of(sampled or [law])

    def _examine(self, law: Law) -> Verdict | Trial:
        """Add what fails, or comes much nearer to that than the search saw. Or else try a proof."""
        loop, rng = self._loop.under(law.numpy()), self._context.rng
        trial = falsify(loop, self.rollouts, rng, self._scenarios, self._steps)
        self._add(trial)
        if self._least is not None:
            seen = self._least[: trial.margins.shape[1]].clip(max=self._slack)
            if (trial.margins.min(0) < seen / 2).any():
                return trial
        if trial.failed.any():
            return trial

        def search(suspects: Scenarios | None) -> Trial | Unknown:
            trial = falsify(loop, self.rollouts, rng, suspects)
            return Unknown("", sampled=True) if trial.passed else trial

        room = trial.margins.min(initial=math.inf if self._least is None else self._least.min())
        share = max(_SHARE_PER_MARGIN * room, _LEAST_SHARE)
        found: Verdict | Trial
        if share < 0.5:
            found = attempt(loop, int(share * usual_budget(loop)), search)
        elif isinstance(found := self.verified(law), Unknown) and not found.sampled:
            found = search(None)
        if isinstance(found, Refuted | Trial):
            self._add(found)
        return found

    def _add(self, found: Trial | Refuted) -> None:
        if isinstance(found, Refuted):
            new, late = Scenarios.of([found.scenario]), float(found.violation.step)
            steps = found.violation.step + 1
            unseen = not self.rollouts.once(self._candidate[None], new, steps).failed.any()
        else:
            count = breadth(self.rollouts.device) * max(_ADDED, self._loop.law.parameters.size)
            soonest = found.fails_at.argsort(kind="stable")[: min(found.failed.sum(), count // 4)]
            new = found.scenarios[np.union1d(soonest, lowest(found.margins, count))]
            late = (
                found.fails_at[soonest].max(initial=0)
                if found.failed.any() or found.steps <= self._steps
                else math.inf
            )
            unseen = bool(found.failed.any() and (found.margins >= 0).all())
        failed = isinstance(found, Refuted) or found.failed.any()
        self._failures += bool(failed and late <= self._steps)
        # It fails between the kernel's substeps, or keeps failing between the scenarios.
        if unseen or (failed and self._failures > _FAILURES_TO_LEARN):
            self._slack = min(2 * self._slack, _MOST_SLACK)
        self._scenarios = (self._scenarios + new).distinct() if self._scenarios else new
        if late > self._steps:
            self._looks_ahead = True
            usual = usual_steps(self._loop.plant)
            self._steps = (
                int(2 * late) if 2 * late <= usual else self._steps if late > usual else usual
            )

    def _widen(self, found: Verdict | Trial) -> bool:
        """False where more slack is unlikely to let a proof close."""
        assert isinstance(found, Unknown)
        plant = self._loop.plant
        came_near = plant.endless or found.pieces or 2 * found.covered >= plant.last_step
        self._restless = self._restless + 1 if found.restless else 0
        if not came_near or self._slack >= _MOST_SLACK or self._restless > _TRIES_TO_SETTLE:
            return False
        if self._least is not None:
            self._slack = min(_WIDENING * self._slack, _MOST_SLACK)
        self._looks_ahead = True
        return True

    def _solve(self, start: Law) -> tuple[Law, bool]:
        """States that the teacher barely excites keep its slope, unless no such law is safe."""
        imitation, plant = self._imitation, self._loop.plant
        assert self._scenarios is not None
        long_run = None
        if self._looks_ahead and self._may_look_ahead:
            long_run = ClosedForm(self._loop.under(start.numpy()), self.rollouts.device)
        constraints = Constraints(self.rollouts, self._scenarios, self._steps, long_run)
        program = Program(
            plant,
            imitation,
            self._settings,
            self._context,
            imitation.searched,
            constraints,
            self._slack,
        )
        for sigma in _SIGMAS:
            law, feasible = program.solve(start, sigma)
            if feasible:
                break
            program = replace(program, free=imitation.free)
        if long_run and not feasible:  # it may be safe only by saturating, or never rest
            self._may_look_ahead = False
            return self._solve(start)
        self._least = constraints.standing(law[None])[1][0].cpu().numpy()
        return law, feasible

    def _rounded(self, law: Law) -> Law:
        """To coefficients that an export in float32 keeps, if that is as close."""
        imitation, rounded = self._imitation, self._imitation.rounded(law).beside(law.parameters)
        near = imitation.loss(rounded) <= 1.001 * imitation.loss(law) + 1e-12 * imitation.unit**2
        self._candidate = rounded if near else law
        return self._candidate

    def _dearer(self, law: Law, other: Law, factor: float) -> bool:
        prices = [price(Found(each, "proved"), self._imitation) for each in (law, other)]
        return prices[0] > factor * prices[1]

    def verified(self, law: Law) -> Verdict:
        """As `certify` would find it."""
        if law not in self._verdicts:
            loop = self._loop.under(law.numpy())
            self._verdicts[law] = verify(loop, device=str(self.rollouts.device))
        return self._verdicts[law]

    def _best_of(self, sampled: list[Law]) -> Found:
        """The one with the most slack if the whole budget proves it, or else the closest."""
        for law in dict.fromkeys([sampled[-1], sampled[0]]):
            if isinstance(verdict := self.verified(law), Proved):
                break
        if isinstance(verdict, Refuted):
            self._candidate = law
            self._add(verdict)
        return _found(law, verdict)
