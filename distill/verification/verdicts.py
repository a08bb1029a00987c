"""What a check of safety can find, and the one form in which that is stored and printed."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from distill.laws.file import Safety
from distill.loops.scenarios import Scenario
from distill.plants.plant import Plant
from distill.verification.claim import Claim, time_of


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

    @classmethod
    def of(
        cls, plant: Plant, start: np.ndarray, bound: str, steps: float, reset_seed: int
    ) -> "Violation":
        time = steps * dt if (dt := plant.interface.dt) else None
        return cls(start.tolist(), bound, math.ceil(steps), reset_seed, time)


@dataclass(frozen=True)
class Proved:
    pieces: int  # of the initial box
    # Boxes [2, ·] around the plant's states and all memory, in the sets that each proof followed.
    reach: tuple[np.ndarray, ...] = field(default=(), compare=False)

    def __add__(self, other: "Proved") -> "Proved":
        return Proved(self.pieces + other.pieces, self.reach + other.reach)


@dataclass(frozen=True)
class Refuted:
    scenario: Scenario
    violation: Violation
    replay: dict[str, Any]  # the keywords with which `evaluate` meets the scenario


@dataclass(frozen=True)
class Unknown:
    """There is neither a proof nor a failure to replay."""

    reason: str
    covered: int = 0  # the steps for which it is proved all the same
    pieces: int = 0  # that closed
    restless: bool = False  # whether the loop lacks a safe and stable equilibrium
    sampled: bool = False  # whether no scenario failed in runs that were long enough for the loop
    starved: bool = False  # whether the budget ran out before any piece was followed
    # Where it is sampled: boxes as in `Proved`, and whether something that the law reads was still
    # moving outward in the longest run.
    reach: tuple[np.ndarray, ...] = field(default=(), compare=False)
    drifts: bool = False


Verdict = Proved | Refuted | Unknown


def safety_of(verdict: Verdict) -> Safety:
    """As a controller's file has it."""
    if isinstance(verdict, Proved):
        return "proved"
    return "sampled" if isinstance(verdict, Unknown) and verdict.sampled else "unsafe"


@dataclass(frozen=True)
class Statement:
    """A verdict on a `claim`.

    It is proved up to the time `until`, which is None for ever, in so many `pieces`. `gains` are
    the least and the greatest of the actuator.
    """

    verdict: Literal["proved", "refuted", "unknown"]
    reason: str
    claim: Claim
    until: float | None
    gains: list[float]
    pieces: int

    @classmethod
    def of(cls, verdict: Verdict, claim: Claim) -> "Statement":
        model = claim.in_time_model
        if isinstance(verdict, Refuted):
            found, start = verdict.violation, verdict.scenario.start
            cause = "what its shield lets pass" if "proposals" in verdict.replay else "one start"
            reason = f"{cause} breaks {found.bound} {when(found.step, found.time)}, {model}"
            constants = zip(claim.ranges, start[len(start) - len(claim.ranges) :], strict=True)
            reason += at_values({each.name: value for each, value in constants}, ", at ")
            return cls("refuted", reason, claim, 0.0, claim.gains, 0)
        if isinstance(verdict, Unknown):
            until = time_of(verdict.covered, claim.dt)
            so_far = f"it holds {claim.span(until)} only: " if until else ""
            return cls(
                "unknown",
                f"{model}, {so_far}{verdict.reason}",
                claim,
                until,
                claim.gains,
                verdict.pieces,
            )
        signals = ", under every signal within its bound" if claim.signals else ""
        scope = f"{claim.span(claim.until)}{signals}, {model}{claim.at_constants}"
        reason = f"every start in the initial box is safe {scope}"
        if claim.shield and claim.shield.keeps:
            reason += "; and its shield holds, whatever is proposed"
        return cls("proved", reason, claim, claim.until, claim.gains, verdict.pieces)


def at_values(constants: dict[str, float], lead: str = " at ") -> str:
    """A clause to go on a sentence with, or nothing where there are no constants."""
    listed = ", ".join(f"{name} = {value:.6g}" for name, value in constants.items())
    return listed and lead + listed


def when(step: int, time: float | None) -> str:
    return f"at step {step}" + (f" ({time:.4g} s)" if time is not None else "")
