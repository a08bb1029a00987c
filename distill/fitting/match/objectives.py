"""The imitation loss of a whole population, in units of `unit`²."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from distill.fitting.match.kernels import BLOCK, MOST_FEATURES, Kernel, TorchErrors, fused_errors
from distill.fitting.match.whitening import Coordinates, Moments, Samples
from distill.sim.kernels.self_test import self_tested

_REPAYS_FUSING = {"cpu": 5e8, "cuda": 1e11}  # outputs


class MomentObjective:
    """The mean squared error without clipping. It costs the same for any number of states."""

    def __init__(self, moments: Moments, coordinates: Coordinates, unit: float) -> None:
        origin, basis = coordinates.origin, coordinates.basis
        m = origin.actions.size
        minus_targets = -torch.diag(basis.new_ones(m))
        rows = torch.cat([pad(basis, (0, m)), torch.cat([origin.matrix, minus_targets], 1)])
        products, r = moments.product(rows / unit, rows / unit), len(basis)
        self._coordinates, self._gram, self._cross = coordinates, products[:r, :r], products[r:, :r]
        self._constant = products[r:, r:].trace()

    def __call__(self, params: Tensor) -> Tensor:
        rows = self._coordinates.rows(params)
        return ((rows @ self._gram + 2 * self._cross) * rows).sum((-2, -1)) + self._constant

    def least_squares(self) -> Tensor:
        return -torch.linalg.solve(self._gram, self._cross, left=False).flatten()


class ClippedObjective:
    """The mean squared error of the actions as applied, for all candidates on all states.

    It runs in float32 on whitened states and on the change from the origin, where that is enough.
    clip(u) − target is u − target, clipped to shifted limits. A part's weight scales its columns.

    It starts with torch, and takes up a fused `kernel` once torch has worked for about as long as
    that takes to build. Work is counted, and not timed, so that a seed fixes the result.
    """

    def __init__(self, parts: Sequence[Samples], coordinates: Coordinates, unit: float) -> None:
        origin, basis, columns = coordinates.origin, coordinates.basis, []
        self._coordinates, self._count = coordinates, sum(len(part.states) for part in parts)
        low, high = basis.new_tensor(origin.actions.limits)
        for states, targets, weight in parts:
            features = basis @ pad(states, (0, 1), value=1.0).T
            errors = [(outputs - targets).T for outputs in (origin.outputs(states), low, high)]
            scale = (weight * self._count / len(states)) ** 0.5 / unit
            columns.append(torch.cat([features, *errors]).mul_(scale).float())
        self.table = pad(torch.cat(columns, 1), (0, -self._count % BLOCK))
        self.kernel: Kernel = TorchErrors(basis.device)
        self._until_fused = _REPAYS_FUSING[basis.device.type]

    def __call__(self, params: Tensor) -> Tensor:
        rows = self._coordinates.rows(params).float()
        self._until_fused -= rows.shape[0] * rows.shape[1] * self._count
        if self._until_fused < 0 and rows.shape[2] <= MOST_FEATURES:
            self.fuse(rows)
        # The fused clip would turn NaN into a limit.
        return self.kernel(rows, self.table) / self._count + 0 * rows.sum((1, 2))

    def fuse(self, rows: Tensor) -> None:
        """Take up the fused kernel, if it agrees with torch on some of these rows [P, m, r]."""
        few, table = rows[:: max(len(rows) // 70, 1)], self.table[:, : 3 * BLOCK].contiguous()
        build, self._until_fused = partial(fused_errors, rows.device), math.inf
        self.kernel = self_tested(build, self.kernel, lambda kernel: kernel(few, table)[None])
