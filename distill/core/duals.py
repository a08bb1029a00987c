"""Dual numbers: derivatives by the chain rule, as a table of operations over any other table."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from distill.core.operations import NUMPY, Extra, Operations, repeat


class Dual(NamedTuple):
    """A scalar or a vector with its derivative. `number` is set where it is a constant."""

    value: Any
    derivative: Any
    number: Any = None


def dual_operations(
    table: Operations, chain: Callable[[Any, Any], Any] | None = None
) -> Operations:
    """Across a kink, a derivative is any between the two sides'. Across a jump it is NaN.

    `chain` multiplies the factors of the chain rule. The default is the table's own product.
    """
    const, add, times = table["const"], table["add"], chain or table["mul"]

    def scaled(k: float, x: Any) -> Any:
        return table["mul"](const(k), x)

    def one_plus_square(sign: float, x: Any) -> Any:
        return add(const(1), scaled(sign, table["mul"](x, x)))

    def undefined_at_zero(x: Any) -> Any:
        return times(const(0), table["inv"](x))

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
        "inv": lambda x, y: scaled(-1, table["mul"](y, y)),
        "abs": lambda x, y: table["sign"](x),
        "sign": lambda x, y: undefined_at_zero(x),
    }

    def unary(name: str) -> Callable[[Dual], Dual]:
        def apply(a: Dual) -> Dual:
            value = table[name](a.value)
            return Dual(value, times(slopes[name](a.value, value), a.derivative))

        return apply

    def product(a: Dual, b: Dual) -> Dual:
        terms = [times(x.value, y.derivative) for x, y in ((a, b), (b, a)) if y.number is None]
        derivative = add(*terms) if len(terms) == 2 else terms[0] if terms else const(0)
        return Dual(table["mul"](a.value, b.value), derivative)

    def extreme(name: str, side: float) -> Callable[[Dual, Dual], Dual]:
        def apply(a: Dual, b: Dual) -> Dual:
            first_wins = scaled(side, table["sign"](add(a.value, scaled(-1, b.value))))
            swing = times(first_wins, add(a.derivative, scaled(-1, b.derivative)))
            derivative = scaled(0.5, add(add(a.derivative, b.derivative), swing))
            return Dual(table[name](a.value, b.value), derivative)

        return apply

    def power(base: Dual, exponent: Dual) -> Dual:
        if (k := exponent.number) is None:
            return duals["exp"](product(exponent, duals["log"](base)))
        value = table["pow"](base.value, exponent.value)
        if k % 1 == 0 and 1 <= k < 2**50:  # k − 1 is then exact
            lower = table["pow"](base.value, const(k - 1))
        else:
            lower = times(value, table["inv"](base.value))
        return Dual(value, times(scaled(k, lower), base.derivative))

    def angle(y: Dual, x: Dual) -> Dual:
        square = add(table["mul"](x.value, x.value), table["mul"](y.value, y.value))
        turn = add(times(x.value, y.derivative), scaled(-1, times(y.value, x.derivative)))
        # x + √(x² + y²) is zero just on the branch cut, where the angle jumps.
        cut = undefined_at_zero(add(x.value, table["sqrt"](square)))
        return Dual(table["atan2"](y.value, x.value), add(times(turn, table["inv"](square)), cut))

    def affine(weights: Any, bias: Any, v: Dual, extra: Extra = ()) -> Dual:
        values = [(rows, term.value) for rows, term in extra]
        derivatives = [(rows, term.derivative) for rows, term in extra]
        return Dual(
            table["affine"](weights, bias, v.value, values),
            table["affine"](weights, 0 * bias, v.derivative, derivatives),
        )

    def rounded(v: Dual, steps: np.ndarray, shares: Dual) -> Dual:
        return duals["add"](v, affine(np.diag(steps / 2), 0 * steps, shares))

    def on_both(name: str) -> Callable[..., Dual]:
        """For an operation that is linear in the duals among its arguments."""

        def apply(*args: Any) -> Dual:
            values = (arg.value if isinstance(arg, Dual) else arg for arg in args)
            derivatives = (arg.derivative if isinstance(arg, Dual) else arg for arg in args)
            return Dual(table[name](*values), table[name](*derivatives))

        return apply

    duals: Operations = {
        **{name: unary(name) for name in slopes},
        **{name: on_both(name) for name in ("add", "join", "part", "shift")},
        "const": lambda number: Dual(const(number), const(0 * number), number),
        "mul": product,
        "min": extreme("min", -1),
        "max": extreme("max", 1),
        "pow": power,
        "atan2": angle,
        "entries": lambda v: list(map(Dual, *map(table["entries"], v[:2]))),
        "affine": affine,
        "round": rounded,
        "repeat": repeat,
        "scale": lambda k, v: Dual(
            table["scale"](k.value, v.value),
            add(table["scale"](k.derivative, v.value), table["scale"](k.value, v.derivative)),
        ),
    }
    return duals


def _clip(v: Dual, low: np.ndarray, high: np.ndarray) -> Dual:
    clipped = NUMPY["clip"](v.value, low, high)
    return Dual(clipped, np.where(clipped == v.value, v.derivative, 0))


def _switch(v: Dual, count: int) -> Dual:
    values, derivatives = (part.reshape(*part.shape[:-1], count, -1) for part in v[:2])
    region = values[..., :1].argmax(-2, keepdims=True)
    return Dual(*(np.take_along_axis(a, region, -2)[..., 0, 1:] for a in (values, derivatives)))


# For linearising at a point. Zero times an infinite slope counts as zero, so a jump has none.
NUMPY_DUALS: Operations = {
    **dual_operations(NUMPY, chain=lambda a, b: np.where((a == 0) | (b == 0), 0, a * b)),
    "clip": _clip,
    "switch": _switch,
}


def seeded(points: np.ndarray, width: int, first: int = 0) -> Dual:
    """Points [Q, k] as duals [Q · width, k], with derivatives along `width` directions each.

    Entry i of a point is direction `first` + i.
    """
    directions = np.eye(width, points.shape[1], -first)
    return Dual(points.repeat(width, axis=0), np.tile(directions, (len(points), 1)))


def jacobian(result: Dual, width: int) -> np.ndarray:
    """[..., Q, k, width], of a function of `seeded` points. For arrays and tensors."""
    *batch, rows, size = result.derivative.shape
    return result.derivative.reshape(*batch, rows // width, width, size).swapaxes(-1, -2)
