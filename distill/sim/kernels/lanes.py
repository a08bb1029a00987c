"""Explicit SIMD vectors for Numba.

Left to itself, LLVM vectorises the loop over starts only for small plants, and then moves every
state through memory at every step. A value of this type is one LLVM vector, so an episode stays
in registers whatever the plant.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model

_INT = ir.IntType(32)


class Lanes(types.Type):
    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Lanes({dtype}, {count})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, lanes.count))


def _address(
    context: Any, builder: Any, array_type: Any, array: Any, index: Any, vector: Any
) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), vector.as_pointer())


@intrinsic(prefer_literal=True)
def load(typing: Any, array: Any, index: Any, count: Any) -> Any:
    """`count` neighbours of a flat array."""
    lanes = Lanes(array.dtype, count.literal_value)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = context.get_value_type(lanes)
        return builder.load(_address(context, builder, array, args[0], args[1], vector), align=1)

    return lanes(array, types.intp, count), generate


@intrinsic
def store(typing: Any, array: Any, index: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, array, args[0], args[1], args[2].type)
        builder.store(args[2], address, align=1)

    return types.void(array, types.intp, lanes), generate


@intrinsic
def fill(typing: Any, like: Any, value: Any) -> Any:
    """One number in every lane."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        empty = ir.Constant(args[0].type, ir.Undefined)
        first = builder.insert_element(empty, args[1], _INT(0))
        return builder.shuffle_vector(
            first, empty, ir.Constant(ir.VectorType(_INT, like.count), None)
        )

    return like(like, like.dtype), generate


def _unary(build: Callable[..., Any]) -> Any:
    return intrinsic(lambda typing, a: (a(a), lambda _, builder, __, args: build(builder, *args)))


def _binary(build: Callable[..., Any]) -> Any:
    return intrinsic(
        lambda typing, a, b: (a(a, b), lambda _, builder, __, args: build(builder, *args))
    )


def _bits(value: Any) -> int:
    return 32 if isinstance(value.type.element, ir.FloatType) else 64


def _llvm(name: str) -> Callable[..., Any]:
    def build(builder: Any, *args: Any) -> Any:
        vector = args[0].type
        signature = ir.FunctionType(vector, [vector] * len(args))
        full_name = f"llvm.{name}.v{vector.count}f{_bits(args[0])}"
        return builder.call(
            cgutils.get_or_insert_function(builder.module, signature, full_name), args
        )

    return build


def _shift_to_exponent(builder: Any, a: Any) -> Any:
    """Move the low bits of the mantissa into the exponent, which makes a power of two."""
    whole = ir.VectorType(ir.IntType(_bits(a)), a.type.count)
    places = ir.Constant(whole, [23 if _bits(a) == 32 else 52] * whole.count)
    return builder.bitcast(builder.shl(builder.bitcast(a, whole), places), a.type)


def _passing_nan(order: str) -> Callable[..., Any]:
    """LLVM's own minimum and maximum would abort the process, with the LLVM of Numba 0.61."""

    def build(builder: Any, a: Any, b: Any) -> Any:
        first = builder.or_(builder.fcmp_ordered(order, a, b), builder.fcmp_unordered("uno", a, a))
        return builder.select(first, a, b)

    return build


_FUSABLE = ("contract",)  # fused multiply-add, and none of fast-math's other liberties
add = _binary(lambda builder, a, b: builder.fadd(a, b, flags=_FUSABLE))
sub = _binary(lambda builder, a, b: builder.fsub(a, b, flags=_FUSABLE))
mul = _binary(lambda builder, a, b: builder.fmul(a, b, flags=_FUSABLE))
div = _binary(lambda builder, a, b: builder.fdiv(a, b))
# One instruction each, for where NaN is dealt with elsewhere. `minimum` and `maximum` pass it on.
lesser = _binary(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
greater = _binary(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
minimum, maximum = _binary(_passing_nan("<")), _binary(_passing_nan(">"))
fabs, sqrt, log, rint = (_unary(_llvm(name)) for name in ("fabs", "sqrt", "log", "rint"))
shift_to_exponent = _unary(_shift_to_exponent)


@intrinsic
def if_ge(typing: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">=", args[0], args[1]), args[2], args[3])

    return a(a, b, then, otherwise), generate


@intrinsic
def total(typing: Any, lanes: Any) -> Any:
    """The sum of the lanes, half onto half."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (vector,) = args
        while (half := vector.type.count // 2) > 0:
            places = (range(half), range(half, 2 * half))
            masks = [ir.Constant(ir.VectorType(_INT, half), list(own)) for own in places]
            vector = builder.fadd(*(builder.shuffle_vector(vector, vector, m) for m in masks))
        return builder.extract_element(vector, _INT(0))

    return lanes.dtype(lanes), generate
