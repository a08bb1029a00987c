"""Explicit SIMD vectors for Numba.

Left to itself, LLVM vectorises the loop over starts only for small plants, and then moves every
state through memory at every step. A value of this type is one LLVM vector, so an episode stays
in registers whatever the plant.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils, codegen, config, types
from numba.extending import intrinsic, models, register_model

CACHE_LINE = 64  # bytes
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


def _align_stack(builder: Any) -> None:
    """Left to itself, LLVM spills vectors wherever they fall, and so across cache lines."""
    builder.function.attributes.add("noinline")  # inlined, it would have its caller's stack
    builder.function.attributes.alignstack = CACHE_LINE


def _splat(builder: Any, vector: Any, value: Any) -> Any:
    _align_stack(builder)  # every kernel splats its coefficients, and spills most of them
    empty = ir.Constant(vector, ir.Undefined)
    first = builder.insert_element(empty, value, _INT(0))
    return builder.shuffle_vector(
        first, empty, ir.Constant(ir.VectorType(_INT, vector.count), None)
    )


@intrinsic
def fill(typing: Any, like: Any, value: Any) -> Any:
    """One number in every lane."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _splat(builder, args[0].type, args[1])

    return like(like, like.dtype), generate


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


def _contracted(name: str) -> Callable[..., Any]:
    """It may become part of a fused multiply-add, and takes none of fast-math's other liberties."""
    return lambda builder, a, b: getattr(builder, name)(a, b, flags=("contract",))


def _if_ge(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">=", a, b), then, otherwise)


# Each takes an IR builder and vectors. `lesser` and `greater` are one instruction each, for where
# NaN is dealt with elsewhere. `min` and `max` pass it on.
PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{name: _contracted(f"f{name}") for name in ("add", "sub", "mul")},
    **{name: _llvm(name) for name in ("sqrt", "log", "rint")},
    "abs": _llvm("fabs"),
    "div": lambda builder, a, b: builder.fdiv(a, b),
    "lesser": lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b),
    "greater": lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b),
    "min": _passing_nan("<"),
    "max": _passing_nan(">"),
    "if_ge": _if_ge,
    "shift_to_exponent": _shift_to_exponent,
}
add, mul, lesser, greater = (_binary(PRIMITIVES[n]) for n in ("add", "mul", "lesser", "greater"))


@intrinsic
def total(typing: Any, lanes: Any) -> Any:
    """The sum of the lanes, half onto half."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (vector,) = args
        while (half := vector.type.count // 2) > 0:
            places = (range(half), range(half, 2 * half))
            masks = [ir.Constant(ir.VectorType(_INT, half), list(part)) for part in places]
            vector = builder.fadd(*(builder.shuffle_vector(vector, vector, m) for m in masks))
        return builder.extract_element(vector, _INT(0))

    return lanes.dtype(lanes), generate


class _Variables(dict[str, Any]):
    """A listing's variables, each in a stack slot. LLVM moves them into registers."""

    def __init__(self, builder: Any) -> None:
        self._builder, self._slots = builder, dict[str, Any]()

    def __setitem__(self, name: str, value: Any) -> None:
        if name not in self._slots:
            self._slots[name] = cgutils.alloca_once(self._builder, value.type)
        self._builder.store(value, self._slots[name])

    def __getitem__(self, name: str) -> Any:
        slot = self._slots[name]
        return self._builder.load(slot)


def rollout(listing: str, count: int) -> Any:
    """An intrinsic that runs a generated listing on `count` neighbouring starts.

    It takes four flat arrays, and the offset into each, which compiles faster than a slice.

    Numba would take seconds to infer the types of so many lines. So the listing is run once, at
    compile time, with functions that write LLVM's instructions, and a `range` that writes a loop.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        *arrays, offsets, steps, hold, stride = args
        parameters, starts, signals, results = (
            builder.gep(context.make_array(kind)(context, builder, array).data, [offset])
            for kind, array, offset in zip(
                signature.args, arrays, cgutils.unpack_tuple(builder, offsets), strict=False
            )
        )
        vector, whole = ir.VectorType(parameters.type.pointee, count), steps.type

        def row(array: Any, index: Any) -> Any:
            address = builder.gep(array, [builder.mul(index, stride)])
            return builder.bitcast(address, vector.as_pointer())

        def signal(time: Any, index: int, width: int) -> Any:
            first = builder.mul(builder.lshr(time, hold), whole(width))
            return builder.load(row(signals, builder.add(first, whole(index))), align=1)

        def loop(stop: Any) -> Iterator[Any]:
            with cgutils.for_range(builder, whole(stop) if isinstance(stop, int) else stop) as made:
                yield made.index

        functions = {name: partial(build, builder) for name, build in PRIMITIVES.items()} | {
            "range": loop,
            "steps": steps,
            "no_steps": whole(0),
            "signal": signal,
            "constant": lambda value: ir.Constant(vector, [float(value)] * count),
            "parameter": lambda i: _splat(
                builder, vector, builder.load(builder.gep(parameters, [whole(i)]))
            ),
            "start": lambda i: builder.load(row(starts, whole(i)), align=1),
            "result": lambda i, value: builder.store(value, row(results, whole(i)), align=1),
        }
        exec(listing, functions, _Variables(builder))

    def signature(
        typing: Any,
        parameters: Any,
        starts: Any,
        signals: Any,
        results: Any,
        offsets: Any,
        steps: Any,
        hold: Any,
        stride: Any,
    ) -> Any:
        return types.void(
            parameters, starts, signals, results, offsets, *[types.intp] * 3
        ), generate

    return intrinsic(signature)


class Registers(NamedTuple):
    instructions: str
    size: int  # in bytes
    number: int


def vector_registers() -> Registers:
    """Those of the processor that Numba compiles for."""
    features = (config.CPU_FEATURES or codegen.get_host_cpu_features()).split(",")
    known = {
        "+avx512f": Registers("AVX-512", 64, 32),
        "+avx2": Registers("AVX2", 32, 16),
        "+avx": Registers("AVX", 32, 16),
        "+sse2": Registers("SSE2", 16, 16),
    }
    found = (registers for feature, registers in known.items() if feature in features)
    return next(found, Registers("128-bit", 16, 32))
