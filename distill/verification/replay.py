"""Stepping a scenario as `evaluate` would. Only a failure that replays is a counterexample."""

import numpy as np

from distill.core.schema import MAX_HORIZON
from distill.loops.closed_loop import ClosedLoop
from distill.loops.scenarios import Scenario, Scenarios
from distill.plants.courses import Course
from distill.sim.runs import Run, simulate
from distill.verification.verdicts import Refuted, Violation

_QUICK_WORK = 200_000  # operations on arrays
_PER_CALL = 30  # beside the terms of the plant's equations


def is_quick(loop: ClosedLoop, steps: float) -> bool:
    """Whether `refute` would take less time than it takes to get a kernel ready."""
    plant = loop.plant
    each = 4 * (_PER_CALL + plant.step_size) if plant.dynamics.nonlinear else _PER_CALL
    return steps * plant.stepping.substeps * each <= _QUICK_WORK


def refute(
    loop: ClosedLoop, scenarios: Scenarios, steps: int, until: int | None = None
) -> Refuted | None:
    """The first to fail by step `until`, of a run of `steps`."""
    if (
        failure := _first_failure(loop, scenarios, steps, min(until or steps, MAX_HORIZON))
    ) is None:
        return None
    run, row, signals = failure
    scenario = Scenario(scenarios.starts[row], Course.of(signals))
    if scenarios.switches[row].any() and scenarios.amplitudes[row].any():
        # Its signals followed the state. Replayed by the clock, and alone, it must fail too.
        again = Scenarios.of([scenario])
        if (failure := _first_failure(loop, again, run.steps, run.steps, exactly=True)) is None:
            return None
        run, row, _ = failure
    plant, (x, _, constants) = loop.plant, loop.split(scenario.start)
    bound, time = run.monitor.failure(row, loop, run.state[row]), run.monitor.failed_at.item(row)
    replay = loop.replay_options(constants, scenario.signals) | {
        "horizon": max(run.steps, plant.last_step)
    }
    return Refuted(scenario, Violation.of(plant, x, bound, time, reset_seed=0), replay)


def _first_failure(
    loop: ClosedLoop, scenarios: Scenarios, steps: int, until: int, exactly: bool = False
) -> tuple[Run, int, np.ndarray] | None:
    """The run up to there, the scenario's row, and the signals [T, d] that it met."""
    met = []
    for run, signals in simulate(loop, scenarios, steps, exactly):
        met.append(signals)
        if run.monitor.broken_at.min() < np.inf:
            row = int(run.monitor.failed_at.argmin())
            return run, row, np.array([each[row] for each in met])
        if run.steps >= until:
            break
    return None
