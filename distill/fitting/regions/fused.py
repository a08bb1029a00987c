"""A mixture's Adam steps as one Numba kernel, with a job for each start.

A step is some thirty operations on small arrays, so in torch it is nearly all overhead.
"""

import math

import torch
from torch import Tensor

from distill.sim.kernels.lanes import vector_registers
from distill.sim.kernels.launching import numba_module, run_on_threads

MOST_FEATURES = 32  # with more, the products are most of the work, and torch's are as fast
_LANES = max(vector_registers().size, 32)

_PREAMBLE = "from distill.fitting.regions import intrinsics as L"
# A batch is held in tiles of N rows, a column after another. Its last column is the weight.
_KERNEL = """\
def kernel(
    params, means, squares, batches, slopes, scratch, table, weights, picks, rates,
    sharpness, starts, K, m, r, root, first, last,
):
    width, rows, tiles = r + 4 * m, K * (1 + m), {batch} // {N}
    shares, costs = 0, K * {N}
    zero = L.fill(L.load(scratch, 0, {N}), 0)
    sharp = L.fill(zero, sharpness[0])
    for start in range(first, last):
        batch = batches[start * (len(batches) // starts):]
        values = slopes[start * (len(slopes) // starts):]
        held = scratch[start * (len(scratch) // starts):]
        for step in range(len(rates)):
            for tile in range(tiles):
                x, y = tile * (width + 1) * {N}, tile * rows * {N}
                for lane in range({N}):
                    pick = picks[step * {batch} + tile * {N} + lane]
                    for i in range(width):
                        batch[np.uint64(x + i * {N} + lane)] = table[np.uint64(pick * width + i)]
                    batch[x + width * {N} + lane] = weights[pick]
                for row in range(rows):
                    value = zero
                    for i in range(r):
                        own = L.fill(zero, params[np.uint64((start * rows + row) * r + i)])
                        value = L.add(value, L.mul(own, L.load(batch, x + i * {N}, {N})))
                    L.store(values, y + row * {N}, value)

                top, total, mean = L.load(values, y, {N}), zero, zero
                for k in range(K):
                    top = L.maximum(top, L.load(values, y + k * (1 + m) * {N}, {N}))
                for k in range(K):
                    gate, cost = y + k * (1 + m) * {N}, zero
                    for j in range(m):
                        at, output = x + (r + j) * {N}, gate + (1 + j) * {N}
                        value = L.add(L.load(values, output, {N}), L.load(batch, at, {N}))
                        error = L.maximum(value, L.load(batch, at + m * {N}, {N}))
                        error = L.minimum(error, L.load(batch, at + 2 * m * {N}, {N}))
                        pull = L.mul(error, L.load(batch, at + 3 * m * {N}, {N}))
                        cost = L.add(cost, L.mul(error, pull))
                        past, leak = L.fabs(L.sub(value, error)), L.fill(zero, {leak})
                        L.store(values, output, L.if_ge(zero, past, pull, L.mul(leak, pull)))
                    if root:
                        cost = L.sqrt(L.add(cost, L.fill(zero, {smoothing})))
                    # The share is 2^power = 2^whole * 2^rest.
                    power = L.mul(L.sub(L.load(values, gate, {N}), top), sharp)
                    power = L.mul(L.maximum(power, L.fill(zero, {floor})), L.fill(zero, {log2e}))
                    whole = L.rint(power)
                    rest = L.sub(power, whole)
                    share = L.shift_to_exponent(L.add(whole, L.fill(zero, 2.0**23 + 127)))
                    share = L.mul(share, {series})
                    L.store(held, shares + k * {N}, share)
                    L.store(held, costs + k * {N}, cost)
                    total, mean = L.add(total, share), L.add(mean, L.mul(share, cost))

                mean, weight = L.div(mean, total), L.div(L.load(batch, x + width * {N}, {N}), total)
                for k in range(K):
                    gate, cost = y + k * (1 + m) * {N}, L.load(held, costs + k * {N}, {N})
                    share = L.mul(L.load(held, shares + k * {N}, {N}), weight)
                    L.store(values, gate, L.mul(L.sub(cost, mean), share))
                    pull = L.div(share, cost) if root else L.add(share, share)
                    for output in range(gate + {N}, gate + (1 + m) * {N}, {N}):
                        L.store(values, output, L.mul(L.load(values, output, {N}), pull))

            fading = max(0.01, 1 / (step + 1))
            for row in range(rows):
                rate = rates[step] * (1.0 if row % (1 + m) else {gate_rate})
                for i in range(r):
                    total = zero
                    for tile in range(tiles):
                        feature = L.load(batch, (tile * (width + 1) + i) * {N}, {N})
                        value = L.load(values, (tile * rows + row) * {N}, {N})
                        total = L.add(total, L.mul(feature, value))
                    slope, at = L.total(total), (start * rows + row) * r + i
                    slope = slope if slope - slope == 0 else np.float32(0)
                    means[at] += 0.1 * (slope - means[at])
                    squares[at] += fading * (min(slope * slope, 1e37) - squares[at])
                    params[at] -= rate * means[at] / (np.sqrt(squares[at]) + 1e-9)
"""


class FusedAdam:
    """Does what `torch_adam` does, given the mixture's constants."""

    def __init__(self, batch: int, **constants: float) -> None:
        series = "zero"
        for i in reversed(range(7)):
            term = math.log(2) ** i / math.factorial(i)
            series = f"L.add(L.mul({series}, rest), L.fill(zero, {term!r}))"
        fixed = {"N": _LANES, "log2e": 1 / math.log(2), "series": series}
        self.module = numba_module(_KERNEL.format(batch=batch, **fixed, **constants), _PREAMBLE)

    def __call__(
        self,
        params: Tensor,
        table: Tensor,
        weights: Tensor,
        picks: Tensor,
        rates: Tensor,
        sharpness: float,
        root: bool,
    ) -> Tensor:
        (starts, regions, rows, r), batch = params.shape, picks.shape[1]
        moved = params.clone(memory_format=torch.contiguous_format)
        means, squares = torch.zeros_like(moved), torch.zeros_like(moved)
        sizes = (table.shape[1] + 1) * batch, regions * rows * batch, 2 * regions * _LANES
        room = [params.new_zeros(starts, size) for size in sizes]
        given = table, weights.float(), picks, rates, params.new_tensor([sharpness])
        shape = starts, regions, rows - 1, r, int(root)
        run_on_threads(self.module, starts, moved, means, squares, *room, *given, *shape)
        return moved
