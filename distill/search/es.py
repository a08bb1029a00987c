"""Antithetic evolution strategies."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Generator, Tensor

from distill.search import shaping
from distill.search.optimizer import State, first_state, next_state, normal


@dataclass(frozen=True)
class AntitheticES:
    """Score θ ± σε, weight each ε by its pair's difference, and step against that.

    The ε are orthogonal, in blocks of D. With D pairs, the `raw` weights give the exact gradient of
    a quadratic. `standardised` weights (Mania et al., arXiv 1803.07055) and `ranks` forget the
    scale of the loss, so they need `decay` or `adapt` to settle.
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
    adapt: bool = False  # learn the size and shape of the noise; the step is then in units of σ

    def start(self, mean: Tensor) -> State:
        state = first_state(mean, self.sigma, velocity=torch.zeros_like(mean))
        if self.adapt:
            state.memory["shape"] = torch.diag(torch.ones_like(mean))
            state.memory["path"] = torch.zeros_like(mean)
        return state

    def ask(self, state: State, generator: Generator) -> Tensor:
        size, pairs = len(state.mean), self.population // 2
        block = min(size, pairs)
        draws = normal(generator, state.mean, -(-pairs // block), size, block)
        q, r = torch.linalg.qr(draws)
        q = q * r.diagonal(dim1=-2, dim2=-1).sign()[:, None]  # makes the directions uniform
        # Equal lengths make the gradient exact. Gaussian ones let the ranks tell if σ is too large.
        q = q * (draws.norm(dim=1, keepdim=True) if self.adapt else math.sqrt(size))
        noise = q.mT.reshape(-1, size)[:pairs].to(state.mean.device)
        offsets = state.sigma * (noise @ state.memory["shape"] if self.adapt else noise)
        return torch.cat([state.mean + offsets, state.mean - offsets])

    def tell(self, state: State, candidates: Tensor, losses: Tensor) -> State:
        pairs = len(losses) // 2
        offsets = (candidates[:pairs] - candidates[pairs:]) / 2
        losses = shaping.worst_for_nan(losses)
        if self.top_pairs and self.top_pairs < pairs:
            kept = losses.view(2, pairs).amin(0).argsort(stable=True)[: self.top_pairs]
            offsets, losses = offsets[kept], losses.view(2, pairs)[:, kept].flatten()
        if self.adapt:
            return self._adapt(state, offsets, losses)
        plus, minus = self._scores(losses, state.sigma).view(2, -1)
        gradient = (plus - minus) @ offsets / (len(offsets) * state.sigma)
        gradient = gradient + self.l2 * state.mean
        direction, moments = self._direction(gradient, state)
        step = -self.step_size * state.sigma / self.sigma * direction
        velocity = state.memory["velocity"]
        if self.momentum:  # Nesterov's, dropped whenever it points uphill
            carried = self.momentum * velocity * (velocity @ step > 0)
            velocity = carried + step
            step = step + self.momentum * velocity
        sigma = state.sigma * self.decay
        return next_state(state, state.mean + step, sigma, velocity=velocity, **moments)

    def _scores(self, losses: Tensor, sigma: Tensor) -> Tensor:
        if self.weighting == "ranks":
            return 2 * shaping.centred_ranks(losses)
        if self.weighting == "standardised":
            return shaping.standardised(losses)
        return (losses / (2 * sigma)).where(shaping.distinct(losses), 0)

    def _direction(self, gradient: Tensor, state: State) -> tuple[Tensor, dict[str, Tensor]]:
        if self.adam:
            return shaping.adam(gradient, state.memory, state.generation)
        return gradient, {}

    def _adapt(self, state: State, offsets: Tensor, losses: Tensor) -> State:
        """Natural-gradient update of the noise's shape, with σ set by the length of the path.

        Constrained searches end on a thin edge, which round noise cannot follow.
        """
        shape, size, count = state.memory["shape"], offsets.shape[1], len(losses)
        noise = torch.linalg.solve_ex(shape, offsets / state.sigma, left=False).result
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
        path = (1 - pace) * state.memory["path"] + math.sqrt(pace * (2 - pace)) * unit_move
        usual = math.sqrt(size) * (1 - 1 / (4 * size) + 1 / (21 * size**2))  # E|N(0, I)|
        growth = (pace / (1 + pace) * (path.norm() / usual - 1)).clamp(max=0.5)

        # Good directions are stretched and bad ones shrunk, by weights that sum to zero.
        weights = ((utility - utility.mean()) / total).view(2, -1).sum(0) / 2
        rate = min(0.5, 3 * parents / ((size + 2) ** 2 + parents))
        bend = rate * (noise.T * weights) @ noise
        bend = (
            bend
            + (path.outer(path) - torch.diag(path.square().mean().expand(size))) / (size + 2) ** 2
        )
        new_shape = torch.linalg.matrix_exp(bend * informed) @ shape

        gradient = -move @ shape + self.l2 * state.mean
        direction, moments = self._direction(gradient, state)
        if self.adam:  # Adam's unit steps are scaled back to the noise of each parameter
            direction = direction * shape.norm(dim=0) / 2
        mean = state.mean - self.step_size * state.sigma * direction
        sigma = state.sigma * (growth * informed).exp()
        return next_state(state, mean, sigma, shape=new_shape, path=path, **moments)
