"""The cross-entropy method, for many independent searches at once."""

import math
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from distill.optimizers import shaping
from distill.optimizers.optimizer import State, normal


@dataclass(frozen=True)
class CEMState(State):
    best: Tensor  # [..., D], each search's best candidate so far
    best_loss: Tensor  # [...]


@dataclass(frozen=True)
class CEM:
    """Each search is a diagonal Gaussian, refitted to its best `parents` every generation.

    With a mean [..., D], candidates are [..., P, D] and losses [..., P].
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

    def start(self, mean: Tensor) -> CEMState:
        nothing_yet = mean.new_full(mean.shape[:-1], torch.inf)
        return CEMState(mean, torch.full_like(mean, self.sigma), 0, mean, nothing_yet)

    def ask(self, state: CEMState, generator: Generator) -> Tensor:
        *searches, size = state.mean.shape
        noise = normal(generator, state.mean, *searches, self.population, size)
        offsets = state.sigma[..., None, :] * noise
        return state.mean[..., None, :] + offsets.clamp(-self.clip, self.clip)

    def tell(self, state: CEMState, candidates: Tensor, losses: Tensor) -> CEMState:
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
        better = lowest[..., 0] < state.best_loss
        return CEMState(
            mean,
            (variance + floor * informed).sqrt(),
            state.generation + 1,
            best=elites[..., 0, :].where(better[..., None], state.best),
            best_loss=lowest[..., 0].where(better, state.best_loss),
        )
