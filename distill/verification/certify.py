"""`certify`: prove that a controller keeps its plant safe, or show a start from which it fails."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np

from distill.core.devices import check_device
from distill.core.errors import DistillError, import_extra, warn
from distill.core.files import PathLike
from distill.core.schema import validate
from distill.core.settings import CertifySettings
from distill.laws.controller import Controller, law_of
from distill.plants.plant import Plant
from distill.sim.linearisation import Stability, linearise, stability
from distill.task.controllers import controlled_plant
from distill.task.sources import EnvLike
from distill.verification.caveats import warn_of_caveats
from distill.verification.deciding import decide
from distill.verification.stability import delay_margin, gain_margin
from distill.verification.verdicts import Coverage, Proved, Refuted, Sampled, Unknown, Verdict, when

VerdictName = Literal["proved", "refuted", "unknown"]


@dataclass(frozen=True)
class Certificate:
    """The verdict, and the closed loop linearised at its equilibrium.

    `until`, `gains` and `pieces` say what is proved, even if that is not enough: up to which time
    (None for ever), at which gains ([low, high], or the three checked), and in how many pieces.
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
    until: float | None
    pieces: int
    equilibrium_on_boundary: bool = False  # between regions


def certify(
    controller: Controller | PathLike,
    *,
    env: EnvLike | None = None,
    margin: float = 0.0,
    seed: int = 0,
    device: str = "auto",
    budget: int | None = None,
) -> Certificate:
    """Check the safe box and requirements from every start, at gains within 1 ± `margin`.

    `budget` is the most substeps of pieces that each attempt at a proof may take.
    """
    validate(CertifySettings, {"margin": margin, "seed": seed, "budget": budget}, "certify")
    check_device(str(device))
    opened, plant = controlled_plant(controller, env, "certify")
    law = law_of(opened)
    verdict, loop = decide(plant, law, margin, seed, str(device), budget), linearise(plant, law)
    covered = Coverage.of(verdict, plant, margin)
    warn_of_caveats(plant, law, safe=isinstance(verdict, Proved | Sampled))
    if loop.on_boundary:
        warn(
            "The equilibrium lies on a boundary between regions. The eigenvalues are those of the "
            "least stable of them, and do not say whether the switching loop is stable."
        )
    elif law.switches and loop.equilibrium is None:
        warn(
            "No equilibrium was found, so it may switch for ever. The eigenvalues are those of the "
            "region at the middle of the initial box, and do not say whether the loop is stable."
        )
    return Certificate(
        *_in_words(verdict, plant, covered),
        covered.gains,
        loop.spectral_radius(),
        [[float(value.real), float(value.imag)] for value in loop.eigenvalues()],
        None if loop.equilibrium is None else loop.equilibrium.tolist(),
        gain_margin(loop),
        delay_margin(loop),
        verdict.state if isinstance(verdict, Refuted) else None,
        asdict(verdict) if isinstance(verdict, Refuted) else None,
        stability(loop.spectral_radius()),
        covered.until,
        covered.pieces,
        loop.on_boundary,
    )


def _in_words(verdict: Verdict, plant: Plant, covered: Coverage) -> tuple[VerdictName, str]:
    if isinstance(verdict, Refuted):
        return "refuted", f"one start breaks {verdict.bound} {when(verdict.step, verdict.time)}"
    if isinstance(verdict, Unknown):
        so_far = f"it is proved {covered.time_in_words(plant)} only: " * bool(verdict.covered)
        return "unknown", so_far + verdict.reason
    disturbance = ", whatever the disturbance" if len(plant.disturbed) else ""
    stepping = f", under Euler steps of {dt:g} s" if (dt := plant.interface.dt) else ""
    stepping = ", at or between samples" if plant.continuous else stepping
    fails = "ever leaves the safe box" + " or breaks a requirement" * bool(plant.requirements)
    fails = fails if plant.safe.bounded.any() else "breaks a requirement"
    how = disturbance + stepping + covered.gains_in_words()
    return "proved", f"no start in the initial box {fails}{how}"


def closed_loop_system(controller: Controller | PathLike, *, env: EnvLike | None = None) -> Any:
    """A linear plant's unsaturated closed loop, as a discrete-time python-control `StateSpace`.

    Its states and its outputs, which are the observations, are deviations from the equilibrium.
    The inputs add to the actions. Of several laws, it has the one in force at the equilibrium.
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
    if (law := law_of(opened)).switches:
        loop = linearise(plant, law)
        if loop.equilibrium is None or loop.on_boundary:
            raise DistillError(
                "This loop does not come to rest inside one region. Give one of controller.laws."
            )
        law = law.at(plant.observe(loop.equilibrium))
    A = f.A + f.B @ law.pieces[0].weights @ C
    return control.ss(A, f.B, C, 0, names.dt or True, states=states, inputs=inputs, outputs=outputs)
