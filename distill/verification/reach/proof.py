"""A proof by reachability: invariant sets, and then pieces whose flowpipes end in them."""

import math
from collections.abc import Generator, Iterator
from typing import cast

import numpy as np

from distill.loops.closed_loop import ClosedLoop
from distill.verification.reach.budget import Budget, OutOfBudget, usual_budget
from distill.verification.reach.cover import Cover, Outline, Stop, Suspects
from distill.verification.reach.invariants import Invariants, InvariantSearch
from distill.verification.reach.level_sets import NoInvariant
from distill.verification.reach.origins import InitialBox
from distill.verification.reach.problem import Problem
from distill.verification.verdicts import when

TIME_CONSTANTS = 30  # of the slowest mode, within which a piece must finish
_LONG = 500  # steps, from which on requirements that all end may gain by an invariant set too
# Shares of the usual budget.
_PATIENCE = 0.15  # after which a proof is in doubt
_WHILE_CLOSING = 2  # times that
_INVARIANTS_SHARE = 0.55
_SIDE_SHARE = 0.1  # for a set that is not needed, or for one horizon where all time is out of reach


class Proof:
    """Of the loop from its initial box.

    Run through its `stages`. It has then closed, or else `obstacle` says why not.
    """

    def __init__(self, loop: ClosedLoop, budget: int) -> None:
        self._loop, self.budget = loop, Budget(budget)
        self.obstacle: str | None = "no proof was tried"
        self.doomed = False  # whether it is known that it cannot close
        self.restless = False  # whether that is for want of a safe and stable equilibrium
        self.starved = False  # or for want of a budget in which to find invariant sets
        self.covered = self.pieces = 0  # the steps for which everything holds all the same
        self.reach = loop.initial[
            :, : loop.moving
        ]  # a box [2, ·] around the moving entries of its sets
        self._patience, self._slow = _PATIENCE * usual_budget(loop), False
        self._closing = False  # whether most of the pieces so far have closed

    @property
    def in_doubt(self) -> bool:
        """Whether to look for a failure before it goes on."""
        patience = self._patience * (_WHILE_CLOSING if self._closing else 1)
        return self.doomed or self._slow or self.budget.spent > patience

    def stages(self) -> Iterator[Suspects]:
        """After each one that leaves something open, the starts that may really fail."""
        loop, plant, budget = self._loop, self._loop.plant, self.budget
        problem = np.errstate(all="ignore")(Problem.of)(loop, budget)
        steps, invariants, fault = plant.steps_to_prove, None, None
        starts = np.vstack([loop.initial, loop.initial.mean(0)])
        if plant.endless:
            most = _INVARIANTS_SHARE * max(budget.total, usual_budget(loop))
            found = yield from self._invariants(problem, most, starts)
            if isinstance(found, Invariants):
                invariants, settling = found, found.basis.settling.max()
                steps += 2 * plant.interface.horizon + int(TIME_CONSTANTS * settling)
            else:
                self.starved = found is None
                fault = found or NoInvariant(f"looking for an invariant set {budget.used_up}")
        elif steps >= _LONG:
            found = yield from self._invariants(problem, _SIDE_SHARE * usual_budget(loop), starts)
            invariants = found if isinstance(found, Invariants) else None
        if fault is not None:
            self.obstacle, self.doomed, steps = str(fault), True, plant.interface.horizon
            if fault.constants is not None:
                starts[:, loop.moving :], self.restless = fault.constants, True
            yield Suspects(starts, steps)
            budget.spent, budget.total = 0, int(_SIDE_SHARE * budget.total)

        must_settle = plant.endless and not self.doomed
        cover = Cover(problem, InitialBox(problem, invariants), steps, must_settle)
        rounds = cover.rounds()
        while suspects := np.errstate(all="ignore")(next)(rounds, None):
            self._closing = cover.closed > cover.open
            yield suspects
        self.covered, self.pieces = cover.stop.covered if cover.stop else steps, cover.closed
        self.reach = cover.reach
        if not self.doomed:
            late = "the enclosure had not come to the equilibrium by then"
            self.obstacle = in_words(cover.stop, problem, steps, late) if cover.stop else None

    def _invariants(
        self, problem: Problem, work: float, starts: np.ndarray
    ) -> Generator[Suspects, None, Invariants | NoInvariant | None]:
        """None where that much work is not enough. A slow search casts doubt on those `starts`."""
        steps, advance = InvariantSearch(problem).steps(), np.errstate(all="ignore")(next)
        try:
            with self.budget.at_most(work):
                while True:
                    advance(steps)
                    if self.budget.spent > self._patience and not self._slow:
                        self._slow = True
                        yield Suspects(starts, self._loop.plant.interface.horizon)
        except StopIteration as done:
            return cast(Invariants, done.value)
        except NoInvariant as fault:
            return fault
        except OutOfBudget:
            return None


def in_words(stop: Stop, problem: Problem, steps: int, late: str) -> str:
    """Why a cover of so many `steps` stopped. `late` is for a piece that had to finish by then."""
    plant, budget = problem.loop.plant, problem.budget
    dt = plant.interface.dt
    at = when(math.ceil(stop.time), stop.time * dt if dt else None)
    obligation = f"{stop.what} could not be shown {at}"
    if stop.what is None:
        obligation = (
            late if plant.endless and stop.time >= steps else f"the enclosure was lost {at}"
        )
    if not stop.out_of_budget:
        return f"{obligation}, and splitting would not help"
    if stop.time:
        return f"{obligation}, and splitting {budget.used_up}"
    return f"the proof {budget.used_up}"


@np.errstate(all="ignore")
def outline_of(loop: ClosedLoop, steps: int, budget: int) -> Outline | None:
    """What to draw of the first steps of a proof."""
    problem = Problem.of(loop, Budget(budget))
    hull = np.tile(np.array([np.inf, -np.inf])[:, None], (steps, 1, loop.plant.states))
    outline = Outline(hull, np.full((steps, len(problem.checks)), np.inf))
    cover = Cover(problem, InitialBox(problem), steps, outline=outline)
    for _ in cover.rounds():
        pass
    return None if cover.stop else outline
