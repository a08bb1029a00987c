"""From a law that is safe in simulation to one that reachability can prove."""

from dataclasses import replace

from distill.fitting.data import Found
from distill.fitting.safe.constrained import Constrained
from distill.fitting.safe.simulated import SimulatedSearch
from distill.verification.deciding import gain_intervals
from distill.verification.reach.budget import usual_budget
from distill.verification.reach.reach import reach
from distill.verification.verdicts import Proved, Refuted, Verdict

PROOF_IS_WORTH = 1.1  # a controller with no proof must be this much closer to be preferred
_ROOMS = (0.02, 0.06, 0.18)  # margins to ask for in turn, where a proof does not close
_SHARE = 0.1  # of the usual budget, for each attempt
_MOST_FAILURES = 3


def provable(
    sampled: Found, search: Constrained, simulated: SimulatedSearch, at_most: float
) -> Found:
    """An enclosure is wider than its trajectories, so the closest safe law may be beyond proof.

    The result's loss is within `at_most`, unless the proof finds that `sampled` really fails.
    A proved law has coefficients that float32 holds exactly, so an export keeps its proof.
    """
    plant, loss, tolerance = search.plant, search.imitation.loss, search.settings.margin
    law, best, rooms, failures = sampled.law, sampled, iter(_ROOMS), 0

    def attempt(whole: bool) -> Verdict:
        gains, budget = gain_intervals(tolerance, whole), int(_SHARE * usual_budget(plant))
        verdict = reach(plant, law.rounded(), gains, budget, all_or_nothing=True)
        return replace(verdict, interval=whole) if isinstance(verdict, Proved) else verdict

    while True:
        verdict = attempt(whole=True)
        if tolerance and best.proof is None and not isinstance(verdict, Proved | Refuted):
            verdict = attempt(whole=False)
        if isinstance(verdict, Proved):
            best = Found(law.rounded().map(law.parameters.new_tensor), "proved", verdict)
            if verdict.interval:
                return best
        if isinstance(verdict, Refuted):
            simulated.sampler.remember(verdict)
            if law is sampled.law:
                failures += 1
                best = sampled = (
                    simulated.run(law) if failures <= _MOST_FAILURES else Found(law, "unsafe")
                )
                if sampled.safety == "unsafe":
                    return sampled
                law = sampled.law
                continue
        if (room := next(rooms, None)) is None:
            return best
        roomier = simulated.run(law, room)
        if (
            roomier.safety == "unsafe"
            or roomier.law is law
            or loss(roomier.law) > min(PROOF_IS_WORTH * loss(sampled.law), at_most)
        ):
            return best
        law = roomier.law
