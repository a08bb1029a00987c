"""Antithetic pairs θ ± σε, as both evolution strategies draw and read them."""

import math

import torch
from torch import Generator, Tensor

from distill.optimizers.optimizer import normal
from distill.optimizers.shaping import worst_for_nan


def directions(mean: Tensor, pairs: int, generator: Generator, equal_lengths: bool) -> Tensor:
    """The ε [pairs, D], orthogonal in blocks of D. Their lengths are √D, or a Gaussian's."""
    size = len(mean)
    block = min(size, pairs)
    draws = normal(generator, mean, -(-pairs // block), size, block)
    q, r = torch.linalg.qr(draws)
    q = q * r.diagonal(dim1=-2, dim2=-1).sign()[:, None]  # makes the directions uniform
    q = q * (math.sqrt(size) if equal_lengths else draws.norm(dim=1, keepdim=True))
    return q.mT.reshape(-1, size)[:pairs].to(mean.device)


def mirrored(mean: Tensor, offsets: Tensor) -> Tensor:
    return torch.cat([mean + offsets, mean - offsets])


def best_pairs(candidates: Tensor, losses: Tensor, most: int | None) -> tuple[Tensor, Tensor]:
    """The offsets σε [k, D] and the losses [2k] of the pairs with the best better halves."""
    pairs = len(losses) // 2
    offsets, losses = (candidates[:pairs] - candidates[pairs:]) / 2, worst_for_nan(losses)
    if not most or most >= pairs:
        return offsets, losses
    kept = losses.view(2, pairs).amin(0).argsort(stable=True)[:most]
    return offsets[kept], losses.view(2, pairs)[:, kept].flatten()
