"""The shields that are worth a proof, from the most permissive down."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np

from distill.core.progress import progress
from distill.laws.shield import Shield
from distill.loops.closed_loop import ClosedLoop
from distill.loops.linearisation import natural_scale, operating_point
from distill.loops.shielded import BandedLoop, kept_by_a_shield
from distill.loops.structure import Structure
from distill.loops.worst_cases import worst_cases
from distill.shielding.polytope import Polytope
from distill.shielding.recoveries import Recoveries
from distill.verification.reach.passing import NoPolytope
from distill.verification.replay import refute

_SLACKS = 0.05, 0.2, 0.5  # the first is too little where a range enters a nonlinear term
_MOST_ENTRIES = 40  # of a reading and an action together, for a polytope
_SATURATED = 0.25  # of the steps that are overruled, from which on the limits are a main cause
_BEYOND_THE_EPISODES = 0.5  # of a reading's range in them, on each side
_BEYOND_THE_SAFE_BOX = 2.5  # times its half, from the equilibrium
_HALVINGS, _BANDS = 14, 4  # of an action's range; and the bands that are tried
_TO_SPARE = 1.5  # times a leeway, that must hold in simulation


class Candidates:
    """`readings` [B, s] are those of the law's episodes and of the network's, if there is one.
    `pairs` [B', s + m] are the network's readings and actions."""

    def __init__(
        self, loop: ClosedLoop, readings: np.ndarray, pairs: np.ndarray, rng: np.random.Generator
    ) -> None:
        self._loop, self._readings, self._pairs, self._rng = loop, readings, pairs, rng
        self.obstacles: list[str] = []  # why some were not even made

    def __iter__(self) -> Iterator[Shield]:
        yield from self._polytopes()
        yield from self._bands()

    def _polytopes(self) -> Iterator[Shield]:
        """Where the readings show the whole state. One in which the law never saturates is far
        quicker to prove, so that goes first unless it would overrule the network much more."""
        loop = replace(self._loop, plant=kept_by_a_shield(self._loop.plant, for_ever=True))
        point, sizes = operating_point(loop), loop.plant.interface
        if loop.memory or sizes.states + sizes.actions.size > _MOST_ENTRIES:
            self.obstacles.append(
                f"a polytope needs a loop with no memory or delay, and at most {_MOST_ENTRIES} "
                "readings and actions"
            )
            return
        if not (point.at_rest and point.spectral_radius() < 1):
            self.obstacles.append("the loop has no stable equilibrium for the law to recover to")
            return
        recoveries = cache(lambda saturating: Recoveries(loop, saturating))
        if not recoveries(False).sees_the_state:
            self.obstacles.append("the sensors do not show the whole state")
            return
        box = self._box(recoveries(False))

        def made(saturating: bool, slack: float) -> Shield | None:
            try:
                with np.errstate(all="ignore"):
                    return Polytope(recoveries(saturating), box, slack, self._rng).shield()
            except NoPolytope as fault:
                self.obstacles.append(str(fault))
                return None

        slacks = _SLACKS[Structure(loop).nonlinear_in_constants :]
        for slack in slacks:
            shield = made(False, slack)
            if shield is None or (slack == slacks[0] and self._held_back_by_limits(shield)):
                yield from filter(None, [made(True, slack)])
            yield from filter(None, [shield])

    def _box(self, recoveries: Recoveries) -> np.ndarray:
        """[2, s + m]. A proof needs a bound on each, and a tight one makes it easier."""
        rests, s = recoveries.rests, self._readings.shape[1]
        box = rests.mean(0) + np.outer([-1, 1], _BEYOND_THE_SAFE_BOX * recoveries.scale)
        visited = np.vstack([self._readings, rests[:, :s]])
        low, high = np.nanmin(visited, 0), np.nanmax(visited, 0)
        room = _BEYOND_THE_EPISODES * (high - low)
        box[:, :s] = np.where(
            recoveries.confined | (room == 0), box[:, :s], [low - room, high + room]
        )
        limits = self._loop.law.actions.limits
        box[:, s:] = np.where(np.isfinite(limits), limits, box[:, s:])
        return box

    def _held_back_by_limits(self, shield: Shield) -> bool:
        law, s = self._loop.law, self._readings.shape[1]
        readings, actions = self._pairs[:, :s], self._pairs[:, s:]
        overruled = (shield.margins(readings, actions) < 0).any(1)
        saturated = (law(readings) != law.outputs(readings)).any(1)
        return bool((overruled & saturated).sum() > _SATURATED * overruled.sum())

    def _bands(self) -> Iterator[Shield]:
        """Each action may be so far from the law's, in proportion to its range."""
        loop, point = self._loop, operating_point(self._loop)
        if loop.law.switches:
            self.obstacles.append("a band needs a single law")
            return
        widths = np.ptp(loop.law.actions.limits, axis=0)
        usual = np.abs(point.local.K) @ natural_scale(loop)
        leeway = np.where(np.isfinite(widths), widths, np.where(usual > 0, usual, 1))
        for halving in range(_HALVINGS):
            progress("looking for a leeway", halving, _HALVINGS)
            if not (
                failure := _failure(BandedLoop.of(loop, np.outer([-_TO_SPARE, _TO_SPARE], leeway)))
            ):
                yield from (Shield.around(loop.law, leeway / 2**tried) for tried in range(_BANDS))
                return
            leeway = leeway / 2
        self.obstacles.append(f"even the least deviation from the law's action breaks {failure}")


def _failure(loop: BandedLoop) -> str | None:
    """What the worst cases of the linearised loop break in simulation, if anything."""
    plant = loop.plant
    steps = plant.interface.horizon if plant.endless else plant.steps_to_prove
    refuted = refute(loop, worst_cases(loop, operating_point(loop), steps).scenarios, steps)
    return refuted.violation.bound if refuted else None
