"""What a check of safety can find."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Proved:
    """For all time, from every start in the initial box, under every disturbance."""


@dataclass(frozen=True)
class Unknown:
    """Why there is no proof. At `step`, the worst case either saturates or leaves the box."""

    reason: str
    step: int = 0
    saturates: bool = False

    @property
    def fails(self) -> bool:
        """Until an action saturates the worst case is exact, so some episode really leaves."""
        return self.step > 0 and not self.saturates


@dataclass(frozen=True)
class Sampled(Unknown):
    """There is no proof, but no start failed in runs that were long enough for the loop."""


@dataclass(frozen=True)
class Violation:
    """An episode that was run: from `state`, it breaks `bound` at `step`."""

    state: list[float]
    bound: str
    step: int
    reset_seed: int


@dataclass(frozen=True)
class Refuted(Violation):
    """A law's violation, at one gain of the actuator, and under a `Schedule` given as text."""

    gain: float
    disturbance: str | None


Verdict = Proved | Refuted | Unknown
