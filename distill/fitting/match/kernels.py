"""Sums of squared clipped errors, for every candidate over every state: by torch, and fused.

A kernel takes coefficients [P, m, r] and a table [r + 3m, N], both in float32, and gives [P] in
float64. The table holds r features, and then for each of the m actions the error at zero
coefficients, the least error and the most. N is a multiple of `BLOCK`.

The fused kernels keep a tile of errors in registers. Each job sums one slice of the states in a
fixed order, so the result does not depend on the threads.
"""

from collections.abc import Callable
from functools import cache
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.functional import pad

from distill.core.devices import Chunks
from distill.sim.kernels.codegen import indent
from distill.sim.kernels.launching import launch, numba_module, run_on_threads, triton_module

Kernel = Callable[[Tensor, Tensor], Tensor]
BLOCK = 512  # states
MOST_FEATURES = 128  # with more, the product is all of the work, and torch's is the faster
_FEW_FEATURES = 8  # up to which unrolled multiply-adds beat a matrix product, on either device


class TorchErrors:
    """One product per `chunk` of outputs, which should stay in a CPU's cache, or fill a GPU."""

    def __init__(self, device: torch.device, chunk: int | None = None) -> None:
        self._chunk = chunk or 1 << (19 if device.type == "cpu" else 27)
        self._states: dict[int, Chunks] = {}  # by the number of rows that they are worked on with

    def __call__(self, rows: Tensor, table: Tensor) -> Tensor:
        groups = rows.split(max(self._chunk // (1024 * rows.shape[1]), 1))
        return torch.cat([self._group(group, table) for group in groups])

    def _group(self, rows: Tensor, table: Tensor) -> Tensor:
        flat, (count, m, r) = rows.flatten(0, 1), rows.shape

        def part(states: slice) -> Tensor:
            features, residual, low, high = table[:, states].split([r, m, m, m])
            errors = (flat @ features).view(count, m, -1).add_(residual).clamp_(low, high)
            return torch.linalg.vector_norm(errors.flatten(1), dim=1)

        chunks = self._states.setdefault(count, Chunks(self._chunk // len(flat)))
        return torch.stack(chunks.map(part, table.shape[1])).double().square().sum(0)


_CPU_SLICES = 64
_NUMBA = """\
def kernel(rows, table, sums, candidates, m, features, slices, first, last):
    r = {r}
    count = len(table) // (r + 3 * m)
    spare = np.empty((r + 3 * m) * {block} + L.CACHE_LINE, np.float32)
    block = spare[-np.intp(spare.ctypes.data) % L.CACHE_LINE // spare.itemsize :]
    blocks = count // {block}
    for job in range(first, last):
        for index in range(blocks * job // slices, blocks * (job + 1) // slices):
            # In the order of use: the table's own rows may all fall on the same cache lines.
            for k in range(r + 3 * m):
                for at in range(0, {block}, {lanes}):
                    values = L.load(table, k * count + index * {block} + at, {lanes})
                    L.store(block, at * (r + 3 * m) + k * {lanes}, values)
            zero = L.fill(L.load(block, 0, {lanes}), 0)
            for candidate in range(0, candidates, {tile}):
{clear}
                for j in range(m):
                    law = (candidate * m + j) * r
                    for at in range(0, (r + 3 * m) * {block}, (r + 3 * m) * {lanes}):
                        residual = L.load(block, at + (r + j) * {lanes}, {lanes})
{start}
                        for k in range(r):
                            feature = L.load(block, at + k * {lanes}, {lanes})
{multiply}
                        low = L.load(block, at + (r + m + j) * {lanes}, {lanes})
                        high = L.load(block, at + (r + 2 * m + j) * {lanes}, {lanes})
{square}
{keep}
"""
_FOR_EACH_CANDIDATE = {
    "clear": (4, "total{i} = zero"),
    "start": (6, "error{i} = residual"),
    "multiply": (
        7,
        "error{i} = L.add(error{i}, "
        "L.mul(L.fill(zero, rows[np.uint64(law + {i} * m * r + k)]), feature))",
    ),
    "square": (
        6,
        "error{i} = L.lesser(L.greater(error{i}, low), high); "
        "total{i} = L.add(total{i}, L.mul(error{i}, error{i}))",
    ),
    "keep": (4, "sums[job * candidates + candidate + {i}] += L.total(total{i})"),
}


@cache
def _cpu_kernel(features: int | None) -> tuple[ModuleType, int]:
    """The module for so many features, or for any number, and the candidates in its tile.

    A few features are unrolled, and a vector of each stays in a register for the whole tile. With
    more, the tile is that of a matrix product: 12 registers of errors, which AVX2's 16 can hold.
    """
    from distill.sim.kernels.lanes import vector_registers  # Numba is slow to import

    tile, registers = (8, 1) if features else (6, 2)
    lanes = registers * vector_registers().size // torch.float32.itemsize
    lines = {
        name: indent([line.format(i=i) for i in range(tile)], depth)
        for name, (depth, line) in _FOR_EACH_CANDIDATE.items()
    }
    source = _NUMBA.format(r=features or "features", block=BLOCK, lanes=lanes, tile=tile, **lines)
    return numba_module(source), tile


def numba_errors(rows: Tensor, table: Tensor) -> Tensor:
    features = rows.shape[2]
    module, tile = _cpu_kernel(features if features <= _FEW_FEATURES else None)
    whole = pad(rows, (0, 0, 0, 0, 0, -len(rows) % tile))
    slices = min(table.shape[1] // BLOCK, _CPU_SLICES)
    sums = rows.new_zeros(slices, len(whole), dtype=torch.float64)
    run_on_threads(module, slices, whole, table, sums, *whole.shape, slices)
    return sums.sum(0)[: len(rows)]


# Three products on the tensor cores are as exact as one in float32.
_TRITON = """\
@triton.jit(do_not_specialize=["candidates", "m", "slices"])
def kernel(
    rows, table, sums, candidates, m, count, slices,
    R: tl.constexpr, TILE: tl.constexpr, STATES: tl.constexpr, DEPTH: tl.constexpr,
):
    tiles = tl.cdiv(candidates, TILE)
    candidate = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    job = (tl.program_id(0) // tiles).to(tl.int64)
    j, piece, live = job % m, job // m, candidate < candidates
    law = rows + (candidate * m + j) * R
    blocks = count // STATES
    total = tl.zeros([TILE, STATES], tl.float32)
    for index in range(blocks * piece // slices, blocks * (piece + 1) // slices):
        column = table + index * STATES + tl.arange(0, STATES)[None, :]
        error = tl.broadcast_to(tl.load(column + (R + j) * count), [TILE, STATES])
        if DEPTH:
            for first in range(0, R, DEPTH):
                k = (first + tl.arange(0, DEPTH)).to(tl.int64)
                weights = tl.load(law[:, None] + k[None, :], live[:, None] & (k[None, :] < R), 0)
                features = tl.load(column + k[:, None] * count, k[:, None] < R, 0)
                error = tl.dot(weights, features, error, input_precision="tf32x3")
        else:
            for i in tl.static_range(R):
                weight = tl.load(law + i, live, 0)[:, None]
                error += weight * tl.load(column + i * count.to(tl.int64))
        error = tl.maximum(error, tl.load(column + (R + m + j) * count))
        error = tl.minimum(error, tl.load(column + (R + 2 * m + j) * count))
        total += error * error
    tl.store(sums + job * candidates + candidate, tl.sum(total, 1), live)
"""
_GPU_SLICE = 8192  # states at most, which keeps a float32 sum exact enough
_GPU_PROGRAMS = 2048  # that fill a large card


class TritonErrors:
    def __init__(self) -> None:
        self.module = triton_module(_TRITON)

    @staticmethod
    def tiling(features: int) -> dict[str, int]:
        if features <= _FEW_FEATURES:
            return {"R": features, "TILE": 8, "STATES": BLOCK, "DEPTH": 0}
        return {"R": features, "TILE": 64, "STATES": 64, "DEPTH": 16}

    def __call__(self, rows: Tensor, table: Tensor) -> Tensor:
        (candidates, m, r), count = rows.shape, table.shape[1]
        tiling = self.tiling(r)
        per_slice = m * -(-candidates // tiling["TILE"])
        slices = max(-(-count // _GPU_SLICE), min(_GPU_PROGRAMS // per_slice, count // BLOCK))
        sums = rows.new_empty(slices * m, candidates)
        arguments = rows, table, sums, candidates, m, count, slices
        launch(self.module, slices * per_slice, *arguments, **tiling)
        return sums.sum(0, dtype=torch.float64)


def fused_errors(device: torch.device) -> Kernel:
    return numba_errors if device.type == "cpu" else TritonErrors()
