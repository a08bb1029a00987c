"""Antithetic evolution strategies."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Generator, Tensor

from distill.optimizers import pairs, shaping
from distill.optimizers.adam import Adam
from distill.optimizers.optimizer import State


@dataclass(frozen=True)
class ESState(State):
    velocity: Tensor
    adam: Adam


@dataclass(frozen=True)
class AntitheticES:
    """Score θ ± σε, weight each ε by its pair's difference, and step against that.

    The ε are orthogonal and of equal length, so with D pairs the `raw` weights give the exact
    gradient of a quadratic. `standardised` weights (Mania et al., arXiv 1803.07055) and `ranks`
    forget the scale of the loss, so they need `decay` to settle.
    """

    population: int
    sigma: float
    step_size: float
    weighting: Literal["raw", "standardised", "ranks"] = "raw"
    top_pairs: int | None = None
    adam: bool = False
    l2: float = 0.0
    momentum: float = 0.0
    decay: float = 1.0  # of σ and the step, per generation

    def start(self, mean: Tensor) -> ESState:
        sigma = mean.new_tensor(self.sigma)
        return ESState(mean, sigma, 0, torch.zeros_like(mean), Adam.start(mean))

    def ask(self, state: ESState, generator: Generator) -> Tensor:
        noise = pairs.directions(state.mean, self.population // 2, generator, equal_lengths=True)
        return pairs.mirrored(state.mean, state.sigma * noise)

    def tell(self, state: ESState, candidates: Tensor, losses: Tensor) -> ESState:
        offsets, losses = pairs.best_pairs(candidates, losses, self.top_pairs)
        plus, minus = self._scores(losses, state.sigma).view(2, -1)
        gradient = (plus - minus) @ offsets / (len(offsets) * state.sigma) + self.l2 * state.mean
        adam, velocity = state.adam, state.velocity
        if self.adam:
            gradient, adam = adam.direction(gradient, state.generation)
        step = -self.step_size * state.sigma / self.sigma * gradient
        if self.momentum:  # Nesterov's, dropped whenever it points uphill
            velocity = self.momentum * velocity * (velocity @ step > 0) + step
            step = step + self.momentum * velocity
        sigma = state.sigma * self.decay
        return ESState(state.mean + step, sigma, state.generation + 1, velocity, adam)

    def _scores(self, losses: Tensor, sigma: Tensor) -> Tensor:
        if self.weighting == "ranks":
            return 2 * shaping.centred_ranks(losses)
        if self.weighting == "standardised":
            return shaping.standardised(losses)
        return (losses / (2 * sigma)).where(shaping.distinct(losses), 0)
