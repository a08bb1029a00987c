"""From a plant and a law to a verdict. Torch is loaded only where there is no proof."""

import numpy as np

from distill.laws.law import Law
from distill.plants.plant import Plant
from distill.verification.demands import worst_starts
from distill.verification.proof import prove
from distill.verification.replay import replay
from distill.verification.timescales import usual_steps
from distill.verification.verdicts import Proved, Sampled, Unknown, Verdict

_MOST_REPLAYS = 8


def decide(plant: Plant, law: Law, gains: list[float], seed: int, device: str) -> Verdict:
    """Try a proof at each gain, then the worst case that it points at, and then a sample."""
    doubts = doubts_of(plant, law, gains)
    if not doubts:
        return Proved()
    reason = next(iter(doubts.values())).reason
    if not plant.constrained:
        return Unknown(reason)
    for gain, doubt in doubts.items():
        if doubt.fails or ((doubt.saturates or doubt.between) and doubt.step < usual_steps(plant)):
            steps = doubt.step + 1000
            refuted = replay(plant, law, worst_starts(plant, law, [gain], steps), steps, steps)
            if refuted or doubt.fails:
                return refuted or doubt

    from distill.verification.sampling import Sampler

    sample = Sampler(plant, list(doubts), np.random.default_rng(seed), device).check(law)
    if sample.passed:
        return Sampled(f"{reason}; no simulated start failed in {sample.steps:,} steps")
    if not sample.failed.any():
        return Unknown(f"{reason}; the loop is too slow for {sample.steps:,} steps to tell")
    soonest = np.flatnonzero(sample.failed)[sample.length[sample.failed].argsort(kind="stable")]
    step = int(sample.length[soonest[0]])
    refuted = replay(plant, law, sample.starts[soonest[:_MOST_REPLAYS]], sample.steps, 2 * step)
    return refuted or Unknown(f"a simulated start fails at step {step:,}, and cannot be replayed")


def doubts_of(plant: Plant, law: Law, gains: list[float]) -> dict[float, Unknown]:
    attempts = {gain: prove(plant, law, gain) for gain in gains}
    return {gain: found for gain, found in attempts.items() if isinstance(found, Unknown)}
