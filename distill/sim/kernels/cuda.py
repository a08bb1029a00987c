"""The Triton kernel: one lane per (candidate, start), with the state in registers throughout.

It generates its disturbances, from the numbers in a `Noise`.
"""

import torch
from torch import Tensor

from distill.core.seeds import INCREMENT, ROUNDS
from distill.core.spaces import numbered
from distill.laws.law import Law
from distill.plants.plant import Plant
from distill.sim.kernels import series
from distill.sim.kernels.codegen import closed_loop, indent
from distill.sim.kernels.emitter import Dialect
from distill.sim.kernels.launching import launch, triton_module
from distill.sim.kernels.noise import Noise

_DIALECT: Dialect = {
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
def drawn(key, counter, amplitude):
    bits = mix(key.to(tl.uint64, bitcast=True) + mix(counter.to(tl.uint64))) >> 12
    return ((bits.to(amplitude.dtype) + 0.5) * 2.0**-51 - 1) * amplitude


@triton.jit
def chosen(time, amplitude, half_period, scheduled):
    flips = (time.to(tl.float64) / half_period).to(tl.int64)
    return (tl.where((flips & 1) == 0, amplitude, -amplitude) + scheduled).to(amplitude.dtype)


@triton.jit(do_not_specialize=list(range(9)))
def kernel(
    parameters, starts, keys, schedules, results, steps, hold, columns, count, DRAWN: tl.constexpr
):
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
{before}
    time = tl.full([], 0, tl.int64)
    for _ in range(steps):
        held = time >> hold
{step}
        time += 1
    results += candidate * {outputs} * count
    for row in range({outputs}):
        result = cost
{write}
        tl.store(results + at, result, live)
        results += count
"""
_NOISE = """\
if DRAWN:
    {name} = drawn(key, time * {count} + {k}, amplitude{k})
else:
    scheduled{k} = tl.load(schedules + (held * {count} + {k}) * columns + key)
    {name} = chosen(held << hold, amplitude{k}, half_period{k}, scheduled{k})"""
_MOST_EFFORT = 3e8  # loads and stores × lines², which is about 15 s


class CudaKernel:
    def __init__(
        self, plant: Plant, dtype: torch.dtype, finals: bool = False, regions: int = 1
    ) -> None:
        name = str(dtype).removeprefix("torch.")
        loop = closed_loop(plant, _DIALECT, name, regions)
        size, noisy, self._results = len(loop.parameters), len(loop.noise), loop.results(finals)
        kinds = dict.fromkeys(["gain", *loop.states, *numbered("amplitude", noisy)], name)
        kinds |= dict.fromkeys(numbered("half_period", noisy), "float64")
        before = [
            *(
                f"{w} = tl.load(parameters + candidate * {size} + {i})"
                for i, w in enumerate(loop.parameters)
            ),
            *(f"{k} = tl.full([{_WARP}], {v!r}, tl.{name})" for k, v in loop.constants.items()),
            *loop.before,
        ]
        noise = [
            line
            for k, d in enumerate(loop.noise)
            for line in _NOISE.format(name=d, k=k, count=noisy).splitlines()
        ]
        read = [
            f"{x} = tl.where(row == {i}, given.to(tl.{kind}), {x})"
            for i, (x, kind) in enumerate(kinds.items())
        ]
        write = [f"result = tl.where(row == {i}, {x}, result)" for i, x in enumerate(self._results)]
        source = _TEMPLATE.format(
            increment=INCREMENT,
            rounds=indent([f"z = (z ^ (z >> {shift})) * {factor}" for shift, factor in ROUNDS], 1),
            warp=_WARP,
            unread=indent([f"{x} = tl.zeros([{_WARP}], tl.{k})" for x, k in kinds.items()], 1),
            inputs=len(read),
            read=indent(read, 2),
            before=indent(before, 1),
            step=indent(noise + loop.step, 2),
            outputs=len(write),
            write=indent(write, 2),
        )
        self.compiles_in_time = (3 + noisy) * source.count("\n") ** 2 <= _MOST_EFFORT
        self.module = triton_module(source)

    def __call__(
        self, laws: Law, starts: Tensor, gains: Tensor, noise: Noise, steps: int
    ) -> Tensor:
        parameters, count = laws.parameters, len(gains)
        results = parameters.new_empty(len(parameters), len(self._results), count)
        by_start = torch.cat([gains[None], starts.T, noise.amplitudes, noise.half_periods])
        arrays = parameters, by_start, noise.keys, noise.schedules, results
        sizes = steps, noise.hold.bit_length() - 1, noise.schedules.shape[-1], count
        programs = len(parameters) * -(-count // _WARP)
        launch(self.module, programs, *arrays, *sizes, DRAWN=noise.drawn, num_warps=1)
        return results.transpose(0, 1)
