"""The imitation loss of a whole population, in units of `unit`²."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from distill.fitting.match.whitening import Coordinates, Moments, Samples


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

    The work is one product per chunk, and memory does not grow with candidates × states. It runs
    in float32 on whitened states and on the change from the origin, where that is enough.
    `chunk` is how many outputs are worked on at a time.
    """

    def __init__(
        self,
        parts: Sequence[Samples],
        coordinates: Coordinates,
        unit: float,
        chunk: int | None = None,
    ) -> None:
        origin, basis = coordinates.origin, coordinates.basis
        # On a CPU a chunk should stay in the cache. On a GPU it should fill the card.
        self._chunk = chunk or 1 << (19 if basis.device.type == "cpu" else 27)
        self._coordinates, self._parts = coordinates, []
        low, high = basis.new_tensor(origin.actions.limits)
        for states, targets, weight in parts:
            features = basis @ pad(states, (0, 1), value=1.0).T
            errors = [(outputs - targets).T for outputs in (origin.outputs(states), low, high)]
            columns = [(column / unit).float().contiguous() for column in (features, *errors)]
            self._parts.append((columns, weight / len(states)))

    def __call__(self, params: Tensor) -> Tensor:
        rows = self._coordinates.rows(params).float()
        groups = rows.split(max(self._chunk // (1024 * rows.shape[1]), 1))
        return torch.cat([self._score(group) for group in groups])

    def _score(self, rows: Tensor) -> Tensor:
        """For coefficients [P, m, r]. clip(u) − target is u − target, clipped to shifted limits."""
        total, flat = rows.new_zeros(len(rows), dtype=torch.float64), rows.flatten(0, 1)
        width = max(self._chunk // len(flat), 1)
        for columns, weight in self._parts:
            for features, residual, low, high in zip(
                *(c.split(width, 1) for c in columns), strict=True
            ):
                errors = (flat @ features).view(len(rows), *residual.shape)
                errors = errors.add_(residual).clamp_(low, high).flatten(1)
                total.add_(torch.linalg.vector_norm(errors, dim=1).double().square(), alpha=weight)
        return total
