"""What a check of safety can find."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Proved:
    """For all time, from every start in the initial box, under every disturbance."""


@dataclass(frozen=True)
class Unknown:
    """Why there is no proof. `start` and `step` point at a likely failure, if one is in sight."""

    reason: str
    step: int = 0
    start: np.ndarray | None = None
    saturates: bool = False


@dataclass(frozen=True)
class Violation:
    """An episode that was run: from `state`, it breaks `bound` at `step`."""

    state: list[float]
    bound: str
    step: int
    reset_seed: int


@dataclass(frozen=True)
class Refuted(Violation):
    """A law's violation, at one gain of the actuator."""

    gain: float


Verdict = Proved | Refuted | Unknown
