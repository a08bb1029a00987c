"""Looking for a start that fails, on the fused kernels."""

import numpy as np
import torch

from distill.core.devices import resolve_device
from distill.core.progress import progress
from distill.laws.law import Law
from distill.plants.plant import Plant
from distill.sim.kernels.rollouts import Rollouts
from distill.verification.sampling import demanding_starts, replay, sampled_steps
from distill.verification.verdicts import Refuted

_MOST_REPLAYS = 8


def find_counterexample(
    plant: Plant, law: Law, gains: list[float], seed: int, device: str
) -> Refuted | None:
    """The start that fails soonest. Only a failure that replays counts."""
    progress("looking for a start that fails")
    starts, steps = (
        demanding_starts(plant, gains, np.random.default_rng(seed)),
        sampled_steps(plant),
    )
    outcome = Rollouts(plant, resolve_device(device), torch.float64).once(law[None], starts, steps)
    lengths = outcome.length.where(outcome.left, torch.inf)[0].cpu().numpy()
    failing = np.argsort(lengths, kind="stable")[: np.isfinite(lengths).sum()]
    for index in failing[:_MOST_REPLAYS]:
        if refuted := replay(plant, law, starts.pick(np.array([index])), steps):
            return refuted
    return None
