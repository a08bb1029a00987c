"""The same rollouts through the torch step: the reference, and the fallback for any device."""

from functools import cache, partial

import torch
from torch import Tensor

from distill.core.devices import Chunks, breadth
from distill.laws.law import Law
from distill.loops.closed_loop import ClosedLoop
from distill.loops.scenarios import relay_signals
from distill.sim.kernels.rollout import Purpose, Rollout
from distill.sim.kernels.signals import Signals
from distill.sim.tensors import torch_operations

_STATES_PER_BATCH = 1 << 22


class TorchKernel:
    def __init__(self, loop: ClosedLoop, dtype: torch.dtype, purpose: Purpose) -> None:
        self._loop, self._dtype, self._purpose = loop, dtype, purpose
        self._operations = cache(partial(torch_operations, dtype=dtype))

    def __call__(self, laws: Law, starts: Tensor, signals: Signals, steps: int) -> Tensor:
        chunks = Chunks(_STATES_PER_BATCH * breadth(starts.device) ** 2 // starts.numel())
        parts = chunks.map(lambda at: self._run(laws[at], starts, signals, steps), len(laws))
        return torch.cat(parts, dim=1)

    def _run(self, laws: Law, starts: Tensor, signals: Signals, steps: int) -> Tensor:
        loop, table, size = self._loop.under(laws), self._operations(starts.device), self._loop.size
        state = starts[:size].T.expand(len(laws), -1, -1)
        switch, amplitudes = list(starts[size : 2 * size + 1]), list(starts[2 * size + 1 :])
        rollout = Rollout(loop, self._purpose, table, torch.finfo(self._dtype).max)
        calm = state.new_zeros(*state.shape[:2], len(loop.signals))

        def signals_at(time: int, state: Tensor) -> Tensor:
            now = calm + signals.table[time // signals.hold].T
            if amplitudes:
                now += torch.stack(
                    relay_signals(table["entries"](state), switch, amplitudes, table), -1
                )
            return now

        state, figures = rollout.start(state, signals_at(0, state) if loop.begins else calm)
        for time in range(steps):
            state, figures = rollout.step(state, signals_at(time, state), figures)
        return torch.stack([row.expand(state.shape[:2]) for row in rollout.results(state, figures)])
