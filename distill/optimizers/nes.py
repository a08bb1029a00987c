"""Natural evolution strategies with independent samples."""

from dataclasses import dataclass

from torch import Generator, Tensor

from distill.optimizers import shaping
from distill.optimizers.adam import Adam
from distill.optimizers.optimizer import State, normal


@dataclass(frozen=True)
class NESState(State):
    adam: Adam


@dataclass(frozen=True)
class NES:
    """Score θ + σε for Gaussian ε, weight each ε by its standardised loss, and take an Adam step.

    Standardised steps never shrink by themselves, so σ and the step both decay.
    """

    population: int
    sigma: float
    step_size: float
    decay: float = 0.99
    ranks: bool = False  # standardise the ranks, for losses with cliffs

    def start(self, mean: Tensor) -> NESState:
        return NESState(mean, mean.new_tensor(self.sigma), 0, Adam.start(mean))

    def ask(self, state: NESState, generator: Generator) -> Tensor:
        noise = normal(generator, state.mean, self.population, len(state.mean))
        return state.mean + state.sigma * noise

    def tell(self, state: NESState, candidates: Tensor, losses: Tensor) -> NESState:
        losses = shaping.centred_ranks(losses) if self.ranks else shaping.worst_for_nan(losses)
        noise = (candidates - state.mean) / state.sigma
        gradient = shaping.standardised(losses) @ noise / len(losses)
        direction, adam = state.adam.direction(gradient, state.generation)
        mean = state.mean - self.step_size * state.sigma / self.sigma * direction
        return NESState(mean, state.sigma * self.decay, state.generation + 1, adam)
