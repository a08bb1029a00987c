"""The Numba kernel: vectors over starts, and threads over (candidate, vector of starts).

It reads its disturbances from a table, which is cheaper than making them again for each candidate.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from distill.laws.law import Law
from distill.plants.plant import Plant
from distill.sim.kernels import series
from distill.sim.kernels.codegen import closed_loop, indent
from distill.sim.kernels.emitter import Dialect
from distill.sim.kernels.launching import numba_module, run_on_threads
from distill.sim.kernels.noise import Noise

_DIALECT: Dialect = {
    **{op: f"L.{op}({{}}, {{}})" for op in ("add", "sub", "mul", "div", "lesser", "greater")},
    **{op: f"L.{op}({{}})" for op in ("sqrt", "log", "rint", "shift_to_exponent")},
    "min": "L.minimum({}, {})",
    "max": "L.maximum({}, {})",
    "abs": "L.fabs({})",
    "if_ge": "L.if_ge({}, {}, {}, {})",
    "sin": series.sin,
    "cos": series.cos,
    "exp": series.exp,
    **series.DERIVED,
}
_TEMPLATE = """\
def kernel(parameters, starts, gains, noise, steps, hold, results, first, last):
    count = len(gains)
    vectors = count // {lanes}
    for job in range(first, last):
        candidate = job // vectors
        at = (job - candidate * vectors) * {lanes}
        gain = L.load(gains, at, {lanes})
{before}
        for time in range(steps):
{step}
{after}
"""


class CpuKernel:
    def __init__(
        self, plant: Plant, dtype: torch.dtype, finals: bool = False, regions: int = 1
    ) -> None:
        n, m = plant.states, plant.interface.actions.size
        # A small plant's step is one short chain of dependent operations. Several registers'
        # worth of starts fill its stalls; a large plant has no registers to spare.
        self.lanes = lanes = (128 if n + m <= 8 else 64) // dtype.itemsize
        loop = closed_loop(plant, _DIALECT, str(dtype).removeprefix("torch."), regions)
        size, noisy = len(loop.parameters), len(loop.noise)
        before = [
            *(
                f"{x} = L.load(starts, {i} * count + at, {lanes})"
                for i, x in enumerate(loop.states)
            ),
            *(
                f"{w} = L.fill(gain, parameters[candidate * {size} + {i}])"
                for i, w in enumerate(loop.parameters)
            ),
            *(f"{name} = L.fill(gain, {value!r})" for name, value in loop.constants.items()),
            *loop.before,
        ]
        noise = [
            f"{d} = L.load(noise, ((time >> hold) * {noisy} + {k}) * count + at, {lanes})"
            for k, d in enumerate(loop.noise)
        ]
        self._results = loop.results(finals)
        after = [
            f"L.store(results, (candidate * {len(self._results)} + {i}) * count + at, {name})"
            for i, name in enumerate(self._results)
        ]
        source = _TEMPLATE.format(
            lanes=lanes,
            before=indent(before, 2),
            step=indent(noise + loop.step, 3),
            after=indent(after, 2),
        )
        self.module, self._noisy = numba_module(source), noisy

    def __call__(
        self, laws: Law, starts: Tensor, gains: Tensor, noise: Noise, steps: int
    ) -> Tensor:
        parameters, count, spare = laws.parameters, len(gains), -len(gains) % self.lanes
        table, hold = (noise.table, noise.hold.bit_length() - 1) if self._noisy else (gains, 0)
        by_start = [pad(t, (0, spare)) if spare else t for t in (starts.T, gains, table)]
        results = parameters.new_empty(len(parameters), len(self._results), count + spare)
        jobs = results[:, 0].numel() // self.lanes
        run_on_threads(self.module, jobs, parameters, *by_start, steps, hold, results)
        return results[..., :count].transpose(0, 1)
