"""The table of operations that writes kernel code, for any dialect of vector arithmetic.

Only numbers and generated names reach the code. Every value is a vector with one lane per start.
Zero coefficients are dropped, and equal subexpressions are computed once.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any

import numpy as np

from distill.core.operations import Extra, Operations

# A dialect gives each primitive as a format string, or as a function that emits other primitives.
Dialect = Mapping[str, "str | Callable[..., str]"]


def _flat(nested: Any) -> list[Any]:
    return (
        [leaf for item in nested for leaf in _flat(item)]
        if isinstance(nested, list | tuple)
        else [nested]
    )


class Emitter:
    """Writes one assignment per primitive, and returns the name assigned to."""

    def __init__(self, dialect: Dialect, dtype: str) -> None:
        self.dialect, self.dtype, self.largest = dialect, dtype, float(np.finfo(dtype).max)
        self.constants: dict[float, str] = {}
        self._lines: list[str] = []
        self._known: dict[str, str] = {}
        self._count = 0

    def const(self, value: float) -> str:
        return self.constants.setdefault(float(value), f"k{len(self.constants)}")

    def __call__(self, op: str, *args: str | float) -> str:
        names = list(map(self._name, args))
        if op == "mul" and self.const(1) in names:
            return names[names[0] == self.const(1)]
        form = self.dialect[op]
        if not isinstance(form, str):
            return form(self, *names)
        text = form.format(*names)
        if text not in self._known:
            self._known[text] = self._fresh()
            self._lines.append(f"{self._known[text]} = {text}")
        return self._known[text]

    def _assign(self, names: Any, values: Any) -> str:
        """All at once. Both are scalars, nested alike."""
        changed = {a: b for a, b in zip(_flat(names), _flat(values), strict=True) if a != b}
        copies = [str(self.dialect["copy"]).format(self._name(b)) for b in changed.values()]
        return f"{', '.join(changed)}, = {', '.join(copies)},"

    def _name(self, value: str | float) -> str:
        return value if isinstance(value, str) else self.const(value)

    def block(self, names: Any, values: Any) -> list[str]:
        """The lines so far, ending with the values assigned to the names."""
        lines = [*self._lines, self._assign(names, values)]
        self._lines, self._known = [], {}
        return lines

    def repeat(self, count: int, body: Callable[..., Any], carried: tuple[Any, ...]) -> Any:
        if count == 1:
            return body(*carried)
        names = [
            [self._fresh() for _ in item] if isinstance(item, list) else self._fresh()
            for item in carried
        ]
        outer, known = [*self._lines, self._assign(names, carried)], self._known
        self._lines, self._known = [], dict(known)
        inner = self.block(names, body(*names))
        self._lines = [
            *outer,
            f"for {self._fresh()} in range({count}):",
            *(f"    {line}" for line in inner),
        ]
        self._known = known
        return names

    def _fresh(self) -> str:
        self._count += 1
        return f"t{self._count}"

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

    def affine(self, weights: Any, bias: Any, vector: list[str], extra: Extra = ()) -> list[str]:
        """The coefficients are numbers, of which zeros are dropped, or names."""
        added: dict[int, list[str]] = defaultdict(list)
        for rows, values in reversed(extra):
            for row, value in zip(np.atleast_1d(rows), np.atleast_1d(values).tolist(), strict=True):
                added[row].append(value)
        result = []
        for index, (row, offset) in enumerate(zip(weights, bias, strict=True)):
            # Plain terms first, so that each product fuses with its addition.
            pairs = [(k, name) for k, name in zip(row, vector, strict=True) if k]
            pairs += [(1, offset) if isinstance(offset, str) else (offset, self.const(1))]
            pairs.sort(key=lambda pair: pair[0] != 1)
            result.append(self.total(added[index] + [self("mul", k, x) for k, x in pairs if k]))
        return result

    def clip(self, vector: list[str], lows: np.ndarray, highs: np.ndarray) -> list[str]:
        result = []
        for x, low, high in zip(vector, lows, highs, strict=True):
            x = self("greater", x, low) if low > -self.largest else x
            result.append(self("lesser", x, high) if high < self.largest else x)
        return result

    def rounded(self, vector: list[str], steps: np.ndarray, shares: list[str]) -> list[str]:
        return [
            self("mul", self("rint", self("mul", x, 1 / step)), step) if step else x
            for x, step in zip(vector, steps, strict=True)
        ]

    def switch(self, vector: list[str], count: int) -> list[str]:
        size = len(vector) // count
        best = vector[:size]
        for first in range(size, len(vector), size):
            pairs = zip(best, vector[first : first + size], strict=True)
            best = [self("if_ge", best[0], vector[first], *pair) for pair in pairs]
        return best[1:]

    def room(
        self, vector: list[str], lows: np.ndarray, highs: np.ndarray, units: np.ndarray
    ) -> str:
        """Entries that share a bound share its arithmetic. NaN is left to the caller."""
        groups: dict[tuple[int, float, float], list[str]] = defaultdict(list)
        for x, low, high, unit in zip(vector, lows, highs, units, strict=True):
            if low == -high and high < math.inf:
                groups[1, high, unit].append(self("abs", x))
            else:
                for side, bound in ((-1, low), (1, high)):
                    if math.isfinite(bound):
                        groups[side, bound, unit].append(x)
        rooms = []
        for (side, bound, unit), names in groups.items():
            worst = reduce(partial(self, "greater" if side > 0 else "lesser"), names)
            gap = self("sub", bound, worst) if side > 0 else self("sub", worst, bound)
            rooms.append(self("mul", gap, 1 / unit))
        return reduce(partial(self, "lesser"), rooms) if rooms else self.const(self.largest)

    def operations(self) -> Operations:
        """A scalar is a name, and a vector is a list of names."""
        return {name: partial(self, name) for name in self.dialect} | {
            "const": self.const,
            "inv": partial(self, "div", 1),
            "pow": self.power,
            "entries": list,
            "join": operator.add,
            "part": lambda vector, first, end: vector[first:end],
            "scale": lambda k, vector: [self("mul", k, x) for x in vector],
            "shift": lambda v, k, w: [
                self("add", a, self("mul", k, b)) for a, b in zip(v, w, strict=True)
            ],
            "repeat": self.repeat,
            "affine": self.affine,
            "clip": self.clip,
            "round": self.rounded,
            "switch": self.switch,
            "room": self.room,
        }
