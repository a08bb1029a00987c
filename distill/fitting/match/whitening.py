"""Second moments of the data, and the whitened coordinates that searches run in.

States here have condition numbers up to 10¹¹ and actions range from 10⁻⁶ to 15. In whitened
coordinates the imitation loss is a round bowl of unit size, so no setting depends on the plant.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from distill.laws.law import Law

_CONSTANT = 1e-13  # a spread, relative to the mean, that is only rounding
_UNEXCITED = 1e-12  # a direction's variance, relative to the largest, below which it is left alone


class Samples(NamedTuple):
    """States [N, n] with target outputs [N, m], and their share of the loss."""

    states: Tensor
    targets: Tensor
    weight: float = 1.0


class Moments(NamedTuple):
    """The mean and covariance of (state, target), in float64."""

    mean: Tensor  # [n + m]
    covariance: Tensor  # [n + m, n + m]
    n: int

    @classmethod
    def of(cls, parts: Sequence[Samples]) -> "Moments":
        """The weights of the parts sum to one."""
        means, covariances = [], []
        for states, targets, _ in parts:
            both = torch.cat([states.T, targets.T]).double()
            # Taking the first row off first makes a state that never moves exactly zero.
            first = both[:, 0].clone()
            offset = both.sub_(first[:, None]).mean(1)
            both -= offset[:, None]
            means.append(first + offset)
            covariances.append(both @ both.T / len(states))
        mean = means[0] + sum(
            p.weight * (own - means[0]) for p, own in zip(parts, means, strict=True)
        )
        covariance = torch.zeros_like(covariances[0])
        for part, own, spread in zip(parts, means, covariances, strict=True):
            covariance += part.weight * (spread + (own - mean).outer(own - mean))
        return cls(mean, covariance, parts[0].states.shape[1])

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        """E[(left · z)(right · z)ᵀ] for rows over z = (state, 1, target)."""
        a, b = (torch.cat([r[:, : self.n], r[:, self.n + 1 :]], dim=1) for r in (left, right))
        means = a @ self.mean + left[:, self.n], b @ self.mean + right[:, self.n]
        return a @ self.covariance @ b.T + torch.outer(*means)

    @property
    def state_mean(self) -> Tensor:
        return self.mean[: self.n]

    @property
    def state_covariance(self) -> Tensor:
        return self.covariance[: self.n, : self.n]

    @property
    def spread(self) -> Tensor:
        """The standard deviation of each state [n]."""
        return self.state_covariance.diagonal().sqrt()

    @property
    def target_size(self) -> float:
        """The root mean square of the target vector."""
        return (self.covariance.diagonal() + self.mean**2)[self.n :].sum().sqrt().item()


def correlation(mean: Tensor, covariance: Tensor, centred: bool) -> tuple[Tensor, Tensor]:
    """Second moments [n, n] with each entry scaled to unit size, and those scales [n].

    They are about the mean if `centred`, and else about zero. What never moves gets zeros.
    """
    second = covariance if centred else covariance + mean.outer(mean)
    size = second.diagonal().clamp(min=0).sqrt()
    inverse = size.reciprocal().where(size > _CONSTANT * mean.abs(), 0)
    return second * inverse.outer(inverse), inverse


def whiten(mean: Tensor, covariance: Tensor, free: Tensor, ridge: float = 0.0) -> Tensor:
    """A basis [r, n + 1] whose products with (state, 1) have the identity as second moments.

    It spans only the columns that are `free` [n + 1], and only directions that the data excites.
    `ridge` holds back the weakly excited directions instead, and keeps r the same for any data.
    """
    n, centred = len(mean), bool(free[-1])
    unit, inverse = correlation(mean, covariance, centred)
    used = (free[:-1] & ((inverse > 0) | (ridge > 0))).nonzero()[:, 0]
    values, vectors = torch.linalg.eigh(unit[used][:, used])
    if ridge:  # the symmetric root changes smoothly with the data, where eigenvectors do not
        rows = (vectors * (values.clamp(min=0) + ridge).rsqrt()) @ vectors.T
    else:
        rows = (vectors * values.rsqrt()).T[values > _UNEXCITED * values.sum()]
    basis = mean.new_zeros(len(rows) + centred, n + 1)
    basis[: len(rows), used] = rows * inverse[used]
    if centred:
        basis[:, -1] = -basis[:, :-1] @ mean
        basis[-1, -1] = 1
    return basis


class Chart(Protocol):
    """The laws that a search may reach, as a function of flat parameters [..., size]."""

    @property
    def size(self) -> int: ...

    def zero(self) -> Tensor: ...

    def laws(self, params: Tensor) -> Law: ...


@dataclass(frozen=True)
class Coordinates:
    """The laws with coefficient matrices `origin + θ · basis`, for flat θ [..., m · r]."""

    origin: Law
    basis: Tensor  # [r, n + 1]

    @property
    def size(self) -> int:
        return self.origin.actions.size * len(self.basis)

    def zero(self) -> Tensor:
        return self.basis.new_zeros(self.size)

    def rows(self, params: Tensor) -> Tensor:
        return params.unflatten(-1, (self.origin.actions.size, len(self.basis)))

    def laws(self, params: Tensor) -> Law:
        return Law.of(self.origin.matrix + self.rows(params) @ self.basis, self.origin.actions)
