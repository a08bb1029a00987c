"""Leaps and invariant sets, against a loop that is stepped one period at a time."""

import numpy as np
import pytest

from distill.verification.reach import tubes
from distill.verification.reach.budget import Budget
from distill.verification.reach.invariants import InvariantSearch
from distill.verification.reach.problem import Problem
from distill.verification.reach.tubes import bounds_along
from distill.verification.verdicts import Proved
from tests.proving import excess, flowpipe, loop_of, try_proof

DT = 0.002


def slow_loop(seed, bound=9.0, limit=5.0):
    """A lightly damped, disturbed and slightly hardening spring. With it goes its own step."""
    rng = np.random.default_rng(seed)
    spring, damping, offset = rng.uniform([1, 0.3, -0.2], [4, 1.5, 0.2]).tolist()
    cubic, wind = (0, 0.05)[seed % 2], (0.02, 0.02, 0)[seed % 3]
    text = f"""
        dt = {DT}
        stepping = "euler"
        states.x = {{dynamics = "v", initial = [0.1, 0.3], safe = [-9, {bound!r}]}}
        states.v = {{dynamics = "u - {cubic} * x^3", initial = [0.2, 0.4], disturbance = {wind}}}
        actions.u.limits = [-{limit!r}, {limit!r}]"""

    def step(x, v, gain, push):
        u = gain * np.clip(offset - spring * x - damping * v, -limit, limit)
        return x + DT * v, v + DT * (u - cubic * x**3 + wind * push)

    return loop_of(text, [-spring, -damping, offset], margin=0.01), step


def runs(step, x, v, gain, steps, rng):
    """States [steps + 1, S, 2] under pushes that are steady, resonant or random."""
    kind, side, path = rng.integers(0, 3, len(x)), rng.choice([-1, 1], len(x)), [(x, v)]
    for _ in range(steps):
        push = side * np.choose(kind, [1, np.sign(path[-1][1]), rng.choice([-1, 1], len(x))])
        path.append(step(*path[-1], gain, push))
    return np.transpose(path, (0, 2, 1))


def from_the_corners(loop, step, steps, rng):
    return runs(step, *np.choose(rng.integers(0, 2, (96, 3)), loop.initial).T, steps, rng)


@pytest.mark.parametrize("seed", range(6))
@np.errstate(all="ignore")
def test_every_trajectory_lies_inside_a_flowpipe_that_leaps(seed):
    (loop, step), rng, steps = slow_loop(seed), np.random.default_rng(seed), 4000
    path, pipe, advances = from_the_corners(loop, step, steps, rng), flowpipe(loop), 0
    directions = rng.normal(size=(24, 2))
    while pipe.steps < steps:
        segment, advances = pipe.advance(steps), advances + 1
        passed = path[pipe.steps - segment.steps : pipe.steps + 1]
        assert (segment.hull[0] <= passed).all() and (passed <= segment.hull[1]).all()
        assert all(excess(pipe.sets, x, directions) <= 1e-12 for x in passed[-1, :32])
    assert advances < steps / 20 and np.ptp(segment.hull, axis=0).max() < 3


@pytest.mark.parametrize("seed", range(3))
@np.errstate(all="ignore")
def test_a_leap_that_assumes_too_much_of_a_clipped_action_is_not_taken(seed, monkeypatch):
    """The prediction is made wrong: it says that the action stays as it starts."""

    def too_narrow(orbit, v):
        return bounds_along(orbit._replace(rows=orbit.rows * 0, moves=orbit.moves * 0), v)

    monkeypatch.setattr(tubes, "bounds_along", too_narrow)
    (loop, step), rng = slow_loop(seed, limit=0.6), np.random.default_rng(seed)
    path, pipe = from_the_corners(loop, step, 300, rng), flowpipe(loop)
    directions = rng.normal(size=(24, 2))
    while pipe.steps < 300:
        pipe.advance(300)
    assert all(excess(pipe.sets, x, directions) <= 1e-12 for x in path[-1])


@pytest.mark.parametrize("seed", range(6))
def test_a_peak_in_the_middle_of_a_leap_counts(seed):
    loop, step = slow_loop(seed)
    peak = from_the_corners(loop, step, 3000, np.random.default_rng(seed))[..., 0].max().item()
    assert not isinstance(try_proof(slow_loop(seed, peak - 1e-9)[0], 20_000), Proved)
    assert isinstance(try_proof(slow_loop(seed, peak + 0.05)[0]), Proved)


@pytest.mark.parametrize("seed", range(6))
@np.errstate(all="ignore")
def test_a_state_on_the_edge_of_an_invariant_set_is_safe_after_its_wait(seed):
    (loop, step), rng = slow_loop(seed, bound=0.35), np.random.default_rng(seed)
    with pytest.raises(StopIteration) as done:
        steps = InvariantSearch(Problem.of(loop, Budget(10**9))).steps()
        while True:
            next(steps)
    found = done.value.value
    basis, (cell, level) = found.basis, np.nonzero(found.waits[..., 0] < np.inf)
    assert len(set(cell)) == len(basis.cells)
    picked, angles = rng.integers(0, len(cell), 200), rng.uniform(0, 2 * np.pi, 200)
    cell, level = cell[picked], level[picked]
    gains = np.choose(rng.integers(0, 2, 200), basis.cells[cell, :, 0].T)
    unit = np.stack([np.cos(angles), np.sin(angles)], 1)[..., None]
    starts = basis.centre[cell] + basis.slope[cell, :, 0] * (gains - basis.centre[cell, 2])[:, None]
    starts += basis.levels[cell, level, None] * (basis.axes[cell] @ unit)[..., 0]
    path = runs(step, *starts.T, 6000, rng)
    due = np.arange(len(path))[:, None] > found.waits[cell, level, 0]
    assert due.any(0).all() and (path[..., 0][due] <= 0.35).all()
