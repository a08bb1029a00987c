"""The long run of many linearised loops, in closed form. It guides a search, and proves nothing.

Rollouts cannot see a loop that drifts out after a million steps. This takes the worst case on a
grid of times that thins out: every step at first, and then a few to the octave.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import hardshrink, pad

from distill.core.devices import Chunks
from distill.core.duals import Dual, dual_operations, jacobian, seeded
from distill.laws.law import Law
from distill.loops.closed_loop import ClosedLoop
from distill.loops.linearisation import in_region, natural_scale, operating_point, unsaturated
from distill.loops.structure import Structure
from distill.loops.worst_cases import LinearMargins, near_operating_point
from distill.sim.kernels.rollout import RAMP
from distill.sim.tensors import torch_operations

MAX_STATES = 64
_DOUBLINGS, _OCTAVES = 5, 24  # every step up to 2⁵, and then on to 2²⁴
_BRISK = 4 * RAMP  # horizons
_WORST = -1e6


class ClosedForm:
    """Of the loop linearised near where its own law rests, with no limits on the actions.

    A linear plant is followed from its initial box, unless the law has memory. Any other is
    followed from that point alone.
    """

    @np.errstate(all="ignore")
    def __init__(self, loop: ClosedLoop, device: torch.device, of_decay: float = 1) -> None:
        """`of_decay` is the margin of a loop that dies out briskly."""

        def tensor(values: np.ndarray) -> Tensor:
            return torch.tensor(values, dtype=torch.float64, device=device)

        plant, size, d = loop.plant, loop.size, len(loop.signals)
        matter = Structure(loop).essential(
            node for each, _ in plant.checks for node in each.clauses
        )
        kept, point = np.flatnonzero(matter[: loop.moving]), operating_point(loop, matter)
        linear, scale = near_operating_point(loop, point), natural_scale(loop)[kept]
        local = linear[1:] if loop.constants else linear  # at the ends of their ranges
        margins = LinearMargins.at(loop, linear[0])
        from_the_box = plant.linear and not loop.begins
        used = margins.necessary & (from_the_box | (margins.spans[:, 1] == np.inf))
        self._loop, self._width = loop, size + d
        self._table = unsaturated(
            in_region(dual_operations(torch_operations(device)), point.region)
        )
        seeds = seeded(local.state, size + d), seeded(loop.calm(local.state), size + d, size)
        self._seeds = [Dual(tensor(seed.value), tensor(seed.derivative)) for seed in seeds]

        # Columns stand for the kept entries of the state in their scale, a constant 1, and signals.
        n = self._n = len(kept)
        columns = np.zeros((size + d, n + 1 + d))
        columns[kept, :n], columns[size:, n + 1 :] = np.diag(scale), np.eye(d)
        one = np.eye(n + 1 + d)[n]
        open_loop = (
            np.concatenate([local.A, local.E], 2) @ columns
            + (local.following - local.state)[..., None] * one
        )
        # A law sets the inputs and the next memory, so the memory's rows count as inputs too.
        memory = np.arange(plant.states, loop.moving)
        open_loop[:, memory] = 0
        B = np.dstack([local.B, np.tile(np.eye(size)[:, memory], (len(local.B), 1, 1))])
        self._columns, self._one = tensor(columns), tensor(one)
        self._sent = tensor(np.hstack([local.inputs, local.state[:, memory]]))
        self._open, self._B = (tensor(part[:, kept] / scale[:, None]) for part in (open_loop, B))
        # The two bounds of a state share a direction, which is followed once.
        slopes = np.hstack([margins.by_state, margins.by_input])[used]
        signs = np.sign(np.take_along_axis(slopes, np.abs(slopes).argmax(1)[:, None], 1))
        directions, direction_of = np.unique(signs * slopes, axis=0, return_inverse=True)
        by_state, by_input = np.split(directions, [size], axis=1)
        moved = (local.inputs - linear.inputs[0]) @ by_input.T
        moved += (local.state - linear.state[0]) @ by_state.T
        by_input = np.pad(by_input, ((0, 0), (0, len(memory))))
        self._rows = tensor(np.pad(by_state, ((0, 0), (0, d))) @ columns + moved[..., None] * one)
        self._by_input, self._values = tensor(by_input), tensor(margins.values[used])
        self._signed = tensor(signs.T * (np.arange(len(directions))[:, None] == direction_of))

        low, high = (loop.initial - local.state[0])[:, kept] / scale * from_the_box
        self._centre, self._radius = (
            tensor(np.append((low + high) / 2, 1)),
            tensor(np.append((high - low) / 2, 0)),
        )
        strides = np.repeat(2.0 ** np.arange(1, _OCTAVES - _DOUBLINGS + 1), 2 ** (_DOUBLINGS - 1))
        strides = np.append(np.ones(2**_DOUBLINGS), strides)
        times, (first, last) = (strides.cumsum() - strides)[:, None], margins.spans[used].T
        self._strides, self._due = (
            tensor(strides)[:, None],
            tensor((np.maximum(first, 1) <= times) & (times <= last)) > 0,
        )
        self._weights = tensor(
            np.where(first, 1, np.maximum(RAMP * plant.interface.horizon / times.clip(1), 1) ** 2)
        )
        # A decay of one time constant in this many steps counts as a margin of 1.
        rates = np.abs(np.log(point.eigenvalues().astype(complex)))
        quickest = min(1 / max(rates.max(), 1e-300), 2.0**_OCTAVES)
        self._brisk = of_decay * _BRISK * max(plant.interface.horizon, quickest)
        grid = len(local.state) * 2**_DOUBLINGS * (len(directions) + n) * (n + 1)
        self._chunks = Chunks((1 << 19 if device.type == "cpu" else 1 << 26) // grid)

    def margins(self, laws: Law) -> Tensor:
        """[P, Q, K + 1], at the extreme constants: the least of each margin, and the decay."""
        return torch.cat(self._chunks.map(lambda part: self._margins(laws[part]), len(laws)))

    def _margins(self, laws: Law) -> Tensor:
        n, table = self._n, self._table
        state, calm = (
            Dual(*(x.expand(len(laws), -1, -1) for x in seed[:2])) for seed in self._seeds
        )
        sent = table["join"](*self._loop.under(laws).sample(state, calm, table))
        change = sent.value[:, :: self._width] - self._sent
        feedback = jacobian(sent, self._width) @ self._columns + change[..., None] * self._one
        closed, rows = self._open + self._B @ feedback, self._rows + self._by_input @ feedback
        power = pad(closed[..., : n + 1], (0, 0, 0, 1))  # [P, Q, n + 1, n + 1]
        power[..., n, n].fill_(1)
        signals, grid, count = (
            pad(closed[..., n + 1 :], (0, 0, 0, 1)),
            rows[..., : n + 1],
            rows.shape[2],
        )
        decay = 1e-9 - self._brisk * _log_radius(power[..., :n, :n])

        def measured(part: Tensor) -> list[Tensor]:
            """Each row's middle and radius from the box, and what a step's signals add to that."""
            found = [part @ self._centre, part.abs() @ self._radius]
            if signals.numel():
                found.append((part.flatten(2, 3) @ signals).abs_().sum(-1).view_as(found[0]))
            return found

        for _ in range(_DOUBLINGS):  # rows · Mᵗ for t = 0, 1, 2, ...
            grid, power = torch.cat([grid, grid @ power], 2), power @ power
        grid = grid.unflatten(2, (2**_DOUBLINGS, count))
        seen, earlier = [measured(grid)], grid[:, :, ::2]
        for _ in range(_OCTAVES - _DOUBLINGS):  # every other time so far, one span later
            later = (earlier.flatten(2, 3) @ power).view(earlier.shape)
            seen.append(measured(later))
            earlier = torch.cat([earlier[:, :, ::2], later[:, :, ::2]], 2)
            # Once the stable ones have died out nothing changes. Asking a GPU would cost more.
            if power.device.type == "cpu" and not power[decay > 0][..., :n, :n].any():
                break
            power = hardshrink(power @ power, 1e-12)  # before it becomes denormal, and slow
        middle, radius, *pushes = (torch.cat(part, 2) for part in zip(*seen, strict=True))
        times = middle.shape[2]
        for push in pushes:
            radius[:, :, 1:] += (push * self._strides[:times]).cumsum(2)[:, :, :-1]
        least = self._values + middle @ self._signed - radius @ self._signed.abs()
        due = self._due[:times].clone()
        due[-1] = self._due[times - 1 :].any(0)
        least = (least * self._weights[:times]).nan_to_num(_WORST).where(due, -_WORST).amin(2)
        least = least.where(decay[..., None] >= 0, _WORST)
        return torch.cat([least, decay[..., None].nan_to_num(_WORST)], 2).clamp(_WORST, -_WORST)


def _log_radius(power: Tensor) -> Tensor:
    """Of the spectral radius, from the size of a high power, by squaring with rescaling."""
    total = power.new_zeros(power.shape[:-2])
    for octave in range(_OCTAVES + 6):
        size = torch.linalg.matrix_norm(power, keepdim=True).clamp(min=1e-150)
        total, power = total + size[..., 0, 0].log() / 2**octave, power / size
        power = hardshrink(power @ power, 1e-140)
    return total
