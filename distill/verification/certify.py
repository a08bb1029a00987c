"""`certify`: prove that a controller keeps its plant safe, or show a start from which it fails."""

from dataclasses import asdict, dataclass
from typing import Any

from distill.core.devices import check_device
from distill.core.duals import NUMPY_DUALS, jacobian, seeded
from distill.core.errors import DistillError, import_extra, warn
from distill.core.files import PathLike
from distill.core.schema import validate
from distill.core.settings import CertifySettings
from distill.laws.controller import Controller, law_of
from distill.loops.closed_loop import ClosedLoop
from distill.loops.linearisation import linearise, operating_point, unsaturated
from distill.task.controllers import controlled_plant
from distill.task.sources import EnvLike
from distill.verification.caveats import warn_of_caveats
from distill.verification.claim import Claim
from distill.verification.envelope import envelope_of
from distill.verification.review import Review, review
from distill.verification.verdicts import Refuted, Statement, safety_of
from distill.verification.verify import verify


@dataclass(frozen=True)
class Certificate(Statement, Review):
    """The verdict, its `Review`, and the loop linearised at the middle of its ranges.

    `counterexample` is a starting state, and `failure` says how it fails: `bound`, `step`, `time`,
    `reset_seed`, `gain`, `parameters`, `disturbance`, `sensor_error`, `horizon` and, where it is a
    shield that fails, `proposals`. Eigenvalues are [real, imaginary], largest first.
    """

    spectral_radius: float
    eigenvalues: list[list[float]]
    equilibrium: list[float] | None
    counterexample: list[float] | None
    failure: dict[str, Any] | None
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
    """Check the safe box and requirements from every start, over all the plant's ranges and
    signals, at gains within 1 ± `margin`.

    `budget` is the most substeps of pieces that a proof may take.
    """
    validate(CertifySettings, {"margin": margin, "seed": seed, "budget": budget}, "certify")
    check_device(str(device))
    opened, plant = controlled_plant(controller, env, "certify")
    loop = ClosedLoop(plant, law_of(opened), margin, opened.shield)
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
        **vars(review(loop, envelope_of(loop, plant.interface.horizon))),
        spectral_radius=point.spectral_radius(),
        eigenvalues=[[float(value.real), float(value.imag)] for value in point.eigenvalues()],
        equilibrium=point.local.state[: plant.states].tolist() if point.at_rest else None,
        counterexample=failure["state"] if failure else None,
        failure=failure,
        equilibrium_on_boundary=point.on_boundary,
    )


def closed_loop_system(controller: Controller | PathLike, *, env: EnvLike | None = None) -> Any:
    """A linear plant's unsaturated closed loop, as a discrete-time python-control `StateSpace`.

    Its states and its outputs, which are what the law reads, are deviations from the equilibrium.
    Delayed actions are states too, and parameters are at the middle of their ranges. The inputs add
    to the actions that reach the plant. Of several laws, it has the one at the equilibrium.
    """
    control = import_extra("control", "control", "A python-control system")
    opened, plant = controlled_plant(controller, env, "A state-space system")
    if not plant.linear:
        raise DistillError(f"{plant.name} is nonlinear, so it has no state-space system.")
    if (loop := ClosedLoop(plant, law_of(opened))).law.switches:
        point = operating_point(loop)
        if not point.at_rest or point.on_boundary:
            raise DistillError(
                "This loop does not come to rest inside one region. Give one of controller.laws."
            )
        loop = loop.under(loop.law.local(point.region))
    names, n, middle = plant.interface, loop.moving, loop.initial.mean(0)[None]
    local = linearise(loop, middle, unsaturated(NUMPY_DUALS))[0]
    readings = loop.read(seeded(middle, n), seeded(loop.calm(middle), n, n), NUMPY_DUALS)
    states, inputs, outputs = (
        [name.replace(".", "_") for name in group]
        for group in (plant.state_names + loop.memory, names.action_names, names.state_names)
    )
    A, B, C = local.M[:n, :n], local.B[:n], jacobian(readings, n)[0]
    return control.ss(A, B, C, 0, names.dt or True, states=states, inputs=inputs, outputs=outputs)
