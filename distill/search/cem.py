"""The cross-entropy method, for many independent searches at once."""

import math
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from distill.search import shaping
from distill.search.optimizer import State, first_state, next_state, normal


@dataclass(frozen=True)
class CEM:
    """Each search is a diagonal Gaussian, refitted to its best `parents` every generation.

    With a mean [..., D], candidates are [..., P, D] and losses [..., P]. `memory` holds each
    search's `best` candidate so far and its `best_loss`.
    """

    population: int
    sigma: float
    parents: int
    floor: float  # a variance added every generation, which decays toward `floor_limit`
    floor_limit: float = 0.0
    floor_decay: float = 0.95
    clip: float = math.inf  # of each perturbation
    variance_scale: float = 1.0  # of the elites' variance
    step_size: float = 1.0  # the share of the way that the mean moves to the elites

    def start(self, mean: Tensor) -> State:
        nothing_yet = mean.new_full(mean.shape[:-1], torch.inf)
        state = first_state(mean, self.sigma, best=mean, best_loss=nothing_yet)
        return state._replace(sigma=torch.full_like(mean, self.sigma))

    def ask(self, state: State, generator: Generator) -> Tensor:
        *searches, size = state.mean.shape
        noise = normal(generator, state.mean, *searches, self.population, size)
        offsets = state.sigma[..., None, :] * noise.to(state.mean.device)
        return state.mean[..., None, :] + offsets.clamp(-self.clip, self.clip)

    def tell(self, state: State, candidates: Tensor, losses: Tensor) -> State:
        k = min(self.parents, losses.shape[-1])
        lowest, order = losses.nan_to_num(torch.inf, torch.inf).sort(dim=-1, stable=True)
        elites = candidates.take_along_dim(order[..., :k, None], dim=-2)
        weights = ((k + 1) / torch.arange(1, k + 1, device=elites.device).to(elites.dtype)).log()
        offsets = elites - state.mean[..., None, :]
        informed = shaping.distinct(shaping.worst_for_nan(losses))
        mean = state.mean + self.step_size * informed * (weights / weights.sum() @ offsets)
        left = self.floor_decay**state.generation
        floor = self.floor_limit + (self.floor - self.floor_limit) * left
        variance = (self.variance_scale * offsets.square().mean(-2)).where(informed, state.sigma**2)
        better = lowest[..., 0] < state.memory["best_loss"]
        return next_state(
            state,
            mean,
            (variance + floor * informed).sqrt(),
            best=elites[..., 0, :].where(better[..., None], state.memory["best"]),
            best_loss=lowest[..., 0].where(better, state.memory["best_loss"]),
        )
