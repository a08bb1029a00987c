"""Sets that sweep through a goal, against the exact times at which each start is in it."""

import numpy as np
import pytest

from distill.verification.verdicts import Proved
from tests.proving import requiring, verdict_of


def sweep(width, speeds, deadline, side=1.0, bound=9.0):
    """x falls by its own speed in every step, from between 3 and 5. y counts the steps."""
    text = f"""
        states.x = {{dynamics = "x - {side} * speed + u", initial = {sorted([3 * side, 5 * side])}}}
        states.speed = {{dynamics = "speed", initial = {speeds}}}
        states.y = {{dynamics = "y + 1", initial = [0, 0]}}
        actions.u.limits = [-1, 1]"""
    holds = f"abs(x) <= {width / 2!r} and y <= {bound}"
    return verdict_of(requiring(text, holds, f"by = {deadline}"), budget=30_000)


@pytest.mark.parametrize("seed", range(6))
def test_a_goal_is_met_if_no_start_steps_over_it_or_comes_late(seed):
    rng, side = np.random.default_rng(seed), (1.0, -1.0)[seed % 2]
    slowest, fastest = speeds = sorted(rng.uniform(0.6, 1, 2).tolist())
    width = 1.001 * fastest
    last = int(np.ceil((5 - width / 2) / slowest))
    assert isinstance(sweep(width, speeds, last, side), Proved)
    assert not isinstance(sweep(0.99 * fastest, speeds, 9, side), Proved)
    assert not isinstance(sweep(width, speeds, last - 1, side), Proved)
    assert not isinstance(sweep(width, speeds, 9, side, bound=last - 1), Proved)
