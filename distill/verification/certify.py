"""`certify`: prove that a controller keeps its plant safe, or show a start from which it fails."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np

from distill.core.devices import check_device
from distill.core.errors import DistillError, import_extra
from distill.core.files import PathLike
from distill.core.schema import validate
from distill.core.settings import FitSettings
from distill.laws.controller import LinearController, law_of
from distill.plants.plant import Plant
from distill.sim.linearisation import Stability, linearise, stability
from distill.task.controllers import controlled_plant
from distill.task.sources import EnvLike
from distill.verification.caveats import warn_of_caveats
from distill.verification.deciding import decide
from distill.verification.proof import actuator_gains
from distill.verification.stability import delay_margin, gain_margin
from distill.verification.verdicts import Proved, Refuted, Sampled, Unknown, Verdict, when

VerdictName = Literal["proved", "refuted", "unknown"]


@dataclass(frozen=True)
class Certificate:
    """The verdict, and the closed loop linearised at its equilibrium.

    `counterexample` is a starting state, and `failure` says how it fails: `bound`, `step`, `time`,
    `reset_seed`, `gain`, `disturbance` and `horizon`. Eigenvalues are [real, imaginary], largest
    first. `gain_margin` is [low, high] and `delay_margin` is in steps; both are None unless
    `stability` is "stable".
    """

    verdict: VerdictName
    reason: str
    gains: list[float]
    spectral_radius: float
    eigenvalues: list[list[float]]
    equilibrium: list[float] | None
    gain_margin: list[float] | None
    delay_margin: float | None
    counterexample: list[float] | None
    failure: dict[str, Any] | None
    stability: Stability


def certify(
    controller: LinearController | PathLike,
    *,
    env: EnvLike | None = None,
    margin: float = 0.0,
    seed: int = 0,
    device: str = "auto",
) -> Certificate:
    """Check safety for all time from the whole initial box, at gains 1 and 1 ± `margin`."""
    validate(FitSettings, {"margin": margin, "seed": seed}, "certify")
    check_device(str(device))
    opened, plant = controlled_plant(controller, env, "certify")
    law, gains = law_of(opened), actuator_gains(margin)
    verdict, loop = decide(plant, law, gains, seed, str(device)), linearise(plant, law)
    warn_of_caveats(plant, law, safe=isinstance(verdict, Proved | Sampled))
    return Certificate(
        *_in_words(verdict, plant),
        gains,
        loop.spectral_radius(),
        [[float(value.real), float(value.imag)] for value in loop.eigenvalues()],
        None if loop.equilibrium is None else loop.equilibrium.tolist(),
        gain_margin(loop),
        delay_margin(loop),
        verdict.state if isinstance(verdict, Refuted) else None,
        asdict(verdict) if isinstance(verdict, Refuted) else None,
        stability(loop.spectral_radius()),
    )


def _in_words(verdict: Verdict, plant: Plant) -> tuple[VerdictName, str]:
    if isinstance(verdict, Refuted):
        return "refuted", f"one start breaks {verdict.bound} {when(verdict.step, verdict.time)}"
    if isinstance(verdict, Unknown):
        return "unknown", verdict.reason
    disturbance = ", whatever the disturbance" if len(plant.disturbed) else ""
    stepping = f", under Euler steps of {dt:g} s" if (dt := plant.interface.dt) else ""
    stepping = ", at or between samples" if plant.continuous else stepping
    return "proved", f"no start in the initial box ever leaves the safe box{disturbance}{stepping}"


def closed_loop_system(
    controller: LinearController | PathLike, *, env: EnvLike | None = None
) -> Any:
    """A linear plant's unsaturated closed loop, as a discrete-time python-control `StateSpace`.

    Its states and its outputs, which are the observations, are deviations from the equilibrium.
    The inputs add to the actions.
    """
    control = import_extra("control", "control", "A python-control system")
    opened, plant = controlled_plant(controller, env, "A state-space system")
    if not plant.linear:
        raise DistillError(f"{plant.name} is nonlinear, so it has no state-space system.")
    names, f, seen = plant.interface, plant.transition, plant.observations
    C = seen.slopes if seen else np.eye(plant.states)
    states, inputs, outputs = (
        [name.replace(".", "_") for name in group]
        for group in (plant.state_names, names.action_names, names.state_names)
    )
    A = f.A + f.B @ opened.weights @ C
    return control.ss(A, f.B, C, 0, names.dt or True, states=states, inputs=inputs, outputs=outputs)
