"""Rates of change by the chain rule, as a table of operations over any other table."""

from collections.abc import Callable
from typing import Any, NamedTuple

from distill.core.operations import Extra, Operations


class Moving(NamedTuple):
    """A scalar or a vector, and its rate of change."""

    value: Any
    rate: Any


def with_rates(table: Operations) -> Operations:
    """Across a kink, a rate is any between the two sides'. Across a jump it has no value."""
    const, known = table["const"], table["known"]

    def add(a: Any, b: Any) -> Any:
        return b if known(a) == 0 else a if known(b) == 0 else table["add"](a, b)

    def times(a: Any, b: Any) -> Any:
        """A constant's rate is zero, and most terms are one of those."""
        return const(0) if 0 in (known(a), known(b)) else table["mul"](a, b)

    def scaled(k: float, x: Any) -> Any:
        return times(const(k), x)

    def one_plus_square(sign: float, x: Any) -> Any:
        return add(const(1), scaled(sign, times(x, x)))

    def undefined_at_zero(x: Any) -> Any:
        return table["mul"](const(0), table["inv"](x))

    slopes: dict[str, Callable[[Any, Any], Any]] = {  # from the argument x and the value y
        "sin": lambda x, y: table["cos"](x),
        "cos": lambda x, y: scaled(-1, table["sin"](x)),
        "tan": lambda x, y: one_plus_square(1, y),
        "asin": lambda x, y: table["inv"](table["sqrt"](one_plus_square(-1, x))),
        "acos": lambda x, y: scaled(-1, slopes["asin"](x, y)),
        "atan": lambda x, y: table["inv"](one_plus_square(1, x)),
        "sinh": lambda x, y: table["cosh"](x),
        "cosh": lambda x, y: table["sinh"](x),
        "tanh": lambda x, y: one_plus_square(-1, y),
        "exp": lambda x, y: y,
        "log": lambda x, y: table["inv"](x),
        "sqrt": lambda x, y: scaled(0.5, table["inv"](y)),
        "inv": lambda x, y: scaled(-1, times(y, y)),
        "abs": lambda x, y: table["sign"](x),
        "sign": lambda x, y: undefined_at_zero(x),
    }

    def unary(name: str) -> Callable[[Moving], Moving]:
        def apply(a: Moving) -> Moving:
            value = table[name](a.value)
            return Moving(value, times(slopes[name](a.value, value), a.rate))

        return apply

    def extreme(name: str, side: float) -> Callable[[Moving, Moving], Moving]:
        def apply(a: Moving, b: Moving) -> Moving:
            first = scaled(side, table["sign"](add(a.value, scaled(-1, b.value))))
            swing = times(first, add(a.rate, scaled(-1, b.rate)))
            return Moving(
                table[name](a.value, b.value), scaled(0.5, add(add(a.rate, b.rate), swing))
            )

        return apply

    def power(base: Moving, exponent: Moving) -> Moving:
        if (k := known(exponent.value)) is None:
            return own["exp"](own["mul"](exponent, own["log"](base)))
        # k − 1 must be exact, so other exponents go by x^k / x.
        value = table["pow"](base.value, exponent.value)
        whole = k % 1 == 0 and 1 <= k < 2**50
        lower = (
            table["pow"](base.value, const(k - 1))
            if whole
            else times(value, table["inv"](base.value))
        )
        return Moving(value, times(scaled(k, lower), base.rate))

    def angle(y: Moving, x: Moving) -> Moving:
        # x + √(x² + y²) is zero just on the cut, where the angle jumps.
        square = add(times(x.value, x.value), times(y.value, y.value))
        turn = add(times(x.value, y.rate), scaled(-1, times(y.value, x.rate)))
        cut = undefined_at_zero(add(x.value, table["sqrt"](square)))
        return Moving(table["atan2"](y.value, x.value), add(times(turn, table["inv"](square)), cut))

    def affine(weights: Any, bias: Any, v: Moving, extra: Extra = ()) -> Moving:
        values, rates = ([(rows, part[side]) for rows, part in extra] for side in (0, 1))
        return Moving(
            table["affine"](weights, bias, v.value, values),
            table["affine"](weights, 0 * bias, v.rate, rates),
        )

    own: Operations = {
        **{name: unary(name) for name in slopes},
        "const": lambda value: Moving(const(value), const(0)),
        "known": lambda a: known(a.value),
        "add": lambda a, b: Moving(table["add"](a.value, b.value), add(a.rate, b.rate)),
        "mul": lambda a, b: Moving(
            table["mul"](a.value, b.value), add(times(a.value, b.rate), times(b.value, a.rate))
        ),
        "min": extreme("min", -1),
        "max": extreme("max", 1),
        "pow": power,
        "atan2": angle,
        "entries": lambda v: list(map(Moving, *map(table["entries"], v))),
        "join": lambda a, b: Moving(*map(table["join"], a, b)),
        "affine": affine,
    }
    return own
