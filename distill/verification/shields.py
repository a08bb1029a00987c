"""The verdict on a shield's rows, given that its law is proved.

A guard applies either an action that passes or the law's own. So at the first failure, the law has
acted alone since the start, or else since an action that passed. docs/shield.md has both arguments.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from distill.loops.closed_loop import ClosedLoop
from distill.loops.linearisation import time_constant
from distill.loops.scenarios import Scenario, Scenarios
from distill.loops.shielded import BandedLoop, GuardedLoop, kept_by_a_shield
from distill.plants.courses import Course
from distill.plants.ranges import corners_of
from distill.sim.runs import simulate
from distill.verification.reach.budget import Budget, OutOfBudget
from distill.verification.reach.cover import Cover
from distill.verification.reach.passing import NoPolytope, PassingPairs
from distill.verification.reach.problem import Problem
from distill.verification.reach.proof import TIME_CONSTANTS, in_words
from distill.verification.replay import is_quick, refute
from distill.verification.verdicts import Proved, Refuted, Unknown, Verdict

_VERTICES = 256  # from which a recovery is simulated, where a proof leaves something open
_EPISODES = 64  # under extreme proposals
_UNLIMITED = 1e6  # the proposal that stands for an action's limit, where it has none
_MOST_STEPS = 100_000


def verify_rows(
    loop: ClosedLoop, budget: int, prove: Callable[[ClosedLoop, int], Verdict]
) -> Verdict:
    """`prove` gives the verdict on any other loop."""
    assert loop.shield is not None
    if not kept_by_a_shield(loop.plant).constrained:
        return Proved(0)
    leeway = loop.shield.leeway(loop.law)
    if leeway is None:
        verdict = _from_passing_pairs(loop, budget)
    else:
        banded = BandedLoop.of(loop, leeway)
        verdict = prove(banded, budget)
        if isinstance(verdict, Refuted):
            failed = f"with its leeway, the loop breaks {verdict.violation.bound}"
            verdict = _as_proposals(loop, banded, verdict) or Unknown(failed)
    if isinstance(verdict, Unknown):
        return _by_extreme_proposals(loop) or verdict
    return verdict


@np.errstate(all="ignore")
def _from_passing_pairs(loop: ClosedLoop, budget: int) -> Verdict:
    """A guard has no clock, so each requirement is taken to last for ever."""
    assert loop.shield is not None
    lasting = replace(loop, plant=kept_by_a_shield(loop.plant, for_ever=True))
    # These flowpipes are short, and a range's effect is too large for them to take as an error.
    problem = replace(Problem.of(lasting, Budget(budget)), parametric=bool(loop.constants))
    try:
        origin = PassingPairs.of(problem, loop.shield)
    except NoPolytope as fault:
        return Unknown(str(fault))
    except OutOfBudget:
        return Unknown(f"the proof {problem.budget.used_up}")
    settling = TIME_CONSTANTS * time_constant(problem.point.spectral_radius())
    steps = 2 * loop.plant.interface.horizon + int(min(settling, _MOST_STEPS))
    cover, replayed = Cover(problem, origin, steps, must_settle=True), 0
    for stage in cover.rounds():
        if replayed < stage.steps and is_quick(loop, 2 * stage.steps):
            replayed = 2 * stage.steps
            if refuted := _from_vertices(loop, origin, replayed):
                return refuted
    if cover.stop is None:
        return Proved(cover.closed, (cover.reach,))
    late = "the law's own action was not shown to pass again"
    reason = in_words(cover.stop, problem, steps, late)
    horizon = max(loop.plant.interface.horizon, int(cover.stop.time) + 1)
    return _from_vertices(loop, origin, horizon) or Unknown(reason, pieces=cover.closed)


def _from_vertices(loop: ClosedLoop, origin: PassingPairs, steps: int) -> Refuted | None:
    """Propose one action, and then none. The disturbances are steady, and the readings exact."""
    assert loop.shield is not None
    rng = np.random.default_rng(0)
    starts, actions = np.split(origin.vertices(_VERTICES, rng), [loop.size], axis=1)
    signals = rng.choice([-1.0, 1.0], loop.calm(starts).shape)
    signals[:, loop.disturbances :] = 0
    passes = (loop.shield.margins(loop.seen(starts, signals), actions) >= 0).all(1)
    passes &= np.all(
        [np.isfinite(v).all(1) for v in [starts, *loop.must_be_finite(starts, signals)]], 0
    )
    scenarios = [
        Scenario(start, Course.of(np.array([[*steady, *action, 1], [*steady, *0 * action, 0]])))
        for start, action, steady in zip(
            starts[passes], actions[passes], signals[passes], strict=True
        )
    ]
    return _replayed(loop, scenarios, steps) if scenarios else None


def _by_extreme_proposals(loop: ClosedLoop) -> Refuted | None:
    """From corners of the initial box: each action at a limit, steady or as a square wave."""
    rng, actions, steps = np.random.default_rng(0), loop.law.actions, loop.plant.interface.horizon
    corners, limits = (
        corners_of(loop.initial, _EPISODES),
        actions.limits.clip(-_UNLIMITED, _UNLIMITED),
    )
    scenarios = []
    for half_period in np.geomspace(1, 10 * steps, _EPISODES).round():
        high = (np.arange(steps)[:, None] // half_period + rng.integers(2, size=actions.size)) % 2
        steady = np.tile(rng.choice([-1.0, 1.0], len(loop.signals)), (steps, 1))
        course = np.column_stack([steady, np.where(high, limits[1], limits[0]), np.ones(steps)])
        scenarios.append(Scenario(rng.choice(corners), Course.of(course)))
    return _replayed(loop, scenarios, steps)


def _as_proposals(loop: ClosedLoop, banded: BandedLoop, failure: Refuted) -> Refuted | None:
    """The same failure, where what the band let through is proposed to the guard."""
    start, steps = failure.scenario.start, failure.violation.step + 1
    states, course = start[None], list[list[float]]()
    for run, signals in simulate(banded, Scenarios.of([failure.scenario]), steps, exactly=True):
        states = states if course else banded.begin(states, signals)
        outputs = banded.outputs(banded.seen(states, signals), signals)
        course.append([*signals[0, : len(loop.signals)], *outputs[0], 1])
        states = run.state
    proposed = Scenario(start, Course.of(np.nan_to_num(course)))
    return _replayed(loop, [proposed], steps)


def _replayed(loop: ClosedLoop, scenarios: list[Scenario], steps: int) -> Refuted | None:
    """`evaluate` needs a horizon that covers the requirements which a shield cannot keep, too."""
    if (found := refute(GuardedLoop.of(loop), Scenarios.of(scenarios), steps)) is None:
        return None
    horizon = max(found.replay["horizon"], loop.plant.last_step)
    return replace(found, replay=found.replay | {"horizon": horizon})
