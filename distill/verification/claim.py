"""What a verdict covers. Every summary, report and export prints it from here."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from distill.laws.arithmetic import NumberType
from distill.loops.closed_loop import GAIN, ClosedLoop
from distill.loops.shielded import can_be_kept
from distill.plants.plant import Plant
from distill.plants.ranges import Range
from distill.plants.requirements import Condition

TimeModel = Literal["continuous", "euler", "discrete"]
_ROUNDING = "with the rounding of the coefficients and the readings and each operation"


@dataclass(frozen=True)
class ShieldClaim:
    """Whatever is proposed to the guard, it `keeps` some of a claim, and `cannot_keep` the rest.

    That is so in every episode from the claim's start. Where it holds from `every_passing_pair`, it
    is so from any reading and action that pass, too.
    """

    keeps: list[str]
    cannot_keep: list[str]
    every_passing_pair: bool

    def facts(self, quote: Callable[[str], str]) -> dict[str, str]:
        covers = "any proposals: in every episode from the start"
        if self.every_passing_pair:
            covers += " and from every reading and action that pass"
        found = {
            "shield faces": covers,
            "shield must keep": " and ".join(map(quote, self.keeps)) or "nothing",
        }
        if self.cannot_keep:
            found["shield cannot keep"] = " and ".join(map(quote, self.cannot_keep))
        return found


@dataclass(frozen=True)
class Claim:
    """All that `holds`, from every `start`, for every constant within its entry of `ranges` and all
    `signals` within theirs, up to the time `until`, or for ever where that is None."""

    holds: list[str]
    time_model: TimeModel
    dt: float | None
    until: float | None  # in seconds, or without a dt in steps
    start: list[Range]
    ranges: list[Range]
    signals: list[Range]
    arithmetic: Literal["real"] | NumberType  # of the law and its guard
    resolutions: dict[str, float] = field(default_factory=dict)  # of the sensors that round
    delays: dict[str, int] = field(default_factory=dict)  # of the actions that are late, in samples
    shield: ShieldClaim | None = None

    @classmethod
    def of(cls, loop: ClosedLoop) -> "Claim":
        plant, dt = loop.plant, loop.plant.interface.dt
        box = zip(plant.state_names, *plant.safe.bounds.tolist(), strict=True)
        holds = [text for text in (_bounded(*each) for each in box) if text]
        steps = plant.sensors.resolution.tolist() if plant.sensors else []
        delays = zip(plant.interface.action_names, plant.delays, strict=True)
        shield = None
        if loop.shield:
            timed = [(_with_window(each, plant), can_be_kept(each)) for each in plant.requirements]
            shield = ShieldClaim(
                holds + [text for text, kept in timed if kept],
                [text for text, kept in timed if not kept],
                every_passing_pair=loop.shield.leeway(loop.law) is None,
            )
        return cls(
            holds + [_with_window(each, plant) for each in plant.requirements],
            "continuous" if plant.continuous else "euler" if dt else "discrete",
            dt,
            None if plant.endless else time_of(plant.last_step, dt),
            list(map(Range, plant.state_names, *plant.initial.tolist())),
            list(loop.constants),
            [each for each in loop.signals if each.low < each.high],
            loop.law.arithmetic.number_type if loop.law.arithmetic else "real",
            {
                name: step
                for name, step in zip(plant.interface.state_names, steps, strict=False)
                if step
            },
            {name: delay for name, delay in delays if delay},
            shield,
        )

    @property
    def gains(self) -> list[float]:
        """The actuator's least and greatest."""
        return next(([low, high] for name, low, high in self.ranges if name == GAIN), [1.0, 1.0])

    def span(self, until: float | None) -> str:
        if until is None:
            return "for all time"
        return f"for the first {until:.15g} {'s' if self.dt else 'steps'}"

    @property
    def in_time_model(self) -> str:
        if self.time_model == "euler":
            return f"under Euler steps of {self.dt:.15g} s"
        return f"in {self.time_model} time"

    @property
    def at_constants(self) -> str:
        """A clause to go on a sentence with. It is empty where no constant has a range."""
        if len(self.ranges) > 1:
            return f", at every value in its {len(self.ranges)} ranges"
        return "".join(
            f", at every {name} from {low:.15g} to {high:.15g}" for name, low, high in self.ranges
        )

    def facts(self, quote: Callable[[str], str] = str) -> dict[str, str]:
        """All of it in words. `quote` is applied to text from the plant's file; the rest has no
        comma and no semicolon."""

        def listed(ranges: list[Range]) -> str:
            each = (f"{quote(name)} from {low:.15g} to {high:.15g}" for name, low, high in ranges)
            return " and ".join(each) or "none"

        models = {
            "continuous": f"continuous: every instant with samples {self.dt or 0:.15g} s apart",
            "euler": f"Euler steps of {self.dt or 0:.15g} s: the samples only",
            "discrete": "discrete: the dynamics give the next state and not its rate",
        }
        arithmetics = {
            "real": "real numbers: the rounding of deployed code is not covered",
            "float64": f"float64: {_ROUNDING} while no reading overflows",
            "float32": f"float32: {_ROUNDING}",
            "int32": f"int32: {_ROUNDING} and with saturation",
        }
        rounded = (f"{quote(name)} in steps of {k:.15g}" for name, k in self.resolutions.items())
        late = (f"{quote(name)} by {k} sample{'s' * (k > 1)}" for name, k in self.delays.items())
        hardware = {"readings": " and ".join(rounded), "delay": " and ".join(late)}
        return {
            "requires": " and ".join(map(quote, self.holds)),
            "time": self.span(self.until),
            "time model": models[self.time_model],
            "start": listed(self.start),
            "ranges": listed(self.ranges),
            "signals": listed(self.signals),
            **{key: text for key, text in hardware.items() if text},
            **(self.shield.facts(quote) if self.shield else {}),
            "arithmetic": arithmetics[self.arithmetic],
        }


def time_of(steps: float, dt: float | None) -> float:
    """3 steps of 0.1 s are 0.3 s."""
    return float(f"{steps * (dt or 1):.15g}")


def _bounded(name: str, low: float, high: float) -> str:
    if math.isinf(low) and math.isinf(high):
        return ""
    below, above = (
        f"{low:.15g} <= " if low > -math.inf else "",
        f" <= {high:.15g}" if high < math.inf else "",
    )
    return below + name + above


def _with_window(each: Condition, plant: Plant) -> str:
    dt, window = plant.interface.dt, each.window
    first, last, unit = time_of(window.first, dt), time_of(window.last, dt), "s" if dt else "steps"
    if window.some:
        return f"({each.holds}) by {last:.15g} {unit}"
    if last < math.inf:
        return f"({each.holds}) from {first:.15g} to {last:.15g} {unit}"
    return f"({each.holds}) from {first:.15g} {unit} on" if first else f"({each.holds})"
