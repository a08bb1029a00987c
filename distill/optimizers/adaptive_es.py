"""Antithetic evolution strategies that learn the size and the shape of their noise."""

import math
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from distill.optimizers import pairs, shaping
from distill.optimizers.adam import Adam
from distill.optimizers.optimizer import State


@dataclass(frozen=True)
class AdaptiveState(State):
    shape: Tensor  # [D, D]: a candidate is θ ± σ ε · shape
    path: Tensor  # [D], the fading sum of the mean's moves, in units of ε
    adam: Adam


@dataclass(frozen=True)
class AdaptiveES:
    """Rank the candidates, and move toward the better half. The step is in units of σ.

    The shape follows the natural gradient, and σ grows while the path is longer than a random
    walk's. Constrained searches end on a thin edge, which round noise cannot follow.
    """

    population: int
    sigma: float
    step_size: float
    top_pairs: int | None = None
    adam: bool = False
    l2: float = 0.0

    def start(self, mean: Tensor) -> AdaptiveState:
        sigma, shape = mean.new_tensor(self.sigma), torch.diag(torch.ones_like(mean))
        return AdaptiveState(mean, sigma, 0, shape, torch.zeros_like(mean), Adam.start(mean))

    def ask(self, state: AdaptiveState, generator: Generator) -> Tensor:
        # Unequal lengths let the ranks tell whether σ is too large.
        noise = pairs.directions(state.mean, self.population // 2, generator, equal_lengths=False)
        return pairs.mirrored(state.mean, state.sigma * (noise @ state.shape))

    def tell(self, state: AdaptiveState, candidates: Tensor, losses: Tensor) -> AdaptiveState:
        offsets, losses = pairs.best_pairs(candidates, losses, self.top_pairs)
        size, count = offsets.shape[1], len(losses)
        noise = torch.linalg.solve_ex(state.shape, offsets / state.sigma, left=False).result
        noise = noise.nan_to_num(0, 0, 0)
        rank = (shaping.centred_ranks(losses) + 0.5) * (count - 1) + 1
        utility = math.log((count + 1) / 2) - rank.log()
        elite = utility.clamp(min=0)
        total = elite.sum().clamp(min=1e-9)
        plus, minus = (elite / total).view(2, -1)
        move = (plus - minus) @ noise
        informed = shaping.distinct(losses)[0]

        parents = count / 4 + 1
        pace = (parents + 2) / (size + parents + 5)
        squares = (elite / total).square().sum()
        by_chance = squares - (1 - squares) / max(count - 1, 1)  # E|plus − minus|² for random ranks
        unit_move = move / by_chance.clamp(min=1e-9).sqrt()
        path = (1 - pace) * state.path + math.sqrt(pace * (2 - pace)) * unit_move
        usual = math.sqrt(size) * (1 - 1 / (4 * size) + 1 / (21 * size**2))  # E|N(0, I)|
        growth = (pace / (1 + pace) * (path.norm() / usual - 1)).clamp(max=0.5)

        # Good directions are stretched and bad ones shrunk, by weights that sum to zero.
        weights = ((utility - utility.mean()) / total).view(2, -1).sum(0) / 2
        rate = min(0.5, 3 * parents / ((size + 2) ** 2 + parents))
        along_path = path.outer(path) - torch.diag(path.square().mean().expand(size))
        bend = rate * (noise.T * weights) @ noise + along_path / (size + 2) ** 2
        shape = _exp(bend * informed) @ state.shape

        gradient, adam = -move @ state.shape + self.l2 * state.mean, state.adam
        if self.adam:  # Adam's unit steps are scaled back to the noise of each parameter
            gradient, adam = adam.direction(gradient, state.generation)
            gradient = gradient * state.shape.norm(dim=0) / 2
        mean = state.mean - self.step_size * state.sigma * gradient
        sigma = state.sigma * (growth * informed).exp()
        return AdaptiveState(mean, sigma, state.generation + 1, shape, path, adam)


def _exp(matrix: Tensor) -> Tensor:
    """A cubic in a sixteenth of it, squared four times. torch's own would wait for the device."""
    small, identity = matrix / 16, torch.diag(torch.ones_like(matrix[0]))
    result = identity + small / 3
    for order in (2, 1):
        result = torch.addmm(identity, small, result, alpha=1 / order)
    return torch.linalg.matrix_power(result, 16)
