"""The Triton kernel: one lane per (candidate, start), with the state in registers throughout.

It draws random signals itself, and looks up those of courses.
"""

import torch
from torch import Tensor

from distill.core.seeds import INCREMENT, ROUNDS
from distill.laws.law import Law
from distill.loops.closed_loop import ClosedLoop
from distill.sim.kernels import series
from distill.sim.kernels.codegen import generate, indent
from distill.sim.kernels.emitter import Dialect
from distill.sim.kernels.launching import launch, triton_module
from distill.sim.kernels.rollout import Purpose
from distill.sim.kernels.signals import Signals

_DIALECT: Dialect = {
    # Triton carries a variable round a loop only if the first pass gives it another value than it
    # came with. Of two that start equal, `a = b` would leave `a` fixed for good. A product is new.
    "copy": "{} * 1",
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "lesser": "tl.minimum({}, {})",
    "greater": "tl.maximum({}, {})",
    "min": "tl.minimum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    "max": "tl.maximum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    "if_ge": "tl.where({} >= {}, {}, {})",
    **{op: f"tl.{op}({{}})" for op in ("sin", "cos", "exp", "log", "sqrt", "abs")},
    "rint": "tl.floor({} + 0.5)",
    **series.DERIVED,
}
_WARP = 32
# Triton's time to compile grows as (loads and stores of vectors) × lines². So the starts are read
# by one load in a loop, and the results are written by one store.
_TEMPLATE = """\
@triton.jit
def mix(z):
    z = z + {increment}
{rounds}
    return z


@triton.jit
def drawn(key, counter):
    bits = mix(key.to(tl.uint64, bitcast=True) + mix(counter.to(tl.uint64))) >> 12
    return (bits.to(tl.{dtype}) + 0.5) * 2.0**-51 - 1


@triton.jit(do_not_specialize=list(range(9)))
def kernel(parameters, starts, keys, courses, results, steps, hold, columns, count):
    blocks = tl.cdiv(count, {warp})
    candidate = (tl.program_id(0) // blocks).to(tl.int64)
    at = (tl.program_id(0) % blocks * {warp} + tl.arange(0, {warp})).to(tl.int64)
    live = at < count
    key = tl.load(keys + at, live, 0)
{unread}
    for row in range({inputs}):
        given = tl.load(starts + at, live, 1)
        starts += count
{read}
    time = tl.full([], 0, tl.int64)
{before}
    for _ in range(steps):
{step}
        time += 1
    results += candidate * {outputs} * count
    for row in range({outputs}):
        result = cost
{write}
        tl.store(results + at, result, live)
        results += count
"""
_SIGNAL = {
    "cost": "{name} = drawn(key, time * {count} + {k})",
    "margins": "{name} = tl.load(courses + ((time >> hold) * {count} + {k}) * columns + key)",
}
_MOST_EFFORT = 3e8  # loads and stores × lines², which is about 15 s


class CudaKernel:
    def __init__(self, loop: ClosedLoop, dtype: torch.dtype, purpose: Purpose) -> None:
        kind = str(dtype).removeprefix("torch.")
        code = generate(loop, purpose, _DIALECT, kind)
        size, self._outputs = len(code.parameters), len(code.results)
        signals = [
            _SIGNAL[purpose].format(name=name, k=k, count=len(code.signals))
            for k, name in enumerate(code.signals)
        ]
        first_signals = signals if code.begins else []
        before = [
            *(
                f"{w} = tl.load(parameters + candidate * {size} + {i})"
                for i, w in enumerate(code.parameters)
            ),
            *(f"{k} = tl.full([{_WARP}], {v!r}, tl.{kind})" for k, v in code.constants.items()),
            *first_signals,
            *code.before,
        ]
        read = [f"{x} = tl.where(row == {i}, given, {x})" for i, x in enumerate(code.inputs)]
        write = [f"result = tl.where(row == {i}, {x}, result)" for i, x in enumerate(code.results)]
        source = _TEMPLATE.format(
            increment=INCREMENT,
            rounds=indent([f"z = (z ^ (z >> {shift})) * {factor}" for shift, factor in ROUNDS], 1),
            dtype=kind,
            warp=_WARP,
            unread=indent([f"{x} = tl.zeros([{_WARP}], tl.{kind})" for x in code.inputs], 1),
            inputs=len(read),
            read=indent(read, 2),
            before=indent(before, 1),
            step=indent(signals + code.step, 2),
            outputs=len(write),
            write=indent(write, 2),
        )
        self.compiles_in_time = (3 + len(signals + first_signals)) * source.count(
            "\n"
        ) ** 2 <= _MOST_EFFORT
        self.module = triton_module(source)

    def __call__(self, laws: Law, starts: Tensor, signals: Signals, steps: int) -> Tensor:
        parameters, count = laws.parameters, starts.shape[1]
        results = parameters.new_empty(len(parameters), self._outputs, count)
        arrays = parameters, starts, signals.keys, signals.courses, results
        sizes = steps, signals.hold.bit_length() - 1, signals.courses.shape[-1], count
        launch(self.module, len(parameters) * -(-count // _WARP), *arrays, *sizes, num_warps=1)
        return results.transpose(0, 1)
