"""Goal `safe`: counterexample-guided synthesis of the closest law that keeps a loop safe.

Solve on a set of scenarios, and verify. Add what failed. On `Unknown` widen the slack, since an
enclosure is wider than the trajectories in it. After Solar-Lezama et al., "Combinatorial sketching
for finite programs" (2006).
"""

import math
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch

from distill.core.devices import breadth
from distill.core.settings import FitSettings
from distill.fitting.context import Context
from distill.fitting.data import Found
from distill.fitting.match.imitation import Imitation
from distill.fitting.memory.distance import SHARES, FilteredImitation
from distill.fitting.plans import plant_work
from distill.fitting.safe.closed_form import MAX_STATES, ClosedForm
from distill.fitting.safe.constraints import Constraints
from distill.fitting.safe.lqr import lqr_corrections
from distill.fitting.safe.own_episodes import WEIGHTS, OwnEpisodes
from distill.fitting.safe.program import LARGE, NEGLIGIBLE, Program
from distill.laws.law import Law
from distill.loops.closed_loop import ClosedLoop
from distill.loops.scenarios import Scenarios
from distill.plants.plant import Plant
from distill.sim.kernels.rollout import watched_clauses
from distill.sim.kernels.rollouts import runs_well
from distill.verification.falsifier import falsify, rollouts_for
from distill.verification.minimiser import lowest
from distill.verification.reach.budget import usual_budget
from distill.verification.timescales import usual_steps
from distill.verification.verdicts import Proved, Refuted, Unknown, Verdict, safety_of
from distill.verification.verify import attempt, verify

_ROUNDS = 24  # searches, in all
_SLACKS = (0.004, 0.02, 0.07, 0.25, 0.8)  # of a margin, where 1 is far from failing
# The enclosures of a loop with memory are wide, and too slow to try at many slacks.
_WITH_MEMORY, _FOR_THE_BOX = (0.07, 0.35), 0.05
# After so many candidates, each that fails doubles a slack that is below this. A large law gets
# only the first: it goes on failing for want of scenarios, and slack would cost it dearly.
_DOUBLING = (3, 0.02), (7, 0.2)
_SIGMAS = (0.05, 0.5, 5.0)  # a search that finds no law starts again, with wider steps
_ADDED = 16  # scenarios in each round, or one for each coefficient
_QUICK_SHARE, _PATIENT_SHARE = 0.04, 0.3  # of the usual budget
_AMPLE = 0.08  # a margin with which a law gets the whole budget at once
# Cheap slack costs shares of the distance, and of what safety adds to that.
_OF_THE_DISTANCE, _OF_THE_PRICE = 0.02, 0.12
_PROOF_IS_WORTH = 1.3  # a law with no proof must be this much closer to be preferred
_ANOTHER_IS_WORTH = 3  # the same, where the only proof is at another local optimum
_BRIEF_WORK = 1e10  # operations in a search that is only asked whether there is a law
_SETTLED = 0.1  # of the least distance: a law that is within this needs no more of its episodes
_NEARLY = 2.0  # a shortfall in a margin
_BLENDS = 8  # of a law and one with more slack


def price(found: Found, imitation: Imitation) -> float:
    """Its distance, with what it lacks in safety added. Less is better."""
    distance = imitation.distance(found.law) + NEGLIGIBLE * imitation.unit**2
    return distance * {"proved": 1.0, "sampled": _PROOF_IS_WORTH}.get(found.safety, math.inf)


def closest_safe(
    plant: Plant,
    settings: FitSettings,
    context: Context,
    imitation: Imitation,
    closest: Law,
    known: Law | None,
    own_episodes: OwnEpisodes | None,
) -> Found:
    """`closest` ignores safety. The result is no worse than a `known` law, where it starts."""
    synthesis = Synthesis(
        ClosedLoop(plant, closest.numpy(), settings.margin), imitation, settings, context
    )
    found = synthesis.run(closest, closest if known is None else known, own_episodes)
    context.kernel_steps += synthesis.rollouts.steps_taken
    found = found._replace(law=found.law.beside(imitation.moments.mean))
    if known is not None and price(found, imitation) > price(Found(known, "proved"), imitation):
        found = min(
            found, _found(known, synthesis.verified(known)), key=lambda each: price(each, imitation)
        )
    return found


