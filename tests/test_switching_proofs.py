"""Proofs across the switches of a law with several regions."""

import itertools
import shlex
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import distill
from distill.laws.controller import law_of
from distill.laws.law import Law
from distill.loops.closed_loop import ClosedLoop
from distill.loops.open_loop import OpenLoop
from distill.verification.reach.forms import FORMS
from distill.verification.reach.guards import GuardIntersection
from distill.verification.verdicts import Proved, Refuted, Unknown
from tests.helpers import by_regions, linear_toml, plant_of, scheduled_for
from tests.proving import excess, flowpipe, requiring, try_proof
from tests.test_enclosures import assert_encloses, random_loop, region_of, regions, simulated


@pytest.mark.parametrize("seed", range(6))
def test_the_enclosure_holds_the_exact_output_of_the_region_in_force(seed):
    rng = np.random.default_rng(seed)
    blocks, sets = rng.normal(size=(2 + seed, 2, 6)), regions(rng, 120)
    blocks[:, 0, -1] *= seed % 2  # through the origin, so that the smallest sets are cut too
    with np.errstate(all="ignore"):
        rows = FORMS["affine"](
            *np.split(blocks.reshape(-1, 6), [5], 1)[:1], blocks[..., -1].ravel(), sets.variables()
        )
        guards = GuardIntersection.of(rows, np.ones((120, len(blocks)), bool))
        form = guards.enclosure(np.zeros((120, 2)))
    assert 5 < (guards.possible.sum(1) > 1).sum() < 100
    assert assert_encloses(form, sets, lambda x: by_regions(blocks.tolist(), x)[1][0], rng) == 1


def test_a_score_within_rounding_of_the_best_is_possible_too():
    point = region_of(np.array([[0.1]]), np.zeros((1, 1, 1)))
    for gap, both in ((1e-16, True), (1e-12, False)):
        rows = FORMS["affine"](
            np.array([[3.0], [0], [0], [0]]), np.array([gap, 1, 0.3, 2]), point.variables()
        )
        assert GuardIntersection.of(rows, np.ones((1, 2), bool)).possible.all() == both


def corners(plant):
    return np.array(list(itertools.product(*plant.initial.T)))


def switching_loop(seed):
    """Three laws, with boundaries through states that the loop visits. Odd seeds jump far."""
    text, matrix, rates = random_loop(seed)
    plant, rng = plant_of(text), np.random.default_rng(seed)
    blocks = np.concatenate(
        [rng.normal(size=(3, 1, 4)), matrix + rng.normal(0, (0.01, 0.3)[seed % 2], (3, 2, 4))], 1
    )
    blocks[:, 0, -1] -= blocks[:, 0] @ [*OpenLoop(plant).observe(plant.initial.mean(0), None), 1]
    return text, Law.of_blocks(blocks, plant.interface.actions), rates


@pytest.mark.parametrize("forking", [False, True])
@pytest.mark.parametrize("seed", [0, 2, 3, 4, 5, 6, 7, 11])
@np.errstate(all="ignore")
def test_every_trajectory_lies_inside_one_of_the_sets(seed, forking):
    text, law, rates = switching_loop(seed)
    plant, rng, steps = plant_of(text), np.random.default_rng(seed), 6
    pipe, periods = flowpipe(ClosedLoop(plant, law, 0.05)), []
    for _ in range(steps):
        pipe.fork(np.full(len(pipe.sets), forking))
        periods.append((pipe.advance().hull, pipe.sets))
    assert np.ptp(periods[1][0], axis=0).max() < 3  # or else it would say nothing
    assert len(pipe.sets) > 1 if forking and seed % 2 else forking or len(pipe.sets) == 1
    starts, directions = corners(plant), rng.normal(size=(60, 3))
    assert len(set(law.region(OpenLoop(plant).observe(starts, None)))) > 1
    for start in [*starts, *rng.uniform(*plant.initial, (4, 3))]:
        path = simulated(
            plant, law, rates, start, rng.choice([0.95, 1.05]), rng.choice([-0.02, 0.02], steps)
        )
        for x, ((low, high), own) in zip(path, periods, strict=True):
            outside = ((x[:, None] < low - 1e-9) | (x[:, None] > high + 1e-9)).any((0, 2))
            outside |= excess(own, x[-1], directions) > 1e-9
            assert not outside.all()


