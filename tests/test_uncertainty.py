"""A new kind of uncertainty is a change to `ClosedLoop`. Kernels, proofs and searches follow it.

Here it is one of each sort: an action that is a period late, sensor noise, and a sensor offset.
"""

import itertools

import numpy as np
import pytest
import torch

from distill.core.operations import NUMPY
from distill.loops.closed_loop import ClosedLoop
from distill.loops.open_loop import Sample
from distill.loops.scenarios import Scenarios
from distill.plants.ranges import Range
from distill.verification.claim import Claim
from distill.verification.falsifier import falsify, rollouts_for
from distill.verification.verdicts import Proved, Refuted
from distill.verification.verify import verify
from tests.helpers import law_for, linear_toml, plant_of
from tests.proving import try_proof

WEIGHT, NOISE, OFFSET, CPU = -0.5, 0.2, 0.1, torch.device("cpu")


class BenchLoop(ClosedLoop):
    memory = ("last action",)
    constants = (Range("sensor offset", -OFFSET, OFFSET),)
    signals = (Range("sensor noise", -NOISE, NOISE),)

    def sample(self, state, signals, operations=NUMPY):
        x, last, offset = self.split(state, operations)
        join = operations["join"]
        parts = join(join(x, offset), signals)
        seen = operations["affine"](np.array([[1, 1, NOISE]]), np.zeros(1), parts)
        outputs = self.law.outputs(seen, operations)
        return Sample(last, self.plant.interface.actions.clip(outputs, operations))

    def replay_options(self, constants, signals):
        return {"offset": constants[0].item()}


def bench(bound):
    plant = plant_of(linear_toml([[1]], [[1]], initial=0.1, safe=bound))
    return BenchLoop(plant, law_for(plant, [[WEIGHT, 0]]))


def worst_case():
    """x' = x + m and m' = w (x + offset + noise), summed over its impulse response."""
    M, row, summed, absolute, peak = np.array([[1, 1], [WEIGHT, 0]]), np.eye(2)[0], 0, 0, 0
    for _ in range(200):
        peak = max(peak, 0.1 * abs(row[0]) + OFFSET * abs(summed) + NOISE * absolute)
        summed, absolute, row = summed + WEIGHT * row[1], absolute + abs(WEIGHT * row[1]), row @ M
    return float(peak)


def test_the_prover_follows_it():
    assert isinstance(try_proof(bench(1.02 * worst_case())), Proved)
    assert not isinstance(try_proof(bench(0.9999 * worst_case())), Proved)


def test_a_counterexample_and_the_claim_name_it():
    found, claim = verify(loop := bench(0.98 * worst_case())), Claim.of(loop)
    assert isinstance(found, Refuted) and abs(found.replay["offset"]) == OFFSET
    assert "sensor offset" in claim.facts()["ranges"] and "sensor noise" in claim.facts()["signals"]


def test_the_kernel_steps_it():
    loop, cases = bench(9), np.array(list(itertools.product([-1.0, 1.0], repeat=3)))
    x, last, offset, noise = 0.1 * cases[:, 0], np.zeros(8), OFFSET * cases[:, 1], cases[:, 2:]
    scenarios = Scenarios.steady(np.column_stack([x, last, offset]), noise)
    final = rollouts_for(loop, CPU).once(loop.law[None], scenarios, 5).final[0]
    for _ in range(5):
        x, last = x + last, WEIGHT * (x + offset + NOISE * noise[:, 0])
    np.testing.assert_allclose(final[:, 0], x)


@pytest.mark.parametrize(("share", "fails"), [(0.95, True), (1.001, False)])
def test_the_search_finds_its_worst_case(share, fails):
    loop = bench(share * worst_case())
    trial = falsify(loop, rollouts_for(loop, CPU), np.random.default_rng(0), only=50)
    assert trial.failed.any() == fails
