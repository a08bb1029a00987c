"""Functions in terms of vector arithmetic. The C library would take one lane at a time."""

import math

import numpy as np

from distill.sim.kernels.emitter import Dialect, Emitter


def _polynomial(emit: Emitter, x: str, coefficients: list[float]) -> str:
    result = emit.const(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = emit("add", emit("mul", result, x), coefficient)
    return result


def _remainder(emit: Emitter, x: str, turns: str, period: float) -> str:
    """x − turns · period. The period's short head multiplies without rounding."""
    head = round(period * 128) / 128
    return emit("sub", emit("sub", x, emit("mul", turns, head)), emit("mul", turns, period - head))


def _signed_sine(emit: Emitter, r: str, k: str) -> str:
    """(−1)ᵏ sin r, for |r| up to π/2. Larger r come only from x too large to have a phase."""
    r = emit("max", emit("min", r, 1.6), -1.6)
    terms = 6 if emit.dtype == "float32" else 11
    series = [(-1) ** i / math.factorial(2 * i + 1) for i in range(terms)]
    odd = emit("abs", emit("sub", k, emit("mul", emit("rint", emit("mul", k, 0.5)), 2)))
    signed = emit("mul", r, emit("sub", 1, emit("add", odd, odd)))
    return emit("mul", signed, _polynomial(emit, emit("mul", r, r), series))


def sin(emit: Emitter, x: str) -> str:
    k = emit("rint", emit("mul", x, 1 / math.pi))
    return _signed_sine(emit, _remainder(emit, x, k, math.pi), k)


def cos(emit: Emitter, x: str) -> str:
    k = emit("rint", emit("add", emit("mul", x, 1 / math.pi), 0.5))
    return _signed_sine(emit, _remainder(emit, x, emit("sub", k, 0.5), math.pi), k)


def exp(emit: Emitter, x: str) -> str:
    """2ᵏ · eʳ. At the ends of the range, the bits of 2ᵏ become those of 0 and of inf."""
    info, ln2 = np.finfo(emit.dtype), math.log(2)
    bias = info.maxexp - 1
    x = emit("max", emit("min", x, (bias + 1) * ln2), -bias * ln2)
    k = emit("rint", emit("mul", x, 1 / ln2))
    series = [1 / math.factorial(i) for i in range(8 if emit.dtype == "float32" else 14)]
    power = emit("shift_to_exponent", emit("add", k, 2.0**info.nmant + bias))
    return emit("mul", power, _polynomial(emit, _remainder(emit, x, k, ln2), series))


def _atan(emit: Emitter, x: str) -> str:
    """Halve the angle three times, which brings its tangent below 0.2."""
    x = emit("max", emit("min", x, 1e18), -1e18)
    for _ in range(3):
        x = emit("div", x, emit("add", 1, emit("sqrt", emit("add", 1, emit("mul", x, x)))))
    series = [8 * (-1) ** i / (2 * i + 1) for i in range(5 if emit.dtype == "float32" else 12)]
    return emit("mul", x, _polynomial(emit, emit("mul", x, x), series))


def _atan2(emit: Emitter, y: str, x: str) -> str:
    height, width = emit("abs", y), emit("abs", x)
    angle = emit("if_ge", 0, emit("add", height, width), 0, _atan(emit, emit("div", height, width)))
    angle = emit("if_ge", x, 0, angle, emit("sub", math.pi, angle))
    return emit("if_ge", y, 0, angle, emit("sub", 0, angle))


def _other_leg(emit: Emitter, x: str) -> str:
    """√(1 − x²)."""
    return emit("sqrt", emit("mul", emit("sub", 1, x), emit("add", 1, x)))


def _hyperbolic(emit: Emitter, x: str, op: str) -> str:
    grown = emit("exp", emit("abs", x))
    return emit("mul", emit(op, grown, emit("div", 1, grown)), 0.5)


def _sinh(emit: Emitter, x: str) -> str:
    """Near zero the two exponentials would cancel."""
    series = [1 / math.factorial(2 * i + 1) for i in range(8)]
    near = emit("mul", x, _polynomial(emit, emit("mul", x, x), series))
    far = emit("mul", emit("sign", x), _hyperbolic(emit, x, "sub"))
    return emit("if_ge", emit("abs", x), 0.5, far, near)


def _tanh(emit: Emitter, x: str) -> str:
    return emit("sub", 1, emit("div", 2, emit("add", emit("exp", emit("add", x, x)), 1)))


def _sign(emit: Emitter, x: str) -> str:
    """Zero and NaN stay as they are."""
    return emit("if_ge", 0, x, emit("if_ge", x, 0, x, -1), emit("if_ge", x, 0, 1, x))


# For every dialect.
DERIVED: Dialect = {
    "tan": lambda emit, x: emit("div", emit("sin", x), emit("cos", x)),
    "atan": _atan,
    "atan2": _atan2,
    "asin": lambda emit, x: _atan(emit, emit("div", x, _other_leg(emit, x))),
    "acos": lambda emit, x: _atan2(emit, _other_leg(emit, x), x),
    "sinh": _sinh,
    "cosh": lambda emit, x: _hyperbolic(emit, x, "add"),
    "tanh": _tanh,
    "sign": _sign,
}
