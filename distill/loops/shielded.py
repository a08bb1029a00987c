"""A closed loop behind its shield, while something else proposes actions."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from distill.core.operations import NUMPY, Operations
from distill.loops.closed_loop import ClosedLoop
from distill.loops.open_loop import OpenLoop
from distill.plants.courses import Course, changes_text
from distill.plants.plant import Plant
from distill.plants.ranges import Range
from distill.plants.requirements import Condition, Window


def can_be_kept(requirement: Condition) -> bool:
    """A shield cannot make a plant arrive anywhere, since a proposal may hold it back."""
    return requirement.window.first == 0 and not requirement.window.some


def kept_by_a_shield(plant: Plant, for_ever: bool = False) -> Plant:
    """With only those requirements. `for_ever`, they do not end either."""
    kept = [each for each in plant.requirements if can_be_kept(each)]
    if for_ever:
        kept = [replace(each, window=Window(acting=each.window.acting)) for each in kept]
    return replace(plant, requirements=tuple(kept))


@dataclass(frozen=True, eq=False, kw_only=True)
class BandedLoop(ClosedLoop):
    """Each action may be off the law's by anything within the `leeway` [2, m]. That is one more
    signal for each, and covers all that a shield with that leeway can do."""

    leeway: np.ndarray

    @classmethod
    def of(cls, loop: ClosedLoop, leeway: np.ndarray) -> "BandedLoop":
        """Where the law has an arithmetic, the guard's rounding adds to that of its outputs."""
        law = loop.law
        if law.arithmetic and loop.shield:
            (outputs, *others), guard_error = law.arithmetic.maps, law.arithmetic.guard_error
            assert guard_error is not None
            error = outputs.error + loop.shield.beyond_the_leeway(law, guard_error)
            maps = replace(outputs, error=error, keeps_signs=False), *others
            law = replace(law, arithmetic=replace(law.arithmetic, maps=maps))
        return cls(kept_by_a_shield(loop.plant), law, loop.gain_tolerance, leeway=leeway)

    @cached_property
    def signals(self) -> tuple[Range, ...]:
        names = (f"leeway of {name}" for name in self.plant.interface.action_names)
        return *OpenLoop(self.plant).signals, *map(Range, names, *self.leeway.tolist())

    def outputs(self, seen: Any, signals: Any, operations: Operations = NUMPY) -> Any:
        m, d, affine = self.law.actions.size, len(self.signals), operations["affine"]
        # From the weights of each end, so that no rounding comes between them and the band.
        half = np.eye(m, d, d - m) / 2
        weights = affine(np.vstack([-half, half]), np.full(2 * m, 0.5), signals)
        parts = operations["join"](self.law.outputs(seen, operations), weights)
        return affine(np.hstack([np.eye(m), *map(np.diag, self.leeway)]), np.zeros(m), parts)


@dataclass(frozen=True, eq=False)
class GuardedLoop(ClosedLoop):
    """For replays, on arrays alone. Its last signals are a proposal, in the actions' own units, and
    then 1 where there is one and 0 where there is none."""

    @classmethod
    def of(cls, loop: ClosedLoop) -> "GuardedLoop":
        return cls(kept_by_a_shield(loop.plant), loop.law, loop.gain_tolerance, loop.shield)

    @cached_property
    def signals(self) -> tuple[Range, ...]:
        more = (Range("proposal", 0, 0),) * (self.law.actions.size + 1)
        return OpenLoop(self.plant).signals + more

    def _proposals(self, signals: np.ndarray) -> np.ndarray:
        proposed = signals[..., -1 - self.law.actions.size : -1]
        return np.where(signals[..., -1:] > 0, proposed, np.nan)

    def outputs(self, seen: Any, signals: Any, operations: Operations = NUMPY) -> Any:
        assert self.shield is not None
        return self.shield.guard(self.law, seen, self._proposals(signals))[0]

    def replay_options(self, constants: np.ndarray, signals: Course) -> dict[str, Any]:
        proposals = changes_text(Course(signals.steps, self._proposals(signals.shares)))
        return super().replay_options(constants, signals) | {"proposals": proposals}
