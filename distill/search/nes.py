"""Natural evolution strategies with independent samples."""

from dataclasses import dataclass

from torch import Generator, Tensor

from distill.search import shaping
from distill.search.optimizer import State, first_state, next_state, normal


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

    def start(self, mean: Tensor) -> State:
        return first_state(mean, self.sigma)

    def ask(self, state: State, generator: Generator) -> Tensor:
        noise = normal(generator, state.mean, self.population, len(state.mean))
        return state.mean + state.sigma * noise.to(state.mean.device)

    def tell(self, state: State, candidates: Tensor, losses: Tensor) -> State:
        losses = shaping.centred_ranks(losses) if self.ranks else shaping.worst_for_nan(losses)
        noise = (candidates - state.mean) / state.sigma
        gradient = shaping.standardised(losses) @ noise / len(losses)
        direction, moments = shaping.adam(gradient, state.memory, state.generation)
        mean = state.mean - self.step_size * state.sigma / self.sigma * direction
        return next_state(state, mean, state.sigma * self.decay, **moments)
