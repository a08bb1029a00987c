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
    """Gaussian noise on the generator's device, so one seed serves any device of `like`."""
    return torch.randn(shape, generator=generator, dtype=like.dtype, device=generator.device)


@dataclass(frozen=True)
class Generation:
    mean: Tensor  # [D]
    update_ratio: Tensor  # |this update| / |mean|
    best: Tensor  # [D], the best candidate so far, the start included
    best_loss: float
    improved: bool


def generations(
    optimizer: Optimizer[Any], objective: Objective, start: Tensor, generator: Generator
) -> Iterator[Generation]:
    """Minimise a deterministic objective for as long as the caller keeps asking.

    The mean is scored in the same batch as its population, one generation late. Reading the best
    loss is the only host synchronisation of a generation.
    """
    state, best, best_loss = optimizer.start(start), start, torch.inf
    while True:
        candidates = optimizer.ask(state, generator)
        scored = torch.cat([state.mean[None], candidates])
        losses = objective(scored)
        lowest, index = losses.nan_to_num(torch.inf, torch.inf).min(0)
        loss = lowest.item()
        improved = loss < best_loss
        if improved:
            best, best_loss = scored.index_select(0, index[None])[0], loss
        before, state = state.mean, optimizer.tell(state, candidates, losses[1:])
        size = state.mean.norm().clamp(min=torch.finfo(before.dtype).tiny)
        yield Generation(state.mean, (state.mean - before).norm() / size, best, best_loss, improved)
