"""sin, cos and exp as series in vector arithmetic. The C library would take one lane at a time."""

import math

import numpy as np

from distill.sim.kernels.emitter import Emitter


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
