"""`certify`: prove that a controller keeps its plant safe, or show a start from which it fails."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from distill.analysis.proof import Doubt, actuator_gains, prove
from distill.analysis.sampling import Failure, demanding_starts, long_run, replay
from distill.analysis.stability import delay_margin, gain_margin, linearise
from distill.controller import LinearController
from distill.core.devices import resolve_device
from distill.core.errors import DistillError, import_extra
from distill.core.files import PathLike
from distill.core.progress import progress
from distill.core.schema import validate
from distill.core.settings import FitSettings
from distill.opening import controlled_plant
from distill.sim.kernels.rollouts import Rollouts, Starts
from distill.sim.plant import Plant
from distill.sim.resolve import EnvLike

MAX_REPLAY = 200_000


@dataclass(frozen=True)
class Certificate:
    """The verdict, and the closed loop linearised at its equilibrium.

    `counterexample` is a starting state, and `failure` says how it fails: `bound`, `step`,
    `reset_seed` and `gain`. Eigenvalues are [real, imaginary], largest first. `gain_margin` is
    [low, high] and `delay_margin` is in steps; both are None unless the equilibrium is stable.
    """

    verdict: Literal["proved", "refuted", "unknown"]
    reason: str
    gains: list[float]
    spectral_radius: float
    eigenvalues: list[list[float]]
    equilibrium: list[float] | None
    gain_margin: list[float] | None
    delay_margin: float | None
    counterexample: list[float] | None
    failure: dict[str, Any] | None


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
    where = resolve_device(str(device))
    law, plant = controlled_plant(controller, env, "certify")
    gains, loop = actuator_gains(margin), linearise(plant, law.matrix)
    doubts = {gain: doubt for gain in gains if (doubt := prove(plant, law.matrix, gain))}
    failure = _find_failure(plant, law.matrix, doubts, seed, where) if doubts else None
    verdict: Literal["proved", "refuted", "unknown"]
    if not doubts:
        verdict, reason = "proved", "no start in the initial box ever leaves the safe box"
        reason += ", whatever the disturbance" * bool(len(plant.disturbed))
    elif failure:
        verdict, reason = "refuted", f"one start breaks {failure.bound} at step {failure.step}"
    else:
        reason = next(iter(doubts.values())).reason
        verdict, reason = (
            "unknown",
            f"{reason}; no simulated start failed in {long_run(plant):,} steps",
        )
    return Certificate(
        verdict,
        reason,
        gains,
        loop.spectral_radius(),
        [[float(value.real), float(value.imag)] for value in loop.eigenvalues()],
        None if loop.equilibrium is None else loop.equilibrium.tolist(),
        gain_margin(loop),
        delay_margin(loop),
        failure.state if failure else None,
        failure._asdict() if failure else None,
    )


def _find_failure(
    plant: Plant, matrix: np.ndarray, doubts: dict[float, Doubt], seed: int, device: torch.device
) -> Failure | None:
    """Try the corners that the proof points at, then sample. Only a replayed failure counts."""
    for gain, doubt in doubts.items():
        if doubt.start is not None and doubt.step < MAX_REPLAY:
            start = Starts(doubt.start[None], np.array([seed]), np.array([gain]))
            if failure := replay(plant, matrix, start, doubt.step + 1000):
                return failure
    progress("looking for a start that fails")
    starts = demanding_starts(plant, list(doubts), np.random.default_rng(seed))
    rollouts = Rollouts(plant, device, torch.float64)
    outcome = rollouts.once(torch.tensor(matrix[None], device=device), starts, long_run(plant))
    lengths = outcome.length.where(outcome.left, torch.inf)[0].cpu().numpy()
    for index in np.argsort(lengths, kind="stable")[: min(np.isfinite(lengths).sum(), 8)]:
        if failure := replay(plant, matrix, starts.pick(np.array([index])), long_run(plant)):
            return failure
    return None


def closed_loop_system(
    controller: LinearController | PathLike, *, env: EnvLike | None = None
) -> Any:
    """A linear plant's unsaturated closed loop, as a discrete-time python-control `StateSpace`.

    States and outputs are deviations from the equilibrium, and the inputs add to the actions.
    """
    control = import_extra("control", "control", "A python-control system")
    law, plant = controlled_plant(controller, env, "A state-space system")
    if not plant.linear:
        raise DistillError(f"{plant.name} is nonlinear, so it has no state-space system.")
    n, names = plant.interface.states, plant.interface
    A, B = plant.transition[:, :n], plant.transition[:, n:-1]
    states, inputs = (
        [name.replace(".", "_") for name in group]
        for group in (names.state_names, names.action_names)
    )
    return control.ss(
        A + B @ law.weights,
        B,
        np.eye(n),
        0,
        names.dt or True,
        states=states,
        inputs=inputs,
        outputs=states,
    )
