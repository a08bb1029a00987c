"""The fused clipped objective against the torch version, on the same candidates and states."""

import numpy as np
import torch

from benchmarks.common import best_time
from distill.core.spaces import Actions
from distill.fitting.match.imitation import Imitation
from distill.fitting.match.objectives import ClippedObjective
from distill.fitting.match.whitening import Samples


def compare(n, m, device, candidates, count):
    """(candidate, state) pairs per second, fused and by torch. A third of the actions saturate."""
    rng, actions = np.random.default_rng(0), Actions.box(-np.ones(m), np.ones(m))
    states = rng.normal(size=(count, n))
    targets = actions.clip(states @ rng.normal(0, n**-0.5, (n, m)))
    samples = Samples(*(torch.tensor(part, device=device) for part in (states, targets)))
    imitation = Imitation([samples], actions, np.ones(n + 1, bool))
    around = imitation.coordinates(imitation.least_squares(imitation.zero()))
    params = samples.states.new_tensor(rng.normal(0, 0.1, (candidates, around.size)))
    objective = ClippedObjective([samples], around, imitation.unit)
    rows, by_torch = around.rows(params).float(), objective.kernel
    objective.fuse(rows)
    assert objective.kernel is not by_torch
    kernels = objective.kernel, by_torch
    torch.testing.assert_close(*(k(rows, objective.table) for k in kernels), rtol=1e-4, atol=0)
    rounds = [
        [best_time(lambda k=k: k(rows, objective.table).sum().item(), 3) for k in kernels]
        for _ in range(5)
    ]
    fused, plain = candidates * count / np.min(rounds, axis=0)
    print(f"{n:2} states, {m} actions: fused {fused:.3g} pairs/s, torch {plain:.3g}", flush=True)
    return fused, plain


def run():
    small, large = (compare(n, m, "cpu", 256, 100_000) for n, m in ((4, 1), (17, 6)))
    return {
        "objective_vs_torch": small[0] / small[1],
        "objective_17x6_vs_torch": large[0] / large[1],
    }


def run_on_gpu():
    small, large = (compare(n, m, "cuda", 4096, 1_000_000) for n, m in ((4, 1), (17, 6)))
    return {
        "pairs_per_second": small[0],
        "objective_vs_torch": small[0] / small[1],
        "objective_17x6_vs_torch": large[0] / large[1],
    }
