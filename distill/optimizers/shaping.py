"""Turning losses into weights, without host synchronisation."""

import torch
from torch import Tensor


def worst_for_nan(losses: Tensor) -> Tensor:
    """Replace NaN and inf by a value past the worst finite loss."""
    finite = losses.isfinite()
    high = losses.where(finite, -torch.inf).amax(-1, keepdim=True)
    low = losses.where(finite, torch.inf).amin(-1, keepdim=True)
    worst = high + (high - low).where(high > low, high.abs() + 1)
    return losses.where(finite, worst.nan_to_num(0, 0, 0))


def distinct(losses: Tensor) -> Tensor:
    """False [..., 1] where all losses are equal up to rounding, which must mean no step."""
    low, high = losses.amin(-1, keepdim=True), losses.amax(-1, keepdim=True)
    return high - low > 8 * torch.finfo(losses.dtype).eps * torch.maximum(low.abs(), high.abs())


def standardised(losses: Tensor) -> Tensor:
    centred = losses - losses.mean(-1, keepdim=True)
    return (centred / centred.square().mean(-1, keepdim=True).sqrt()).where(distinct(losses), 0)


def centred_ranks(losses: Tensor) -> Tensor:
    """Ranks from -0.5 for the lowest loss to 0.5. Ties share their mean rank, and NaN is last."""
    losses = worst_for_nan(losses)
    ordered = losses.sort(-1).values
    below = torch.searchsorted(ordered, losses)
    up_to = torch.searchsorted(ordered, losses, right=True)
    ranks = (below + up_to - 1).to(losses.dtype) / (2 * max(losses.shape[-1] - 1, 1)) - 0.5
    return ranks.where(distinct(losses), 0)
