"""A controller's stored claim of safety, checked again before anything repeats it.

The file may have been edited, or be used with another plant, so its own word is never taken.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from distill.core.errors import DistillError, warn
from distill.core.settings import DEFAULT_GAIN_TOLERANCE
from distill.laws.controller import Controller, kept_settings, law_of, with_law
from distill.plants.plant import Plant
from distill.task.controllers import controlled_plant
from distill.task.sources import EnvLike, names_a_plant
from distill.verification.caveats import warn_of_caveats
from distill.verification.deciding import decide, try_proof
from distill.verification.reach.budget import usual_budget
from distill.verification.verdicts import Coverage, Proved, Sampled, Unknown

_FINEST = 1e-3  # of a state's unit, which a number type must resolve
_UNCLAIMED_SHARE = 0.05  # of the usual budget
_PURPOSE = "A claim of safety"


class Checked(NamedTuple):
    controller: Controller
    proof: Proved | None = None


def with_checked_claim(
    controller: Controller, env: EnvLike | None, float32: bool = False
) -> Controller:
    """The controller, marked `unchecked` unless its claim holds here, in that precision."""
    rounded, controller = (
        _rounded(controller) if float32 else None,
        check_claim(controller, env).controller,
    )
    if rounded and names_a_plant(controller, env) and _lost_in(rounded, controller, env):
        warn(
            "Its safety does not hold once its numbers are rounded to float32. "
            "Export in double precision, or fit again with a larger --margin."
        )
        return replace(controller, safety="unchecked") if claims_safety(controller) else controller
    return controller


def check_claim(controller: Controller, env: EnvLike | None) -> Checked:
    """A proof's `until` in the controller's metrics is brought up to date too."""
    if not claims_safety(controller):
        return Checked(controller)
    if not names_a_plant(controller, env):
        return _dropped(controller, "that cannot be checked without its plant. Give it with --env.")
    plant = controlled_plant(controller, env, _PURPOSE)[1]
    if not np.isclose(controller.dt or 0, plant.interface.dt or 0, rtol=1e-12, atol=0):
        return _dropped(controller, f"its dt is not that of {plant.name}.")
    if not (verdict := _holding(controller, plant)):
        return _dropped(controller, f"that no longer holds on {plant.name}. Run `certify`.")
    warn_of_caveats(plant, law_of(controller), safe=True)
    if not isinstance(verdict, Proved):
        return Checked(controller)
    if verdict.until is not None or "until" in controller.metrics:
        until = Coverage.of(verdict, plant, gain_tolerance(controller)).until
        controller = replace(controller, metrics=controller.metrics | {"until": until})
    return Checked(controller, verdict)


def _dropped(controller: Controller, fault: str) -> Checked:
    warn(f"The controller is marked as {controller.safety}, but {fault}")
    return Checked(replace(controller, safety="unchecked"))


def gain_tolerance(controller: Controller) -> float:
    stated = kept_settings(controller).margin
    return DEFAULT_GAIN_TOLERANCE if stated is None else stated


def claims_safety(controller: Controller) -> bool:
    return controller.safety in ("proved", "sampled")


def _lost_in(rounded: Controller, exact: Controller, env: EnvLike | None) -> bool:
    """A proof that the controller does not claim is worth a warning too."""
    rounded = replace(rounded, safety=exact.safety)
    plant, narrowed = (controlled_plant(own, env, _PURPOSE)[1] for own in (exact, rounded))
    if not (claims_safety(exact) or _holding(exact, plant)):
        return False
    # A state far from zero, in a narrow box, is itself too coarse in float32.
    resolution = np.abs(plant.initial).max(0) * np.finfo(np.float32).eps
    if (resolution > _FINEST * plant.safe.unit)[plant.safe.bounded].any():
        return True
    same = np.array_equal(rounded.matrix, exact.matrix) and np.array_equal(
        rounded.action.limits, exact.action.limits
    )
    same &= not law_of(exact).switches  # the gate's own arithmetic rounds too
    return not (same or _holding(rounded, narrowed, float32=True))


def _holding(
    controller: Controller, plant: Plant, float32: bool = False
) -> Proved | Sampled | None:
    """Its own claim, at its own margin; or with none, a quick proof at a gain of 1."""
    law, tolerance = (
        law_of(controller),
        gain_tolerance(controller) if claims_safety(controller) else 0.0,
    )
    law = replace(law, in_float32=float32)
    if controller.safety == "sampled":
        verdict = decide(plant, law, tolerance, 0, "auto", budget=0)
        return verdict if isinstance(verdict, Proved | Sampled) else None
    verdict = try_proof(plant, law, tolerance, budget=0)  # enough for most linear plants
    if isinstance(verdict, Unknown):
        share = 1 if claims_safety(controller) else _UNCLAIMED_SHARE
        verdict = try_proof(plant, law, tolerance, int(share * usual_budget(plant)))
    return verdict if isinstance(verdict, Proved) else None


def _rounded(controller: Controller) -> Controller:
    law = law_of(controller).rounded()
    if not np.isfinite(law.parameters).all():
        raise DistillError("A coefficient is too large for float32.")
    with np.errstate(over="ignore"):
        low, high = law.actions.limits.astype(np.float32).astype(float)
    return with_law(controller, replace(law, actions=replace(law.actions, low=low, high=high)))
