"""A controller's stored word on its safety, checked again before anything repeats it.

The file may have been edited, or be used with another plant, so its own word is never taken.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from distill.core.errors import DistillError, warn
from distill.core.settings import DEFAULT_GAIN_TOLERANCE
from distill.laws.controller import Controller, kept_settings, law_of, with_law
from distill.laws.shield import Shield
from distill.loops.closed_loop import ClosedLoop
from distill.plants.plant import Plant
from distill.task.controllers import controlled_plant
from distill.task.sources import EnvLike, names_a_plant
from distill.verification.caveats import warn_of_caveats
from distill.verification.claim import Claim
from distill.verification.reach.budget import usual_budget
from distill.verification.reach.proof import Proof
from distill.verification.verdicts import Statement, safety_of
from distill.verification.verify import verify

_UNCLAIMED_SHARE = 0.05  # of the usual budget
_LOST_IN_FLOAT32 = (
    "Its safety does not hold once its numbers are rounded to float32. "
    "Export in double precision, or fit again with a larger --margin."
)


class Checked(NamedTuple):
    """The controller's `safety` is `unchecked` where its stored word did not hold."""

    controller: Controller
    statement: Statement | None = None


def claims_safety(controller: Controller) -> bool:
    return controller.safety in ("proved", "sampled")


def runs_at_dt_of(controller: Controller, plant: Plant) -> bool:
    return bool(np.isclose(controller.dt or 0, plant.interface.dt or 0, rtol=1e-12, atol=0))


def stored_loop(controller: Controller, env: EnvLike | None) -> ClosedLoop:
    return loop_on(controlled_plant(controller, env, "A claim of safety")[1], controller)


def loop_on(plant: Plant, controller: Controller) -> ClosedLoop:
    """With the uncertainty that it was fitted for, and any shield."""
    margin = kept_settings(controller).margin
    tolerance = DEFAULT_GAIN_TOLERANCE if margin is None else margin
    return ClosedLoop(plant, law_of(controller), tolerance, controller.shield)


def check_stored(controller: Controller, env: EnvLike | None, float32: bool = False) -> Checked:
    """With `float32`, the verdict is on the law as that number type runs it."""
    deployed = _rounded(controller) if float32 else controller
    if not names_a_plant(controller, env):
        if claims_safety(controller):
            return _dropped(
                controller, "that cannot be checked without its plant. Give it with --env."
            )
        return Checked(controller)
    if controller.safety == "unchecked":
        if (
            float32
            and _quickly_proved(controller, env, False)
            and not _quickly_proved(deployed, env, True)
        ):
            warn(_LOST_IN_FLOAT32)
        return Checked(controller)
    loop = stored_loop(deployed, env)
    if not runs_at_dt_of(controller, loop.plant):
        return _dropped(controller, f"its dt is not that of {loop.plant.name}.")
    loop = loop.under(replace(loop.law, in_float32=float32))
    verdict = verify(loop)
    statement, safety = Statement.of(verdict, Claim.of(loop)), safety_of(verdict)
    if safety in ("proved", controller.safety) or not claims_safety(controller):
        warn_of_caveats(loop, safe=safety != "unsafe")
        return Checked(replace(controller, safety=safety), statement)
    if float32 and claims_safety(check_stored(controller, env).controller):
        warn(_LOST_IN_FLOAT32)
        return Checked(replace(controller, safety="unchecked"), statement)
    fault = f"that no longer holds on {loop.plant.name}: {statement.reason}. "
    fault += f"Run `certify --margin {loop.gain_tolerance:g}`."
    return _dropped(controller, fault)._replace(statement=statement)


def _dropped(controller: Controller, fault: str) -> Checked:
    warn(f"The controller is marked as {controller.safety}, but {fault}")
    return Checked(replace(controller, safety="unchecked"))


def _quickly_proved(controller: Controller, env: EnvLike | None, float32: bool) -> bool:
    """At a gain of 1. Losing a proof that the controller does not claim is worth a warning too."""
    loop = stored_loop(controller, env)
    loop = ClosedLoop(loop.plant, replace(loop.law, in_float32=float32))
    if not loop.plant.constrained:
        return False
    proof = Proof(loop, int(_UNCLAIMED_SHARE * usual_budget(loop)))
    return not any(proof.doomed for _ in proof.stages()) and proof.obstacle is None


def _rounded(controller: Controller) -> Controller:
    law, shield = law_of(controller).rounded(), controller.shield
    with np.errstate(over="ignore"):
        low, high = law.actions.limits.astype(np.float32).astype(float)
        shield = shield and Shield(shield.rows.astype(np.float32).astype(float))
    if not np.isfinite(np.append(law.parameters, shield.rows if shield else 0)).all():
        raise DistillError("A coefficient is too large for float32.")
    law = replace(law, actions=replace(law.actions, low=low, high=high))
    return with_law(controller, law, shield=shield)
