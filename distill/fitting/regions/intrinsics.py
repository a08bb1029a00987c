"""The operations on SIMD vectors that the mixture's kernel calls, as Numba intrinsics."""

from collections.abc import Callable
from typing import Any

from numba.extending import intrinsic

from distill.sim.kernels.lanes import PRIMITIVES, add, fill, load, mul, store, total

__all__ = ["add", "fill", "load", "mul", "store", "total"]


def _generator(name: str) -> Callable[..., Any]:
    return lambda context, builder, signature, args: PRIMITIVES[name](builder, *args)


def _unary(name: str) -> Any:
    return intrinsic(lambda typing, a: (a(a), _generator(name)))


def _binary(name: str) -> Any:
    return intrinsic(lambda typing, a, b: (a(a, b), _generator(name)))


fabs, sqrt, rint, shift_to_exponent = map(_unary, ("abs", "sqrt", "rint", "shift_to_exponent"))
sub, div, minimum, maximum = map(_binary, ("sub", "div", "min", "max"))
if_ge = intrinsic(lambda typing, a, b, then, other: (a(a, b, then, other), _generator("if_ge")))
