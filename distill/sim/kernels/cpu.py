"""The Numba kernel: vectors over starts, and threads over (candidate, vector of starts).

It reads its signals from a table, which is cheaper than making them again for each candidate.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from distill.laws.law import Law
from distill.loops.closed_loop import ClosedLoop
from distill.sim.kernels import series
from distill.sim.kernels.codegen import generate, indent
from distill.sim.kernels.emitter import Dialect
from distill.sim.kernels.launching import numba_module, run_on_threads
from distill.sim.kernels.rollout import Purpose
from distill.sim.kernels.signals import Signals

_DIALECT: Dialect = {
    **{op: f"{op}({{}})" for op in ("abs", "sqrt", "log", "rint", "shift_to_exponent")},
    **{op: f"{op}({{}}, {{}})" for op in ("add", "sub", "mul", "div", "min", "max")},
    **{op: f"{op}({{}}, {{}})" for op in ("lesser", "greater")},
    "copy": "{}",
    "if_ge": "if_ge({}, {}, {}, {})",
    "sin": series.sin,
    "cos": series.cos,
    "exp": series.exp,
    **series.DERIVED,
}
_KERNEL = """\
def kernel(parameters, starts, signals, results, steps, hold, count, first, last):
    vectors = count // {lanes}
    for job in range(first, last):
        candidate = job // vectors
        at = (job - candidate * vectors) * {lanes}
        offsets = candidate * {size}, at, at, candidate * {outputs} * count + at
        rollout(parameters, starts, signals, results, offsets, steps, hold, count)
"""


def lanes_for(loop: ClosedLoop, dtype: torch.dtype) -> int:
    """The starts that are stepped together.

    A small loop's step is a chain of dependent operations, and a second register's worth of starts
    fills its stalls. A loop whose states and actions take most of the registers would only spill.
    """
    from distill.sim.kernels.lanes import vector_registers  # Numba is slow to import

    registers, live = vector_registers(), loop.size + loop.law.actions.size
    return (2 if live <= 0.75 * registers.number else 1) * registers.size // dtype.itemsize


class CpuKernel:
    def __init__(self, loop: ClosedLoop, dtype: torch.dtype, purpose: Purpose) -> None:
        code = generate(loop, purpose, _DIALECT, str(dtype).removeprefix("torch."))
        self.lanes, self._outputs = lanes_for(loop, dtype), len(code.results)
        d = len(code.signals)
        signals = [f"{name} = signal(time, {k}, {d})" for k, name in enumerate(code.signals)]
        listing = [
            *(f"{name} = start({i})" for i, name in enumerate(code.inputs)),
            *(f"{name} = parameter({i})" for i, name in enumerate(code.parameters)),
            *(f"{name} = constant({value!r})" for name, value in code.constants.items()),
            *(["time = no_steps", *signals] if code.begins else []),
            *code.before,
            "for time in range(steps):",
            indent(signals + code.step, 1),
            *(f"result({i}, {name})" for i, name in enumerate(code.results)),
        ]
        self.module = numba_module(
            _KERNEL.format(lanes=self.lanes, size=len(code.parameters), outputs=self._outputs),
            f'rollout = L.rollout("""\n{indent(listing, 0)}\n""", {self.lanes})\n',
        )

    def __call__(self, laws: Law, starts: Tensor, signals: Signals, steps: int) -> Tensor:
        parameters, count = laws.parameters, starts.shape[1]
        spare = -count % self.lanes
        by_start = [pad(rows, (0, spare)) if spare else rows for rows in (starts, signals.table)]
        results = parameters.new_empty(len(parameters), self._outputs, count + spare)
        sizes = steps, signals.hold.bit_length() - 1, count + spare
        jobs = results[:, 0].numel() // self.lanes
        run_on_threads(self.module, jobs, parameters, *by_start, results, *sizes)
        return results[..., :count].transpose(0, 1)