@pytest.mark.parametrize("seed", [0, 2, 3, 5, 6, 7])
@pytest.mark.slow
def test_a_bound_just_inside_the_simulated_worst_case_is_never_proved(seed):
    text, law, rates = switching_loop(seed)
    plant, rng = plant_of(text), np.random.default_rng(seed)
    starts, last = (
        [*corners(plant), *rng.uniform(*plant.initial, (8, 3))],
        4 * (plant.interface.dt or 1),
    )
    ends = [
        simulated(plant, law, rates, start, gain, [push] * 4)[-1, -1]
        for start, gain, push in itertools.product(starts, (0.95, 1.05), (-0.02, 0.02))
    ]
    worst = max(a * b + c for a, b, c in ends).item()
    bounded = (
        requiring(text, f"a * b + c <= {worst + room!r}", f"during = [{last}, {last}]")
        for room in (-1e-6, 0.3)
    )
    tight, loose = (try_proof(ClosedLoop(plant_of(each), law, 0.05), 60_000) for each in bounded)
    assert not isinstance(tight, Proved) and isinstance(loose, Proved)


def needle(width, push):
    """x' = x / 2, but for a push within that width of x = 0.3712."""
    ramps = [[[side * 1.0, -side * 0.3712], [-0.5, 0]] for side in (1, -1)]
    return [*ramps, [[0, width], [-0.5, push]]]


@pytest.mark.parametrize("width", [1e-3, 1e-9])
def test_a_thin_region_that_fails_is_never_proved(width, cli):
    plant = plant_of(linear_toml([[1]], [[1]], safe=2))
    scheduled_for(plant, needle(width, 5)).save("c.json")
    out = cli("certify", "c.json", status=1).out
    if out.startswith("Refuted"):
        assert (
            cli(*shlex.split(out.splitlines()[-1])[1:], "--json").json["student"]["safe_rate"] == 0
        )
    assert distill.certify(scheduled_for(plant, needle(width, -0.1))).verdict == "proved"


def test_two_stable_laws_that_are_unstable_together_are_not_proved():
    """Each is nilpotent, and hands the other a state twice as large."""
    plant = plant_of(linear_toml(np.zeros((2, 2)), np.eye(2), initial=1e-3, safe=1e3, limit=1e9))
    blocks = [[[-1, 1, 0], [0, 2, 0], [0, 0, 0]], [[0, 0, 0], [0, 0, 0], [2, 0, 0]]]
    whole = scheduled_for(plant, blocks)
    assert all(isinstance(try_proof(ClosedLoop(plant, law_of(own))), Proved) for own in whole.laws)
    assert isinstance(try_proof(ClosedLoop(plant, law_of(whole))), Refuted | Unknown)
    with pytest.warns(distill.DistillWarning, match="on a boundary"):
        assert distill.certify(whole).verdict == "refuted"


def test_a_relay_that_chatters_for_ever_is_unknown():
    plant = plant_of(linear_toml([[1]], [[1]], safe=2))
    found = distill.certify(
        scheduled_for(plant, [[[1, 0], [0, -0.1]], [[0, 0], [0, 0.1]]]), budget=20_000
    )
    assert (found.verdict, found.equilibrium) == (
        "unknown",
        None,
    ) and "no start failed" not in found.reason


def test_a_jump_is_followed_and_not_only_enclosed():
    """Half of the box goes to −5 and half to 5. No one convex set holds both and misses 0."""
    text = requiring(linear_toml([[0]], [[1]], top=""), "abs(x0) >= 4", "during = [1, 3]")
    law = scheduled_for(plant_of(text), [[[1, -0.1], [0, 5]], [[0, 0], [0, -5]]])
    assert distill.certify(law, margin=0.05).verdict == "proved"


@pytest.mark.parametrize(
    ("gates", "kept"),
    [
        ([[0, 0], [1, 0]], True),
        ([[0, 2**27], [1, 2**27]], False),
        ([[2.0**127, 1.25 * 2.0**127], [2.0**127, 1.5 * 2.0**127]], False),
    ],
)
def test_a_float32_export_keeps_its_proof_only_where_float32_picks_the_region_too(gates, kept):
    """Region 1 always leads, but in float32 the last two gates tie."""
    plant = plant_of(linear_toml([[1]], [[1]], safe=2).replace("[-1.0, 1.0]", "[0.5, 1]"))
    law = scheduled_for(plant, [[gates[0], [0, 9]], [gates[1], [-0.5, 0.375]]])
    law = replace(law, safety="proved")
    distill.export(law, "double.h")
    with nullcontext() if kept else pytest.raises(distill.DistillError, match="not in float32"):
        distill.export(law, "float.h", precision="float")
    assert all("safety: proved" in header.read_text() for header in Path().glob("*.h"))
    assert Path("float.h").exists() == kept
