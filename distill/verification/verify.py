"""`verify`: from a closed loop to its verdict. A proof that comes soon needs no torch."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from distill.core.devices import resolve_device
from distill.loops.closed_loop import ClosedLoop
from distill.loops.linearisation import operating_point
from distill.loops.scenarios import Scenarios
from distill.loops.worst_cases import worst_cases
from distill.verification.reach.budget import usual_budget
from distill.verification.reach.cover import Suspects
from distill.verification.reach.proof import Proof
from distill.verification.replay import is_quick, refute
from distill.verification.shields import verify_rows
from distill.verification.verdicts import Proved, Refuted, Unknown, Verdict

Search = Callable[[Scenarios | None], Refuted | Unknown]  # from the starts that a proof suspects
_MOST_REPLAYS = 8


def verify(
    loop: ClosedLoop, budget: int | None = None, seed: int = 0, device: str = "auto"
) -> Verdict:
    """The same loop and seed give the same verdict. A larger `budget` only lets a proof go on.

    With a shield, the law is proved first and then the rows, and each may take the `budget`.
    """
    if not loop.plant.constrained:
        return Unknown("no state has a safe bound, so there is nothing to prove")
    budget = usual_budget(loop) if budget is None else budget
    verdict = _predicted_failure(loop) or attempt(
        loop, budget, partial(_search, loop, seed, device)
    )
    if loop.shield is None or isinstance(verdict, Refuted):
        return verdict
    if isinstance(verdict, Unknown):  # nothing is known of the rows then, for any time
        return Unknown(f"a shield needs a proved law: {verdict.reason}", restless=verdict.restless)
    of_the_rows = verify_shield(loop, budget)
    if isinstance(of_the_rows, Unknown):
        return Unknown(f"its law is proved, and its shield is not: {of_the_rows.reason}")
    return of_the_rows if isinstance(of_the_rows, Refuted) else verdict + of_the_rows


def verify_shield(loop: ClosedLoop, budget: int) -> Verdict:
    """The second half of `verify`, for a loop whose law is known to be proved."""

    def prove(banded: ClosedLoop, work: int) -> Verdict:
        untried = Unknown("its linearised worst cases were not seen to fail")
        return _predicted_failure(banded) or attempt(banded, work, lambda _: untried)

    return verify_rows(loop, budget, prove)


def attempt(
    loop: ClosedLoop, budget: int, search: Search = lambda _: Unknown("nothing was simulated")
) -> Verdict:
    """Try a proof. If it is slow or does not close, `search` for a failure."""
    proof, replayed = Proof(loop, budget), 0
    searched: Refuted | Unknown | None = None
    suspects = None
    for stage in proof.stages():
        suspects = _with_steady_signals(loop, stage)
        if is_quick(loop, replayed + stage.steps):
            replayed += stage.steps
            if refuted := refute(loop, suspects, stage.steps):
                return refuted
        if searched is None and proof.in_doubt:
            if not isinstance(searched := search(suspects), Unknown):
                return searched
            suspects = None
    if proof.obstacle is None:
        return Proved(proof.pieces, (proof.reach,))
    if searched is None or (suspects and not proof.doomed):
        searched = search(suspects)
    if not isinstance(searched, Unknown):
        return searched
    return replace(
        searched,
        reason=f"{proof.obstacle}; {searched.reason}",
        covered=proof.covered,
        pieces=proof.pieces,
        restless=proof.restless,
        starved=proof.starved,
    )


def _predicted_failure(loop: ClosedLoop) -> Refuted | None:
    """Where the linearised loop soon fails, its worst case is likely to fail in truth too."""
    steps = 10 * loop.plant.interface.horizon if loop.plant.endless else loop.plant.steps_to_prove
    scenarios, fails_at = worst_cases(loop, operating_point(loop), steps)
    soonest = np.argsort(fails_at, kind="stable")[:_MOST_REPLAYS]
    if not is_quick(loop, until := 1.5 * fails_at.min() + 2):
        return None
    return refute(loop, scenarios[soonest], steps, int(until))


def _with_steady_signals(loop: ClosedLoop, suspects: Suspects) -> Scenarios:
    signals = np.ones((len(suspects.starts), len(loop.signals)))
    return (
        Scenarios.steady(suspects.starts, signals) + Scenarios.steady(suspects.starts, -signals)
    ).distinct()


def _search(
    loop: ClosedLoop, seed: int, device: str, suspects: Scenarios | None
) -> Refuted | Unknown:
    from distill.verification.falsifier import falsify, rollouts_for

    real = loop.under(replace(loop.law, arithmetic=None)) if loop.law.arithmetic else loop
    trial = falsify(
        real, rollouts_for(real, resolve_device(device)), np.random.default_rng(seed), suspects
    )
    if trial.passed:
        held = (
            ", with signals that change only at samples"
            if loop.signals and loop.plant.continuous
            else ""
        )
        reason = f"no simulated start failed in {trial.steps:,} steps{held}"
        return Unknown(reason, sampled=True, reach=trial.reach, drifts=trial.drifts)
    if not trial.failed.any():
        return Unknown(f"the loop is too slow for {trial.steps:,} steps to tell")
    soonest, step = (
        np.argsort(trial.fails_at, kind="stable")[:_MOST_REPLAYS],
        int(trial.fails_at.min()),
    )
    refuted = refute(loop, trial.scenarios[soonest], trial.steps, 2 * step + 1)
    return refuted or Unknown(f"a simulated start fails at step {step:,}, and cannot be replayed")
