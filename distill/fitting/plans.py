"""Each optimiser's defaults for each kind of search. Coordinates are whitened and of unit size.

`breadth` widens a population to fill its device.
"""

import math
from typing import Any, Literal, NamedTuple

from distill.core.settings import FitSettings, SearchSettings
from distill.optimizers.adaptive_es import AdaptiveES
from distill.optimizers.cem import CEM
from distill.optimizers.es import AntitheticES
from distill.optimizers.nes import NES
from distill.optimizers.optimizer import Optimizer
from distill.plants.plant import Plant

_CHECKS = 4  # operations for each state's cost and margin
_ARS_STEP = 0.6  # larger ones walk at random, since a few pairs say little of the gradient


class Plan(NamedTuple):
    """It stops early once `patience` generations gain less than `tolerance` of the loss.

    An annealed optimiser only settles near its end, so it has no patience and runs to the last.
    """

    optimizer: Optimizer[Any]
    iterations: int
    patience: int | None = None
    tolerance: float = 1e-4

    @property
    def evaluations(self) -> int:
        """How many candidates it is likely to score. Patience usually runs out early."""
        return self.optimizer.population * self.iterations // (4 if self.patience else 1)


def for_imitation(settings: SearchSettings, size: int, clipped: bool, breadth: int = 1) -> Plan:
    """For a smooth bowl."""
    if settings.optimizer == "es" and not (settings.adam or settings.ranks or settings.top_pairs):
        population = settings.population or 2 * min(size, 512 * breadth)
        # On |θ − θ*|², half of the gradient reaches θ*. Fewer pairs than D see only their share.
        share = min(population / 2 / size, 1)
        exact = AntitheticES(
            population,
            settings.sigma or (1e-3 if clipped else 0.1),
            settings.step_size or share / 2,
            l2=settings.l2,
            momentum=0.9 * share if clipped else 0.0,
        )
        if settings.iterations:
            return Plan(exact, settings.iterations)
        if clipped:
            return Plan(exact, math.ceil(300 / share), patience=10)
        return Plan(exact, math.ceil(50 / share), patience=3, tolerance=1e-9)
    iterations = settings.iterations or (200 if clipped else 600 + 10 * min(size, 500))
    population = settings.population or 2 * max(
        32 if clipped else 64, min(size, 256), settings.top_pairs or 0
    )
    sigma, shrink = (0.05, 1e-2) if clipped else (0.2, 1e-5)
    return Plan(_annealed(settings, population, sigma, shrink ** (1 / iterations)), iterations)


def for_plant(settings: SearchSettings, size: int, sigma: float, breadth: int = 1) -> Plan:
    """For closed-loop losses, which have cliffs and narrow valleys, so only their order counts."""
    iterations = settings.iterations or 200 + 20 * min(size, 100)
    pairs = max(breadth * min(max(size, 16), 128), settings.top_pairs or 0)
    if settings.optimizer == "es":
        adaptive = AdaptiveES(
            settings.population or 2 * pairs,
            settings.sigma or sigma,
            settings.step_size or 1.0,
            top_pairs=settings.top_pairs,
            adam=settings.adam,
            l2=settings.l2,
        )
        return Plan(adaptive, iterations, patience=None if settings.iterations else 40)
    decay = 1e-3 ** (1 / iterations)
    return Plan(_annealed(settings, settings.population or 4 * pairs, 3 * sigma, decay), iterations)


def for_episodes(settings: SearchSettings, sigma: float, step: float) -> Optimizer[Any]:
    """For noisy returns that cost environment steps. The caller scales σ and `step` as it goes."""
    population = settings.population or 2 * max(8, settings.top_pairs or 0)
    if settings.optimizer == "cem":
        floor = (sigma / 2) ** 2
        return CEM(
            population,
            sigma,
            max(population // 4, 1),
            floor,
            floor,
            step_size=settings.step_size or 1.0,
        )
    if settings.optimizer == "nes":
        return NES(population, sigma, settings.step_size or step / 3, decay=1.0)
    return AntitheticES(
        population,
        sigma,
        settings.step_size or (step / 3 if settings.adam else _ARS_STEP * step),
        "ranks" if settings.ranks else "standardised",
        settings.top_pairs or max(population // 4, 1),
        settings.adam,
    )


def _annealed(
    settings: SearchSettings, population: int, sigma: float, decay: float
) -> Optimizer[Any]:
    sigma = settings.sigma or sigma
    if settings.optimizer == "cem":
        parents, step = max(population // 4, 1), settings.step_size or 1.0
        return CEM(
            population, sigma, parents, (sigma / 4) ** 2, floor_decay=decay**2, step_size=step
        )
    step = settings.step_size or sigma / 2
    if settings.optimizer == "nes":
        return NES(population, sigma, step, decay, ranks=True)
    kind: Literal["ranks", "standardised"] = "ranks" if settings.ranks else "standardised"
    return AntitheticES(
        population, sigma, step, kind, settings.top_pairs, settings.adam, settings.l2, decay=decay
    )


def plant_work(settings: FitSettings, plant: Plant, steps: int) -> float:
    """The operations in a search whose every candidate takes so many steps of the plant."""
    size = settings.regions * plant.interface.actions.size * (plant.interface.states + 1)
    return (
        for_plant(settings, size, 1.0).evaluations
        * steps
        * (plant.loop_size + _CHECKS * plant.states)
    )
