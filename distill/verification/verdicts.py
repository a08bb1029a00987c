"""What a check of safety can find."""

import math
from dataclasses import dataclass

import numpy as np

from distill.plants.plant import Plant


@dataclass(frozen=True)
class Proved:
    """From every start in the initial box, under every disturbance."""

    until: int | None = None  # the step by which every requirement has ended; None for ever
    pieces: int = 1
    interval: bool = False  # for every gain between those asked for


@dataclass(frozen=True)
class Unknown:
    """Why there is no proof. At `step`, the worst case saturates, leaves the box, or comes too near
    to it between samples."""

    reason: str
    step: int = 0
    saturates: bool = False
    between: bool = False
    covered: int = 0  # the steps for which it is proved all the same
    pieces: int = 0
    interval: bool = False

    def came_near(self, plant: Plant) -> bool:
        """Whether some piece closed, or all of them held for half of the time that is named."""
        return bool(self.pieces) or 2 * self.covered >= max(plant.last_step, 1)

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


Verdict = Proved | Refuted | Unknown


def actuator_gains(tolerance: float) -> list[float]:
    return [1.0, 1 - tolerance, 1 + tolerance] if tolerance else [1.0]


@dataclass(frozen=True)
class Coverage:
    """What a verdict's proof covers: times in the plant's own unit, with None for ever, and the
    actuator's gains as [low, high], or as the three that were checked."""

    until: float | None
    gains: list[float]
    pieces: int

    @classmethod
    def of(cls, verdict: Verdict, plant: Plant, tolerance: float) -> "Coverage":
        if isinstance(verdict, Refuted):
            return cls(0.0, actuator_gains(tolerance), 0)
        steps = verdict.until if isinstance(verdict, Proved) else verdict.covered
        until = None if steps is None else float(f"{steps * (plant.interface.dt or 1):.15g}")
        gains = [1 - tolerance, 1 + tolerance] if verdict.interval else actuator_gains(tolerance)
        return cls(until, gains, verdict.pieces)

    def time_in_words(self, plant: Plant) -> str:
        unit = "s" if plant.interface.dt else "steps"
        return "for all time" if self.until is None else f"for the first {self.until:g} {unit}"

    def gains_in_words(self) -> str:
        """Nothing where the gain is just 1."""
        low, high = min(self.gains), max(self.gains)
        if len(self.gains) == 3:
            return f", at actuator gains of 1 and 1 ± {high - 1:.6g}, but not those between"
        return f", at every actuator gain from {low:g} to {high:g}" * (low < high)


def when(step: int, time: float | None) -> str:
    return f"at step {step}" + (f" ({time:.4g} s)" if time is not None else "")
