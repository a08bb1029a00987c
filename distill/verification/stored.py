"""A controller's stored word on its safety, checked again before anything repeats it.

The file may have been edited, or be used with another plant, so its own word is never taken.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from distill.core.errors import warn
from distill.core.settings import DEFAULT_GAIN_TOLERANCE
from distill.laws.controller import Controller, kept_settings, law_of
from distill.loops.closed_loop import ClosedLoop
from distill.plants.plant import Plant
from distill.task.controllers import controlled_plant
from distill.task.sources import EnvLike, names_a_plant
from distill.verification.caveats import warn_of_caveats
from distill.verification.claim import Claim
from distill.verification.verdicts import Statement, Verdict, safety_of
from distill.verification.verify import verify


class Checked(NamedTuple):
    """The controller's `safety` is `unchecked` where its stored word did not hold."""

    controller: Controller
    statement: Statement | None = None
    verdict: Verdict | None = None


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


def check_stored(controller: Controller, env: EnvLike | None) -> Checked:
    """In real numbers."""
    if not names_a_plant(controller, env):
        if claims_safety(controller):
            return _dropped(
                controller, "that cannot be checked without its plant. Give it with --env."
            )
        return Checked(controller)
    if controller.safety == "unchecked":
        return Checked(controller)
    loop = stored_loop(controller, env)
    if not runs_at_dt_of(controller, loop.plant):
        return _dropped(controller, f"its dt is not that of {loop.plant.name}.")
    verdict = verify(loop)
    statement, safety = Statement.of(verdict, Claim.of(loop)), safety_of(verdict)
    if safety in ("proved", controller.safety) or not claims_safety(controller):
        warn_of_caveats(loop, safe=safety != "unsafe")
        return Checked(replace(controller, safety=safety), statement, verdict)
    fault = f"that no longer holds on {loop.plant.name}: {statement.reason}. "
    fault += f"Run `certify --margin {loop.gain_tolerance:g}`."
    return _dropped(controller, fault)._replace(statement=statement)


def _dropped(controller: Controller, fault: str) -> Checked:
    warn(f"The controller is marked as {controller.safety}, but {fault}")
    return Checked(replace(controller, safety="unchecked"))
