"""A plant's closed loop as straight-line code, for any dialect of vector arithmetic.

Only numbers and generated names reach the code. Every value is a vector with one lane per start.
Zero coefficients are dropped, and equal subexpressions are computed once.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from distill.sim.expressions import Operations, evaluate
from distill.sim.plant import EDGE, Plant

# A dialect gives each primitive as a format string, or as a function that emits other primitives.
Dialect = Mapping[str, "str | Callable[..., str]"]


class Emitter:
    """Writes one assignment per primitive, and returns the name assigned to."""

    def __init__(self, dialect: Dialect, dtype: str) -> None:
        self.dialect, self.dtype = dialect, dtype
        self.constants: dict[float, str] = {}
        self._lines: list[str] = []
        self._known: dict[str, str] = {}
        self._count = 0

    def const(self, value: float) -> str:
        return self.constants.setdefault(float(value), f"k{len(self.constants)}")

    def __call__(self, op: str, *args: str | float) -> str:
        names = [arg if isinstance(arg, str) else self.const(arg) for arg in args]
        if op == "mul" and self.const(1) in names:
            return names[names[0] == self.const(1)]
        form = self.dialect[op]
        if not isinstance(form, str):
            return form(self, *names)
        text = form.format(*names)
        if text not in self._known:
            self._known[text] = f"t{self._count}"
            self._lines.append(f"t{self._count} = {text}")
            self._count += 1
        return self._known[text]

    def block(self, results: Mapping[str, str]) -> list[str]:
        """The lines so far, ending with `results` assigned all at once."""
        lines = [*self._lines, f"{', '.join(results)}, = {', '.join(results.values())},"]
        self._lines, self._known = [], {}
        return lines

    def total(self, terms: list[str]) -> str:
        return reduce(partial(self, "add"), terms) if terms else self.const(0)

    def power(self, base: str, exponent: str) -> str:
        value = next((v for v, name in self.constants.items() if name == exponent), math.nan)
        if not (abs(value) <= 1 << 20 and value % 1 == 0):
            return self("exp", self("mul", exponent, self("log", base)))
        result = self.const(1)
        for bit in f"{int(abs(value)):b}":
            result = self("mul", result, result)
            result = self("mul", result, base) if bit == "1" else result
        return self("div", 1, result) if value < 0 else result

    def tanh(self, x: str) -> str:
        return self("sub", 1, self("div", 2, self("add", self("exp", self("add", x, x)), 1)))

    def operations(self) -> Operations:
        direct = ("add", "mul", "min", "max", "sin", "cos", "exp", "log", "sqrt", "abs")
        return {name: partial(self, name) for name in direct} | {
            "const": self.const,
            "inv": partial(self, "div", 1),
            "pow": self.power,
            "tan": lambda x: self("div", self("sin", x), self("cos", x)),
            "tanh": self.tanh,
        }


@dataclass(frozen=True)
class ClosedLoop:
    """The code reads states `x0…`, coefficients `w0…`, `gain`, and each step's noise `d0…`.

    It leaves the results in `cost`, `margin` and `length`.
    """

    constants: dict[str, float]
    before: list[str]
    step: list[str]


def closed_loop(plant: Plant, dialect: Dialect, dtype: str) -> ClosedLoop:
    emit = Emitter(dialect, dtype)
    actions, largest = plant.interface.actions, float(np.finfo(dtype).max)
    x = [f"x{i}" for i in range(plant.interface.states)]
    v = [f"v{j}" for j in range(actions.size)]
    zero = emit.const(0)
    start = {"cost": zero, "length": zero, "margin": emit.const(largest)}
    before = emit.block(dict(zip(v, _law(emit, x, len(v)), strict=True)) | start)

    u = []
    for action, low, high in zip(v, actions.low, actions.high, strict=True):
        action = emit("greater", action, low) if low > -largest else action
        action = emit("lesser", action, high) if high < largest else action
        u.append(emit("mul", "gain", action))
    after = _next_state(emit, plant, x, u)
    cost = evaluate(plant.cost, after + u, emit.operations())
    wanted = _law(emit, after, len(v))
    # 0 · inf is NaN, so the first action stops being finite as soon as any state does.
    room = emit("if_ge", largest, emit("abs", wanted[0]), _room(emit, plant, after), -largest)
    results = {
        "cost": emit("if_ge", "margin", -EDGE, emit("add", "cost", cost), "cost"),
        "length": emit("if_ge", "margin", -EDGE, emit("add", "length", 1), "length"),
        "margin": emit("lesser", "margin", room),
    }
    step = emit.block(dict(zip(x + v, after + wanted, strict=True)) | results)
    constants = {name: float(np.clip(k, -largest, largest)) for k, name in emit.constants.items()}
    return ClosedLoop(constants, before, step)


def _law(emit: Emitter, x: list[str], count: int) -> list[str]:
    rows = ([f"w{j * (len(x) + 1) + i}" for i in range(len(x) + 1)] for j in range(count))
    return [emit.total([w[-1], *map(partial(emit, "mul"), w, x)]) for w in rows]


def _next_state(emit: Emitter, plant: Plant, x: list[str], u: list[str]) -> list[str]:
    after = []
    noise = {int(state): f"d{k}" for k, state in enumerate(plant.disturbed)}
    for i, row in enumerate(plant.transition):
        terms = [noise[i]] if i in noise else []
        if i in plant.nonlinear:
            terms.append(evaluate(plant.nonlinear[i], x + u, emit.operations()))
        # Plain terms first, so that each product fuses with its addition; actions are ready last.
        pairs = [(k, name) for k, name in zip(row, [*x, *u, emit.const(1)], strict=True) if k]
        pairs.sort(key=lambda pair: pair[0] != 1)
        after.append(emit.total(terms + [emit("mul", k, name) for k, name in pairs]))
    return after


def _room(emit: Emitter, plant: Plant, x: list[str]) -> str:
    """The least scaled distance to a face. States that share a bound share its arithmetic."""
    groups: dict[tuple[int, float, float], list[str]] = defaultdict(list)
    for name, (low, high), scale in zip(x, plant.safe.T, plant.scale, strict=True):
        if low == -high and high < math.inf:
            groups[1, high, scale].append(emit("abs", name))
        else:
            for side, bound in ((-1, low), (1, high)):
                if math.isfinite(bound):
                    groups[side, bound, scale].append(name)
    rooms = []
    for (side, bound, scale), names in groups.items():
        worst = reduce(partial(emit, "greater" if side > 0 else "lesser"), names)
        gap = emit("sub", bound, worst) if side > 0 else emit("sub", worst, bound)
        rooms.append(emit("mul", gap, 1 / scale))
    return reduce(partial(emit, "lesser"), rooms) if rooms else "margin"


def indent(lines: list[str], levels: int) -> str:
    return "\n".join("    " * levels + line for line in lines)
