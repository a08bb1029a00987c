"""A controller's claim, checked again for the code that is to run it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, get_args

import numpy as np

from distill.core.errors import DistillError, warn
from distill.laws.arithmetic import Arithmetic
from distill.laws.controller import Controller, law_of
from distill.laws.fixed_point import FixedPoint, TooWideForIntegers
from distill.laws.floating_point import floating_point
from distill.loops.closed_loop import ClosedLoop
from distill.plants.plant import Plant
from distill.task.controllers import within_limits_of
from distill.task.sources import EnvLike, names_a_plant, need_plant, source_for
from distill.verification.caveats import warn_of_caveats
from distill.verification.claim import Claim
from distill.verification.envelope import extreme_scenarios
from distill.verification.reach.budget import usual_budget
from distill.verification.reach.proof import Proof
from distill.verification.replay import refute
from distill.verification.scales import (
    box_of_data,
    guessed_box,
    guessed_ranges,
    ranges_around,
    ranges_for,
    usual_box,
)
from distill.verification.stored import Checked, check_stored, claims_safety, loop_on, runs_at_dt_of
from distill.verification.verdicts import Proved, Statement, Unknown, Verdict, safety_of
from distill.verification.verify import verify

Precision = Literal["double", "float", "fixed"]
_BUDGETS = 2  # usual ones, since errors can send a proof that only just closed another way
_UNCLAIMED_SHARE = 0.05  # of the usual budget
_HORIZONS, _MOST_STEPS = 4, 20_000  # for which a law that is only sampled is run in its arithmetic


class Code(NamedTuple):
    """How an export computes."""

    arithmetic: Arithmetic
    integers: FixedPoint | None = None


@dataclass(frozen=True)
class Deployment:
    """A controller on its way into code."""

    controller: Controller
    env: EnvLike | None

    def check(self, precision: Precision) -> tuple[Checked, Code]:
        """The claim on the code. It is an error if rounding alone takes a claim away."""
        tried: list[tuple[Code, Verdict]] = []
        if precision != "fixed" and self.controller.safety == "proved" and self._checkable:
            # This proof holds in real numbers too, which saves one.
            tried = list(self._attempts(precision, "proved"))
            if isinstance(tried[0][1], Proved):
                warn_of_caveats(self._loop_in(None), safe=True)
                return self._with_claim(*tried[0])
        if not claims_safety(self._real.controller):
            code = next(self._codes(precision))
            self._warn_of_an_unclaimed_loss(precision, code)
            return self._real, code
        safety = self._real.controller.safety
        for code, verdict in tried or self._attempts(precision, safety):
            if safety_of(verdict) == safety:
                return self._with_claim(code, verdict)
        raise DistillError(self._why_not(precision, code, verdict))

    @cached_property
    def box(self) -> np.ndarray:
        """[2, n + k + m], in which its readings, memory and actions usually are."""
        if self._has_a_plant:
            return usual_box(self._loop_in(None))
        law, readings = law_of(self.controller), self._readings_in_its_data
        return guessed_box(law) if readings is None else box_of_data(law, readings)

    @cached_property
    def _readings_in_its_data(self) -> np.ndarray | None:
        """Their bounds [2, n], unless its file is old or edited."""
        controller = self.controller
        stored = controller.metrics.get("reading_bounds")
        with suppress(ValueError, TypeError):
            bounds = np.array(stored, float).reshape(2, controller.weights.shape[-1])
            return bounds if (np.abs(bounds) < 1e100).all() else None
        return None

    @cached_property
    def _real(self) -> Checked:
        return check_stored(self.controller, self.env)

    @cached_property
    def _has_a_plant(self) -> bool:
        return names_a_plant(self.controller, self.env)

    @cached_property
    def _checkable(self) -> bool:
        return self._has_a_plant and runs_at_dt_of(self.controller, self._plant)

    @cached_property
    def _plant(self) -> Plant:
        """With its own limits."""
        plant = need_plant(source_for(self.controller, self.env, None, trust=True), "An export")
        self.controller.check_fits(plant.interface)
        return plant

    def _loop_in(self, code: Code | None) -> ClosedLoop:
        controller = self.controller
        if code:
            low, high = code.arithmetic.limits
            controller = replace(controller, action=replace(controller.action, low=low, high=high))
        loop = loop_on(within_limits_of(controller, self._plant), controller)
        return loop.under(replace(loop.law, arithmetic=code.arithmetic if code else None))

    def _codes(self, precision: Precision) -> Iterator[Code]:
        law, shield = law_of(self.controller), self.controller.shield
        if precision != "fixed":
            yield Code(
                floating_point(law, shield, "float32" if precision == "float" else "float64")
            )
            return
        choices, resolutions = [guessed_ranges(law)], np.zeros(len(self.controller.state_names))
        if self._has_a_plant:
            verdict = self._real.verdict
            reach = verdict.reach if isinstance(verdict, Proved | Unknown) else ()
            choices = ranges_for(self._loop_in(None), self.box, reach)
            resolutions = self._plant.sensors.resolution if self._plant.sensors else resolutions
        elif self._readings_in_its_data is not None:
            choices = ranges_around(law, self.box, choices[0])
        found = []
        for ranges in choices:
            with suppress(TooWideForIntegers):
                found.append(FixedPoint.of(law, shield, ranges, resolutions))
        if not found:
            raise DistillError("Its coefficients differ too much in size for 32-bit integers.")
        yield from (Code(integers.arithmetic, integers) for integers in found)

    def _attempts(self, precision: Precision, safety: str) -> Iterator[tuple[Code, Verdict]]:
        for code in self._codes(precision):
            loop = self._loop_in(code)
            if safety == "proved":
                yield code, verify(loop, _BUDGETS * usual_budget(loop))
            else:
                yield code, self._sampled(loop)

    def _sampled(self, loop: ClosedLoop) -> Verdict:
        """The long simulations were in double precision. This adds a short one of the code."""
        assert self._real.verdict is not None and loop.law.arithmetic is not None
        assert isinstance(self._real.verdict, Unknown)
        sampled = Unknown(self._real.verdict.reason, sampled=True)
        if loop.law.arithmetic.number_type == "float64":
            return sampled
        if self._real.verdict.drifts:
            return Unknown("something that the law reads grows without bound")
        steps = min(_HORIZONS * loop.plant.interface.horizon, _MOST_STEPS)
        steps = max(steps, loop.plant.steps_to_prove)
        return refute(loop, extreme_scenarios(loop, steps), steps) or sampled

    def _with_claim(self, code: Code, verdict: Verdict) -> tuple[Checked, Code]:
        statement = Statement.of(verdict, Claim.of(self._loop_in(code)))
        return Checked(replace(self.controller, safety=safety_of(verdict)), statement), code

    def _why_not(self, precision: Precision, code: Code, verdict: Verdict) -> str:
        controller, safety = self.controller, self._real.controller.safety
        m, sizes = controller.action.size, np.abs(self.box).max(0)
        errors = code.arithmetic.maps[0].error_within(sizes[:-m])
        errors = errors.reshape(law_of(controller).regions, -1)[:, -m:].max(0)
        named = zip(controller.action_names, errors, strict=True)
        moved = " and ".join(f"{name} by up to {by:.2g}" for name, by in named)
        others = [
            f"--precision {other}"
            for other in get_args(Precision)
            if other != precision and self._holds_in(other, safety)
        ]
        advice = f"It stays {safety} as a C header with {' or '.join(others)}."
        if not others:
            advice = (
                "No precision keeps it, so the law has no room for rounding. "
                "Fit it again with a larger --margin."
            )
        reason = Statement.of(verdict, Claim.of(self._loop_in(code))).reason
        return (
            f"This law is {safety} in real numbers, but not in {code.arithmetic.number_type}, "
            f"where rounding moves {moved}: {reason}. {advice}"
        )

    def _holds_in(self, precision: Precision, safety: str) -> bool:
        try:
            return any(safety_of(found) == safety for _, found in self._attempts(precision, safety))
        except DistillError:  # the type cannot hold its coefficients
            return False

    def _warn_of_an_unclaimed_loss(self, precision: Precision, code: Code) -> None:
        """A bare matrix claims nothing, though its user may have seen `certify` prove it."""
        if precision == "double" or self.controller.safety != "unchecked" or not self._checkable:
            return
        if _quickly_proved(self._loop_in(None)) and not _quickly_proved(self._loop_in(code)):
            warn(
                f"This law can be proved in real numbers, but not in "
                f"{code.arithmetic.number_type}. Export it with --precision double."
            )


def _quickly_proved(loop: ClosedLoop) -> bool:
    """The law alone, at a gain of 1."""
    loop = ClosedLoop(loop.plant, loop.law)
    if not loop.plant.constrained:
        return False
    proof = Proof(loop, int(_UNCLAIMED_SHARE * usual_budget(loop)))
    return not any(proof.doomed for _ in proof.stages()) and proof.obstacle is None
