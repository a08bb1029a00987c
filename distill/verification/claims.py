"""A controller's stored claim of safety, checked again before anything repeats it.

The file may have been edited, or be used with another plant, so its own word is never taken.
"""

from dataclasses import replace

import numpy as np

from distill.core.errors import DistillError, warn
from distill.core.settings import DEFAULT_GAIN_TOLERANCE
from distill.laws.controller import LinearController, kept_settings, law_of, with_law
from distill.task.controllers import controlled_plant
from distill.task.sources import EnvLike, names_a_plant
from distill.verification.caveats import warn_of_caveats
from distill.verification.deciding import decide
from distill.verification.proof import actuator_gains, is_proved
from distill.verification.verdicts import Proved, Sampled

_FINEST = 1e-3  # of a state's unit, which a number type must resolve


def with_checked_claim(
    controller: LinearController, env: EnvLike | None, float32: bool = False
) -> LinearController:
    """The controller, marked `unchecked` unless its claim holds here, in that precision."""
    rounded = _rounded(controller) if float32 else None
    claimed = controller.safety in ("proved", "sampled")
    if claimed and (fault := _fault(controller, env)):
        warn(f"The controller is marked as {controller.safety}, but {fault}")
    elif rounded and names_a_plant(controller, env) and _lost_in(rounded, controller, env):
        warn(
            "Its safety does not hold once its numbers are rounded to float32. "
            "Export in double precision, or fit again with a larger --margin."
        )
    else:
        return controller
    return replace(controller, safety="unchecked") if claimed else controller


def _fault(controller: LinearController, env: EnvLike | None) -> str | None:
    if not names_a_plant(controller, env):
        return "that cannot be checked without its plant. Give it with --env."
    plant = controlled_plant(controller, env, "A claim of safety")[1]
    if not np.isclose(controller.dt or 0, plant.interface.dt or 0, rtol=1e-12, atol=0):
        return f"its dt is not that of {plant.name}."
    if not _holds(controller, env):
        return f"that no longer holds on {plant.name}. Run `certify`."
    warn_of_caveats(plant, law_of(controller), safe=True)
    return None


def _lost_in(rounded: LinearController, exact: LinearController, env: EnvLike | None) -> bool:
    """A proof that the controller does not claim is worth a warning too."""
    claimed = exact.safety in ("proved", "sampled")
    plant = controlled_plant(exact, env, "A claim of safety")[1]
    # A state far from zero, in a narrow box, is itself too coarse in float32.
    resolution = np.abs(plant.initial).max(0) * np.finfo(np.float32).eps
    coarse = (resolution > _FINEST * plant.safe.unit)[plant.safe.bounded].any()
    return (claimed or _holds(exact, env)) and bool(coarse or not _holds(rounded, env))


def _holds(controller: LinearController, env: EnvLike | None) -> bool:
    """Its own claim, at its own margin; or with none, a proof at a gain of 1."""
    plant, law = controlled_plant(controller, env, "A claim of safety")[1], law_of(controller)
    if controller.safety not in ("proved", "sampled"):
        return is_proved(plant, law, 0.0)
    stated = kept_settings(controller).margin
    gain_tolerance = DEFAULT_GAIN_TOLERANCE if stated is None else stated
    if controller.safety == "proved":
        return is_proved(plant, law, gain_tolerance)
    return isinstance(
        decide(plant, law, actuator_gains(gain_tolerance), 0, "auto"), Proved | Sampled
    )


def _rounded(controller: LinearController) -> LinearController:
    law = law_of(controller).rounded()
    if not np.isfinite(law.parameters).all():
        raise DistillError("A coefficient is too large for float32.")
    with np.errstate(over="ignore"):
        low, high = law.actions.limits.astype(np.float32).astype(float)
    return with_law(controller, replace(law, actions=replace(law.actions, low=low, high=high)))
