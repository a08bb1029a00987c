"""`certify`: prove that a controller keeps its plant safe, or show a start from which it fails."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from distill.core.devices import check_device
from distill.core.errors import DistillError, import_extra, warn
from distill.core.files import PathLike
from distill.core.schema import validate
from distill.core.settings import CertifySettings
from distill.laws.controller import Controller, law_of
from distill.loops.closed_loop import ClosedLoop
from distill.loops.linearisation import Stability, operating_point, stability
from distill.task.controllers import controlled_plant
from distill.task.sources import EnvLike
from distill.verification.caveats import warn_of_caveats
from distill.verification.claim import Claim
from distill.verification.stability import delay_margin, gain_margin
from distill.verification.verdicts import Refuted, Statement, safety_of
from distill.verification.verify import verify


@dataclass(frozen=True)
class Certificate(Statement):
    """The verdict, and the closed loop linearised at its equilibrium.

    `counterexample` is a starting state, and `failure` says how it fails: `bound`, `step`, `time`,
    `reset_seed`, `gain`, `disturbance` and `horizon`. Eigenvalues are [real, imaginary], largest
    first. `gain_margin` is [low, high] and `delay_margin` is in steps; both are None unless
    `stability` is "stable".
    """

    spectral_radius: float
    eigenvalues: list[list[float]]
    equilibrium: list[float] | None
    gain_margin: list[float] | None
    delay_margin: float | None
    counterexample: list[float] | None
    failure: dict[str, Any] | None
    stability: Stability
    equilibrium_on_boundary: bool  # between regions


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

    `budget` is the most substeps of pieces that a proof may take.
    """
    validate(CertifySettings, {"margin": margin, "seed": seed, "budget": budget}, "certify")
    check_device(str(device))
    opened, plant = controlled_plant(controller, env, "certify")
    loop = ClosedLoop(plant, law_of(opened), margin)
    verdict, point = verify(loop, budget, seed, str(device)), operating_point(loop)
    warn_of_caveats(loop, safe=safety_of(verdict) != "unsafe")
    if point.on_boundary:
        warn(
            "The equilibrium lies on a boundary between regions. The eigenvalues are those of the "
            "least stable of them, and do not say whether the switching loop is stable."
        )
    elif loop.law.switches and not point.at_rest:
        warn(
            "No equilibrium was found, so it may switch for ever. The eigenvalues are those of the "
            "region at the middle of the initial box, and do not say whether the loop is stable."
        )
    failure = asdict(verdict.violation) | verdict.replay if isinstance(verdict, Refuted) else None
    return Certificate(
        **vars(Statement.of(verdict, Claim.of(loop))),
        spectral_radius=point.spectral_radius(),
        eigenvalues=[[float(value.real), float(value.imag)] for value in point.eigenvalues()],
        equilibrium=point.local.state[: plant.states].tolist() if point.at_rest else None,
        gain_margin=gain_margin(point),
        delay_margin=delay_margin(point),
        counterexample=failure["state"] if failure else None,
        failure=failure,
        stability=stability(point.spectral_radius()),
        equilibrium_on_boundary=point.on_boundary,
    )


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
        point = operating_point(ClosedLoop(plant, law))
        if not point.at_rest or point.on_boundary:
            raise DistillError(
                "This loop does not come to rest inside one region. Give one of controller.laws."
            )
        law = law.local(point.region)
    A = f.A + f.B @ law.pieces[0].weights @ C
    return control.ss(A, f.B, C, 0, names.dt or True, states=states, inputs=inputs, outputs=outputs)