def brief_search(
    imitation: Imitation, settings: FitSettings, context: Context, loop: ClosedLoop
) -> Law | None:
    """From the loop's own law, for one that seems safe."""
    synthesis = Synthesis(loop, imitation, settings, context, _BRIEF_WORK)
    found = synthesis.any_survivor(loop.law)
    context.kernel_steps += synthesis.rollouts.steps_taken
    return None if found is None else found.numpy()


def _found(law: Law, verdict: Verdict) -> Found:
    return Found(law, safety_of(verdict), verdict)


class Synthesis:
    def __init__(
        self,
        loop: ClosedLoop,
        imitation: Imitation,
        settings: FitSettings,
        context: Context,
        most_work: float | None = None,
    ) -> None:
        """`most_work` is that of one search."""
        self._most_work = most_work
        self._loop, self._settings, self._context, plant = loop, settings, context, loop.plant
        work = plant_work(settings, plant, 4 * _ADDED * plant.interface.horizon)
        device = context.place(work, partial(runs_well, loop, torch.float64, "margins"))
        self.rollouts = rollouts_for(loop, device)
        self._aim_at(imitation.on(device))
        self._scenarios: Scenarios | None = None
        self._steps = max(plant.interface.horizon, plant.steps_to_prove)
        self._slacks = _WITH_MEMORY if loop.law.memory else _SLACKS
        self._slack, self._most_slack = self._slacks[0], self._slacks[-1]
        # The closed form is exact for a linear plant, and has the worst that a rig's noise can do.
        # Others get it once rollouts prove too short.
        self._may_look_ahead = plant.endless and loop.moving <= MAX_STATES
        self._looks_ahead = plant.linear or plant.is_rig
        self._failures = self._searches = 0
        self._room = 0.0  # the least margin of the last candidate
        # The largest share of the budget that is too little for any proof.
        self._starved_at = _PATIENT_SHARE if loop.law.memory else 0.0
        self._verdicts: dict[Law, Verdict] = {}
        self._least: np.ndarray | None = None  # the last solution's margins on the scenarios

    def _aim_at(self, imitation: Imitation) -> None:
        self._imitation = imitation
        self._price = cache(lambda law: price(Found(law, "proved"), imitation))

    def run(self, imitated: Law, start: Law, own_episodes: OwnEpisodes | None) -> Found:
        """`imitated` is the first candidate, and the first search is from `start`."""
        imitated, start = (law.beside(self._imitation.moments.mean) for law in (imitated, start))
        closest = self._rounded(imitated)
        feasible = self._survives(closest)
        if not feasible:
            if isinstance(imitation := self._imitation, FilteredImitation):
                self._aim_at(imitation.near(start := self._nearly_safe(start)))
            closest, feasible = self._survivor(start)
        if feasible and isinstance(self._imitation, FilteredImitation):
            closest, feasible = self._by_gauss_newton(self._imitation, closest)
        elif feasible and own_episodes:
            closest, feasible = self._along(own_episodes, closest)
        untold = 0  # laws that neither failed nor could be run for long enough
        while feasible:
            slack = self._slack
            law, verdict = self._with_proof(closest, self._price(imitated))
            if self._may_do_better_elsewhere(verdict):
                law, verdict = self._from_scratch(imitated, law) or (law, verdict)
            untold += isinstance(verdict, Unknown)
            if safety_of(verdict) != "unsafe" or self._searches >= _ROUNDS or untold > 2:
                return _found(law, self.verified(law) if isinstance(verdict, Refuted) else verdict)
            self._slack, self._looks_ahead = slack, self._looks_ahead or bool(untold)
            if isinstance(verdict, Refuted):
                self._add_counterexample(law, verdict)
            closest, feasible = self._survivor(closest)
        return _found(closest, self.verified(closest))

    def any_survivor(self, start: Law) -> Law | None:
        """A law that no scenario is seen to break."""
        if self._survives(start := start.beside(self._imitation.moments.mean)):
            return start
        law, feasible = self._survivor(start)
        return law if feasible and self._searches < _ROUNDS else None

    def _along(self, own_episodes: OwnEpisodes, law: Law) -> tuple[Law, bool]:
        """From a law that survives: as `_survivor`, with the distance where the law itself goes."""
        given = law
        for weight in WEIGHTS:
            self._aim_at(imitation := own_episodes.imitation(law, self._imitation, weight))
            self._searches = self._failures = 0
            plain = None if law.switches else imitation.least_squares(law)
            if plain is not None and self._price(law) <= (1 + _SETTLED) * self._price(plain):
                break
            law = self._rounded(self._solve(law)[0])
        return (law, True) if law is given or self._survives(law) else self._survivor(law)

    def _nearly_safe(self, law: Law) -> Law:
        """The gentlest correction that is: the episodes of a law that fails badly tell little.
        A search on the teacher's is the last resort: it strays in gains that those leave free."""
        imitation, standing = self._imitation, self._constraints(law).standing
        firmer = lqr_corrections(self._loop.plant, law.numpy()) if imitation.free.all() else ()
        for other in map(imitation.consistent, firmer):
            if (standing(other[None])[1] >= -_NEARLY).all():
                return other
        return self._solve(law)[0]

    def _by_gauss_newton(self, imitation: FilteredImitation, law: Law) -> tuple[Law, bool]:
        """The same for a law with memory. Each step keeps to the scenarios so far."""

        def steps(here: FilteredImitation) -> Law:
            self._aim_at(here)
            self._searches = self._failures = 0
            constraints, step = self._constraints(here.law), here.least_squares(here.law)
            if not (constraints.standing(step[None])[1] >= self._slack).all():
                step, _ = self._solve(here.law)
            laws = here.blends(here.law, step, SHARES)
            return laws[(constraints.standing(laws)[1] >= 0).all(1)]

        self._aim_at(imitation := imitation.descended(law, steps, self._context))
        law = self._rounded(imitation.law)
        self._least = self._constraints(law).standing(law[None])[1][0].cpu().numpy()
        return (law, True) if self._survives(law) else self._survivor(law)

    def _with_proof(self, closest: Law, ignoring_safety: float) -> tuple[Law, Verdict]:
        """Widen the slack with a quick try at each step. Try harder where it stops being cheap,
        and where a proof stops being worth it. Failing all that, fall back on the `closest`."""
        least, law, wider = self._price(closest), closest, closest
        cheap = least + _OF_THE_DISTANCE * least + _OF_THE_PRICE * max(least - ignoring_safety, 0)
        verdict = self._attempt(law, 1 if self._room >= _AMPLE else _QUICK_SHARE)
        reached = self._slack
        suspect = isinstance(verdict, Unknown) and verdict.restless
        tries = (cheap, _PATIENT_SHARE), (_PROOF_IS_WORTH * least, 1)
        for limit, share in tries[bool(law.memory) :]:
            while self._price(wider) <= limit and self._may_widen(verdict, law is not closest):
                reached, wider = self._slack, self._widened(law, limit)
                if wider is not law and self._price(wider) <= limit:
                    law, verdict = wider, self._attempt(wider, _QUICK_SHARE)
            if not isinstance(verdict, Unknown):
                return law, verdict
            if suspect and safety_of(self.verified(closest)) == "unsafe":
                return closest, self.verified(closest)  # so its price is no measure
            too_dear = self._price(wider) > limit
            law = self._toward(law, wider, limit)
            self._slack = reached if too_dear else self._slack  # it may suit the next limit
            verdict = self._attempt(law, 1 if law is wider else share)
        if law.memory and safety_of(verdict) == "sampled":
            return law, verdict  # a verdict on the closest would take as long again
        if isinstance(verdict, Unknown) and self._price(law) > (1 + _OF_THE_DISTANCE) * least:
            law = law if verdict.sampled and _is_untold(self.verified(closest)) else closest
        return law, verdict if isinstance(verdict, Proved | Refuted) else self.verified(law)

    def _may_do_better_elsewhere(self, found: Verdict) -> bool:
        """A nonlinear plant has several local optima, and some are far easier to prove. That is
        worth a second search where the proof came near its end."""
        plant = self._loop.plant
        if plant.linear or plant.endless or not (isinstance(found, Unknown) and found.sampled):
            return False
        return 2 * found.covered >= plant.last_step

    def _from_scratch(self, imitated: Law, unproved: Law) -> tuple[Law, Verdict] | None:
        """A proved law from a second search, unless that is too much further from the teacher."""
        self._scenarios = self._least = None
        self._slack, self._searches, self._failures = self._slacks[-2], 0, 0
        self._survives(imitated)
        closest, feasible = self._survivor(imitated)
        limit = _ANOTHER_IS_WORTH * self._price(unproved)
        if not feasible or self._price(closest) > limit:
            return None
        law, verdict = self._with_proof(closest, self._price(imitated))
        return (law, verdict) if isinstance(verdict, Proved) and self._price(law) <= limit else None

    def _may_widen(self, found: Verdict, again: bool) -> bool:
        """Not where the proof got nowhere near the end, or the loop `again` has no rest."""
        if not isinstance(found, Unknown) or (found.restless and again):
            return False
        if found.starved and self._loop.law.memory:  # it had ample room, and the whole budget
            return False
        plant = self._loop.plant
        came_near = plant.endless or found.pieces > 0 or 2 * found.covered >= plant.last_step
        return came_near and self._slack < self._most_slack and self._searches < _ROUNDS

    def _widened(self, law: Law, limit: float) -> Law:
        """With the next slack. It is the law itself where no more is to be had."""
        self._slack = next(
            (each for each in self._slacks if each > 1.5 * self._slack), self._most_slack
        )
        self._looks_ahead = True
        wider, feasible = self._survivor(law, limit)
        if feasible and self._roomiest(self._imitation.blends(law, wider, [0, 1])):
            return wider
        self._slack = self._slack if feasible and self._room >= self._slack else self._most_slack
        return law

    def _survivor(self, law: Law, limit: float = math.inf) -> tuple[Law, bool]:
        """Solve until no scenario is found that the solution fails, or its price passes `limit`.

        With it goes whether it meets the scenarios so far.
        """
        while True:
            law, feasible = self._solve(law)
            law = self._rounded(law)
            too_dear = limit < math.inf and self._price(law) > limit
            if not feasible or self._searches >= _ROUNDS or too_dear or self._survives(law):
                return law, feasible

    def _survives(self, law: Law) -> bool:
        """Whether no scenario fails, or comes much nearer to that than the last search saw."""
        loop = self._loop.under(law.numpy())
        closely = not law.memory  # whose slack is far more than a margin loses between substeps
        trial = falsify(
            loop, self.rollouts, self._context.rng, self._scenarios, self._steps, closely
        )
        foreseen = loop.plant.linear and self._may_look_ahead  # but for saturation
        count = max(_ADDED, 0 if foreseen else law.parameters.numel())
        count *= breadth(self.rollouts.device)
        # The lowest are much alike. Other failures keep a law from fitting those alone.
        failing = self._context.rng.permutation(np.flatnonzero(trial.failed))[:count]
        soonest = trial.fails_at.argsort(kind="stable")[: min(len(failing), count // 4)]
        rows = np.concatenate([soonest, failing, lowest(trial.margins, count)])
        self._add(trial.scenarios[np.unique(rows)])
        self._room = trial.margins.min(
            initial=math.inf if self._least is None else self._least.min()
        )
        if trial.failed.any():
            self._count_failure(unseen=bool((trial.margins >= 0).all()))
            return False
        if self._least is None:
            return True
        seen = self._least[: trial.margins.shape[1]].clip(max=self._slack)
        return bool((trial.margins.min(0) >= seen / self._weights / 2).all())

    def _add(self, new: Scenarios) -> None:
        self._scenarios = (self._scenarios + new).distinct() if self._scenarios else new

    def _add_counterexample(self, law: Law, found: Refuted) -> None:
        """One that fails late lengthens the runs, or else leaves that to the closed form."""
        new, step = Scenarios.of([found.scenario]), found.violation.step
        self._add(new)
        unseen = not self.rollouts.once(law[None], new, step + 1).failed.any()
        if step <= self._steps or unseen:
            self._count_failure(unseen)
        if step > self._steps:
            self._looks_ahead, usual = True, usual_steps(self._loop.plant)
            self._steps = min(2 * step, usual) if step <= usual else self._steps

    def _count_failure(self, unseen: bool) -> None:
        """More slack helps where laws fail between the kernel's substeps, `unseen`, or keep
        failing between the scenarios."""
        self._failures += 1
        doubling = _DOUBLING[:1] if self._loop.law.parameters.size > LARGE else _DOUBLING
        if unseen or any(self._failures > n and self._slack < most for n, most in doubling):
            self._slack = min(2 * self._slack, self._most_slack)

    def _attempt(self, law: Law, share: float) -> Verdict:
        """With that share of the usual budget. Only the whole of it comes with a search."""
        if share == 1 or law in self._verdicts:
            return self.verified(law)
        if share <= self._starved_at:
            return Unknown("no proof was tried")
        loop = self._loop.under(law.numpy())
        verdict = attempt(loop, int(share * usual_budget(loop)))
        if isinstance(verdict, Unknown) and verdict.starved:
            self._starved_at = share
        return verdict

    def _toward(self, law: Law, wider: Law, limit: float) -> Law:
        """The blend of the two with the most slack, of those whose price is within `limit`."""
        here, there = self._price(law), self._price(wider)
        if there <= limit:
            return wider
        # The price is convex, so it stays below its chord.
        shares = np.linspace(0, max(limit - here, 0) / (there - here), _BLENDS + 1)
        blends = self._imitation.blends(law, wider, shares.tolist())
        best = self._roomiest(blends)
        return self._rounded(blends[best]) if best else law

    def _roomiest(self, laws: Law) -> int:
        """Which of a batch has that on the scenarios so far; the first, on a tie."""
        margins = self._constraints(laws[0]).standing(laws)[1].clamp(max=self._slack)
        return int(margins.sum(1).where((margins >= 0).all(1), -1).argmax())

    def _constraints(self, near: Law) -> Constraints:
        assert self._scenarios is not None
        long_run = None
        if self._looks_ahead and self._may_look_ahead:
            # Filters bring slow modes, which the distance hardly sees and a proof must wait for.
            of_decay = self._slack if near.memory and self._loop.plant.lasting else 1
            long_run = ClosedForm(self._loop.under(near.numpy()), self.rollouts.device, of_decay)
        return Constraints(self.rollouts, self._scenarios, self._steps, long_run, self._weights)

    @property
    def _weights(self) -> np.ndarray:
        """By the time that a loop with memory has settled, its enclosure has gathered most of its
        errors. So the slack goes to what must hold then, and not to the safe box."""
        plant = self._loop.plant
        weights = np.ones(1 + len(watched_clauses(plant, "margins")))
        if self._loop.law.memory and plant.lasting:
            weights[: 1 + len(plant.safe.clauses)] = self._slack / _FOR_THE_BOX
        return weights

    def _solve(self, start: Law) -> tuple[Law, bool]:
        """States that the teacher barely excites keep its slope, unless no such law is safe."""
        imitation, constraints = self._imitation, self._constraints(start)
        self._searches += 1
        program = Program(
            self._loop.plant,
            imitation,
            self._settings,
            self._context,
            imitation.searched,
            constraints,
            self._slack,
            self._most_work,
        )
        for sigma in _SIGMAS:
            law, feasible = program.solve(start, sigma, near=self._least is not None)
            if feasible:
                break
            program = replace(program, free=imitation.free)
        if constraints.long_run and not feasible:
            # It may be safe only by saturating, or never come to rest.
            self._may_look_ahead = False
            return self._solve(start)
        self._least = constraints.standing(law[None])[1][0].cpu().numpy()
        return law, feasible

    def _rounded(self, law: Law) -> Law:
        """To coefficients that an export in float32 keeps, if that is as close."""
        imitation, rounded = self._imitation, self._imitation.rounded(law).beside(law.parameters)
        near = imitation.loss(rounded) <= 1.001 * imitation.loss(law) + 1e-12 * imitation.unit**2
        if (
            near and law.memory and self._scenarios
        ):  # the distance does not see its filters' rounding
            standing = self._constraints(law).standing
            before, after = (
                standing(each[None])[1].clamp(max=self._slack) for each in (law, rounded)
            )
            near = bool((after >= before - self._slack / 4).all())
        return rounded if near else law

    def verified(self, law: Law) -> Verdict:
        """As `certify` would find it."""
        if law not in self._verdicts:
            loop = self._loop.under(law.numpy())
            self._verdicts[law] = verify(loop, device=str(self.rollouts.device))
        return self._verdicts[law]


def _is_untold(verdict: Verdict) -> bool:
    return isinstance(verdict, Unknown) and not verdict.sampled
