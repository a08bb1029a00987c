"""Antithetic pairs θ ± σε, as both evolution strategies draw and read them."""

import math

import torch
from torch import Generator, Tensor

from distill.optimizers.optimizer import normal
from distill.optimizers.shaping import worst_for_nan

_RIDGE = 1e-14  # above the rounding of the products, so that the factor always exists


def directions(mean: Tensor, pairs: int, generator: Generator, equal_lengths: bool) -> Tensor:
    """The ε [pairs, D], orthogonal in blocks of D. Their lengths are √D, or a Gaussian's."""
    size = len(mean)
    block = min(size, pairs)
    draws = normal(generator, mean, -(-pairs // block), size, block).double().mT
    # Gram-Schmidt by a Cholesky factor, which a GPU does for all blocks at once, as it does not QR.
    gram = draws @ draws.mT
    gram.diagonal(dim1=1, dim2=2).add_(_RIDGE * size)
    unit = torch.linalg.solve_triangular(torch.linalg.cholesky_ex(gram).L, draws, upper=False)
    lengths = math.sqrt(size) if equal_lengths else draws.norm(dim=2, keepdim=True)
    return (unit * lengths).reshape(-1, size)[:pairs].to(mean.dtype)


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
