"""From a law that is safe in simulation to one that reachability can prove."""

from dataclasses import replace

from distill.fitting.data import Found
from distill.fitting.safe.constrained import Constrained
from distill.fitting.safe.simulated import SimulatedSearch
from distill.laws.law import Law
from distill.verification.deciding import gain_intervals
from distill.verification.reach.budget import usual_budget
from distill.verification.reach.reach import reach
from distill.verification.verdicts import Proved, Refuted, Unknown, Verdict

PROOF_IS_WORTH = 1.1  # a controller with no proof must be this much closer to be preferred
_OF_SAFETY = 0.2  # room for a proof may also cost this share of what safety itself did
_SHARE = 0.25  # of the usual budget, for each attempt
# Where a proof comes near: the margins to ask for in turn, and the share for their three gains.
_ROOMS = ((0.05, _SHARE), (0.4, 1.0), (0.55, 1.0))
_MOST_FAILURES = 3


class Prover:
    """An enclosure is wider than its trajectories, so the closest safe law may be beyond proof.

    A proved law has coefficients that float32 holds exactly, so an export keeps its proof.
    """

    def __init__(self, search: Constrained, simulated: SimulatedSearch) -> None:
        self._plant, self._simulated = search.plant, simulated
        self._loss, self._tolerance = search.imitation.loss, search.settings.margin
        self._rounded = search.imitation.rounded

    def run(self, law: Law, unconstrained: Law, at_most: float) -> Found:
        """The result's loss is within `at_most`, unless `law` turns out to fail after all."""
        for _ in range(_MOST_FAILURES):
            if not isinstance(verdict := self._prove(law), Refuted):
                price = _OF_SAFETY * max(self._loss(law) - self._loss(unconstrained), 0)
                limit = min(PROOF_IS_WORTH * self._loss(law) + price, at_most)
                return self._with_room(law, verdict, limit)
            self._simulated.sampler.remember(verdict)
            if (found := self._simulated.run(law)).safety == "unsafe":
                return found
            law = found.law
        return Found(law, "unsafe")

    def _with_room(self, law: Law, verdict: Verdict, at_most: float) -> Found:
        closest, tried = law, _SHARE
        for room, share in _ROOMS:
            if not (isinstance(verdict, Unknown) and verdict.came_near(self._plant)):
                break
            roomier = self._simulated.run(law, room)
            if (
                roomier.law is law
                or roomier.safety == "unsafe"
                or self._loss(roomier.law) > at_most
            ):
                if tried < 1:  # more work may do in place of more room
                    verdict = self._prove_doubtful(law, 1.0)
                break
            law, verdict, tried = roomier.law, self._prove_doubtful(roomier.law, share), share
        if isinstance(verdict, Proved):
            return Found(self._rounded(law).map(law.parameters.new_tensor), "proved", verdict)
        if isinstance(verdict, Refuted):
            self._simulated.sampler.remember(verdict)
            if not self._simulated.sample(closest).passed:
                return self._simulated.run(closest)
        return Found(closest, "sampled")

    def _prove(self, law: Law) -> Verdict:
        verdict = self._attempt(law, whole=True)
        if not (self._tolerance and isinstance(verdict, Unknown)):
            return verdict
        hopeful = self._plant.endless or verdict.came_near(self._plant)
        return self._attempt(law, whole=False) if hopeful else verdict

    def _prove_doubtful(self, law: Law, share: float) -> Verdict:
        """Three gains are easier than the interval, so those come first."""
        three = self._attempt(law, whole=not self._tolerance, share=share)
        if not (self._tolerance and isinstance(three, Proved)):
            return three
        whole = self._attempt(law, whole=True)
        return three if isinstance(whole, Unknown) else whole

    def _attempt(self, law: Law, whole: bool, share: float = _SHARE) -> Verdict:
        gains, budget = gain_intervals(self._tolerance, whole), share * usual_budget(self._plant)
        verdict = reach(self._plant, self._rounded(law), gains, int(budget), all_or_nothing=True)
        return replace(verdict, interval=whole) if isinstance(verdict, Proved) else verdict
