"""What a check of safety can find."""

import math
from dataclasses import dataclass

import numpy as np

from distill.plants.plant import Plant


@dataclass(frozen=True)
class Proved:
    """For all time, from every start in the initial box, under every disturbance."""


@dataclass(frozen=True)
class Unknown:
    """Why there is no proof. At `step`, the worst case saturates, leaves the box, or comes too near
    to it between samples."""

    reason: str
    step: int = 0
    saturates: bool = False
    between: bool = False

    @property
    def fails(self) -> bool:
        """Until an action saturates the worst case is exact, so some episode really leaves."""
        return self.step > 0 and not (self.saturates or self.between)


@dataclass(frozen=True)
class Sampled(Unknown):
    """There is no proof, but no start failed in runs that were long enough for the loop."""


@dataclass(frozen=True)
class Violation:
    """An episode that was run: from `state`, it breaks `bound` in the period that ends at `step`.

    `bound` is a face of the safe box or a requirement, and `time` is in seconds, given a dt.
    """

    state: list[float]
    bound: str
    step: int
    reset_seed: int
    time: float | None

    @staticmethod
    def of(
        plant: Plant, start: np.ndarray, bound: str, steps: float, reset_seed: int
    ) -> "Violation":
        time = steps * dt if (dt := plant.interface.dt) else None
        return Violation(start.tolist(), bound, math.ceil(steps), reset_seed, time)


@dataclass(frozen=True)
class Refuted(Violation):
    """A law's violation, at one gain of the actuator, and under a `Schedule` given as text."""

    gain: float
    disturbance: str | None
    horizon: int  # that a replay needs


def when(step: int, time: float | None) -> str:
    return f"at step {step}" + (f" ({time:.4g} s)" if time is not None else "")


Verdict = Proved | Refuted | Unknown
