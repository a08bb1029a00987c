"""The optimiser interface, and the loop that drives one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch import Generator, Tensor

Objective = Callable[[Tensor], Tensor]  # params [P, D] → loss [P], always minimised


@dataclass(frozen=True)
class State:
    """What every optimiser remembers. Each adds its own fields."""

    mean: Tensor  # [..., D]
    sigma: Tensor  # a scalar, or one per parameter
    generation: int


S = TypeVar("S", bound=State)


class Optimizer(Protocol[S]):
    """Frozen settings with pure functions over a `State`."""

    @property
    def population(self) -> int: ...

    def start(self, mean: Tensor) -> S: ...

    def ask(self, state: S, generator: Generator) -> Tensor:
        """Draw a population [P, D]."""

    def tell(self, state: S, candidates: Tensor, losses: Tensor) -> S:
        """Learn from the losses [P] of that population. NaN counts as worst."""


def normal(generator: Generator, like: Tensor, *shape: int) -> Tensor:
    """Gaussian noise, drawn where it is used. The generator is one for that device."""
    return torch.randn(shape, generator=generator, dtype=like.dtype, device=like.device)


@dataclass(frozen=True)
class Generation:
    mean: Tensor  # [D]
    update_ratio: float  # |this update| / |mean|
    best: Tensor  # [D], the best candidate so far, the start included
    best_loss: float
    improved: bool


def generations(
    optimizer: Optimizer[Any], objective: Objective, start: Tensor, generator: Generator
) -> Iterator[Generation]:
    """Minimise a deterministic objective for as long as the caller keeps asking.

    The mean is scored in the same batch as its population, one generation late. Reading its two
    figures, together, is the only time that a generation waits for the device.
    """
    state, best, best_loss = optimizer.start(start), start, torch.inf
    while True:
        candidates = optimizer.ask(state, generator)
        scored = torch.cat([state.mean[None], candidates])
        losses = objective(scored)
        lowest, index = losses.nan_to_num(torch.inf, torch.inf).min(0)
        before, state = state.mean, optimizer.tell(state, candidates, losses[1:])
        size = state.mean.norm().clamp(min=torch.finfo(before.dtype).tiny)
        loss, ratio = torch.stack([lowest, (state.mean - before).norm() / size]).tolist()
        if improved := loss < best_loss:
            best, best_loss = scored.index_select(0, index[None])[0], loss
        yield Generation(state.mean, ratio, best, best_loss, improved)
