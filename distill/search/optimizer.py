"""The optimiser interface, and the loop that drives one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Generator, Tensor

Objective = Callable[[Tensor], Tensor]  # params [P, D] → loss [P], always minimised


class State(NamedTuple):
    """All that an optimiser remembers. `_asdict()` is plain tensors, ready for `torch.save`."""

    mean: Tensor  # [..., D]
    sigma: Tensor  # a scalar, or one per parameter
    generation: int
    memory: dict[str, Tensor]
    update_ratio: Tensor  # |last update| / |mean|


class Optimizer(Protocol):
    """Frozen settings with pure functions over a `State`."""

    def start(self, mean: Tensor) -> State: ...

    def ask(self, state: State, generator: Generator) -> Tensor:
        """Draw a population [P, D]."""

    def tell(self, state: State, candidates: Tensor, losses: Tensor) -> State:
        """Learn from the losses [P] of that population. NaN counts as worst."""


def first_state(mean: Tensor, sigma: float, **memory: Tensor) -> State:
    return State(mean, mean.new_tensor(sigma), 0, memory, mean.new_zeros(()))


def next_state(state: State, mean: Tensor, sigma: Tensor, **memory: Tensor) -> State:
    ratio = (mean - state.mean).norm() / mean.norm().clamp(min=torch.finfo(mean.dtype).tiny)
    return State(mean, sigma, state.generation + 1, state.memory | memory, ratio)


def normal(generator: Generator, like: Tensor, *shape: int) -> Tensor:
    """Gaussian noise on the generator's device, so one seed serves any device of `like`."""
    return torch.randn(shape, generator=generator, dtype=like.dtype, device=generator.device)


@dataclass(frozen=True)
class Generation:
    state: State
    best: Tensor  # [D], the best candidate so far, the start included
    best_loss: float
    improved: bool


def generations(
    optimizer: Optimizer, objective: Objective, start: Tensor, generator: Generator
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
        state = optimizer.tell(state, candidates, losses[1:])
        yield Generation(state, best, best_loss, improved)
