"""From a plant and a law to a verdict. Torch is loaded only where there is no proof."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np

from distill.laws.law import Law
from distill.plants.plant import Plant
from distill.verification import linear
from distill.verification.demands import worst_starts
from distill.verification.reach.budget import usual_budget
from distill.verification.reach.reach import reach
from distill.verification.replay import replay
from distill.verification.timescales import usual_steps
from distill.verification.verdicts import Proved, Refuted, Sampled, Unknown, Verdict, actuator_gains

_MOST_REPLAYS = 8
_SHORT_SHARE = 0.2  # of the usual budget
_BONUS_SHARE = 0.1  # for the gains between three that are proved already


def decide(
    plant: Plant, law: Law, tolerance: float, seed: int, device: str, budget: int | None = None
) -> Verdict:
    """Try a proof, and where that neither holds nor finds a failure, a sample."""
    sample = cache(partial(_sampled, plant, law, tolerance, seed, device))
    found = try_proof(plant, law, tolerance, budget, sample)
    if not isinstance(found, Unknown) or found.fails or not plant.constrained:
        return found
    if isinstance(seen := sample(), Refuted):
        return seen
    return type(seen)(**vars(replace(found, reason=f"{found.reason}; {seen.reason}")))


def try_proof(
    plant: Plant,
    law: Law,
    tolerance: float,
    budget: int | None = None,
    sample: Callable[[], Verdict] | None = None,
) -> Verdict:
    """For the whole interval of gains if it can, and else for three.

    A budget of 0 leaves only the exact worst case of a linear plant. Where a short attempt does not
    close, `sample` may find a failure before a long one starts.
    """
    if not plant.constrained:
        return Unknown("no state has a safe bound, so there is nothing to prove")
    total = usual_budget(plant) if budget is None else budget
    exact = _exactly(plant, law, tolerance) if linear.applies_to(plant, law) else None
    if isinstance(exact, Refuted) or (isinstance(exact, Unknown) and exact.fails):
        return exact
    if isinstance(exact, Proved) and not tolerance:
        return replace(exact, interval=True)
    if not total:
        return exact or Unknown("no proof was tried")

    def attempt(steps: float, whole: bool = True, all_or_nothing: bool = False) -> Verdict:
        found = reach(plant, law, gain_intervals(tolerance, whole), int(steps), all_or_nothing)
        return found if isinstance(found, Refuted) else replace(found, interval=whole)

    if isinstance(exact, Proved):
        found = attempt(budget or _BONUS_SHARE * total)
        return exact if isinstance(found, Unknown) else found
    if sample:
        found = attempt(min(total, _SHORT_SHARE * usual_budget(plant)), all_or_nothing=True)
        if not isinstance(found, Unknown) or isinstance(found := sample(), Refuted):
            return found
    doubts = []
    for whole in (True, False)[: 1 + bool(tolerance)]:
        if not isinstance(found := attempt(total, whole), Unknown):
            return found
        doubts.append(found)
        if not (budget or plant.endless or found.came_near(plant)):
            break  # then it was not the gains that stood in the way
    furthest = max(doubts, key=lambda doubt: doubt.covered)
    # Unless saturation stopped it, the exact proof knows best what is wrong.
    return replace(furthest, reason=exact.reason) if exact and not exact.step else furthest


def _sampled(plant: Plant, law: Law, tolerance: float, seed: int, device: str) -> Refuted | Unknown:
    from distill.verification.sampling import Sampler

    sampler = Sampler(plant, actuator_gains(tolerance), np.random.default_rng(seed), device)
    if (sample := sampler.check(law)).passed:
        return Sampled(f"no simulated start failed in {sample.steps:,} steps")
    if not sample.failed.any():
        return Unknown(f"the loop is too slow for {sample.steps:,} steps to tell")
    soonest = np.flatnonzero(sample.failed)[sample.length[sample.failed].argsort(kind="stable")]
    step, starts = int(sample.length[soonest[0]]), sample.starts[soonest[:_MOST_REPLAYS]]
    refuted = replay(plant, law, starts, sample.steps, min(2 * step + 1, sample.steps))
    return refuted or Unknown(f"a simulated start fails at step {step:,}, and cannot be replayed")


def gain_intervals(tolerance: float, whole: bool) -> np.ndarray:
    """[Q, 2]: the one from 1 − tolerance to 1 + tolerance, or three of no width."""
    gains = actuator_gains(tolerance)
    return np.array([[min(gains), max(gains)]] if whole else [[gain, gain] for gain in gains])


def _exactly(plant: Plant, law: Law, tolerance: float) -> Verdict:
    """A linear plant's proof at each gain, and then the worst case that it points at."""
    doubts = linear.doubts_of(plant, law, actuator_gains(tolerance))
    for gain, doubt in doubts.items():
        if doubt.fails or ((doubt.saturates or doubt.between) and doubt.step < usual_steps(plant)):
            steps = doubt.step + 1000
            refuted = replay(plant, law, worst_starts(plant, law, [gain], steps), steps, steps)
            if refuted or doubt.fails:
                return refuted or doubt
    return next(iter(doubts.values()), Proved())
