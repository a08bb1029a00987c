"""Coordinates for a law with several regions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from distill.fitting.match.whitening import Chart, Coordinates, Moments
from distill.laws.law import Law

_APART, _GATE = 0.6, 0.1  # the size of those moves, beside that of all the laws together


class Move(NamedTuple):
    """Parameters θ [q, r] add `onto` · θ · `basis` to a law's matrix."""

    onto: Tensor  # [rows of the matrix, q]
    basis: Tensor  # [r, n + 1]


@dataclass(frozen=True)
class Moves:
    """The sum of some moves from `origin`. A row that none is onto stays exactly as it is."""

    origin: Law
    moves: Sequence[Move]

    @property
    def sizes(self) -> list[int]:
        return [onto.shape[1] * len(basis) for onto, basis in self.moves]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    def zero(self) -> Tensor:
        return self.origin.parameters.new_zeros(self.size)

    def laws(self, params: Tensor) -> Law:
        if not self.moves:
            return self.origin.map(lambda own: own + params.sum(-1, keepdim=True))
        changes = [
            own.unflatten(-1, (onto.shape[1], len(basis))) @ basis
            for own, (onto, basis) in zip(params.split(self.sizes, -1), self.moves, strict=True)
        ]
        change = torch.cat([move.onto for move in self.moves], 1) @ torch.cat(changes, -2)
        return Law.of(self.origin.matrix + change, self.origin.actions)


def rows_of(law: Law) -> Tensor:
    """Unit vectors [rows of the matrix, K, 1 + m], laid out as its blocks are."""
    return torch.diag(torch.ones_like(law.matrix[:, 0])).unflatten(1, (law.regions, -1))


def for_return(
    law: Law, basis: Tensor, unit: float, moments: Moments, regions: Sequence[int] | None
) -> Chart:
    """Each row of `basis` moves an output by `unit`. Only the `regions` change, where given.

    The laws move all together as well as apart, since what helps in one region mostly helps in the
    next. The gate's moves are in proportion to the spread of its scores.
    """
    if not law.switches:
        return Coordinates(law, basis)
    rows = rows_of(law)
    own = rows[:, slice(None) if regions is None else regions, 1:]
    onto = [own.sum(1), _APART * own.flatten(1)] if own.shape[1] > 1 else [own[:, 0]]
    if regions is None:
        gate = pad(law.blocks[:, 0] - law.blocks[:, 0].mean(0), (0, law.actions.size))
        spread = moments.product(gate, gate).diagonal().mean().sqrt()
        onto.append(rows[..., 0] * _GATE * spread / unit)
    return Moves(law, [Move(torch.cat(onto, 1), basis)])
