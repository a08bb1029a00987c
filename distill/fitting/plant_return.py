"""Goal `return` on a plant: the whole population's episodes run on the fused kernels."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distill.analysis.task import Task
from distill.core.seeds import search_seeds
from distill.core.settings import FitSettings
from distill.fitting.imitation import Imitation
from distill.fitting.noise import starting_sigma
from distill.fitting.optimizers import for_plant
from distill.fitting.search import Search
from distill.fitting.whitening import Space, whiten
from distill.sim.kernels.rollouts import Rollouts, Starts
from distill.sim.plant import Plant

_STARTS, _CORNERS = 192, 64


class Focus(NamedTuple):
    """The episodes that `refine` cares about, and their share of the objective."""

    seeds: np.ndarray
    states: np.ndarray | None
    weight: float


def maximise_return(
    task: Task,
    plant: Plant,
    start: Tensor,
    imitation: Imitation,
    settings: FitSettings,
    search: Search,
    focus: Focus | None = None,
) -> Tensor:
    """All candidates face the same starts. Corners are among them, for their safety alone."""
    seeds = search_seeds(search.rng, _STARTS + _CORNERS)
    corners = plant.corners(_CORNERS, search.rng)
    random = len(seeds) - len(corners)
    states = np.vstack([plant.starts(seeds[:random]), corners])
    shares = np.append(np.full(random, 1 / random), np.zeros(len(corners)))
    risks = np.full(len(seeds), 1 / len(seeds))
    if focus is not None:
        local = np.full(len(focus.seeds), focus.weight / len(focus.seeds))
        shares, risks = (np.append((1 - focus.weight) * part, local) for part in (shares, risks))
        states = np.vstack(
            [states, plant.starts(focus.seeds) if focus.states is None else focus.states]
        )
        seeds = np.append(seeds, focus.seeds)
    rollouts = Rollouts(plant, task.device, torch.float32)
    run = rollouts.prepare(Starts(states, seeds, np.ones(len(seeds))), task.horizon)
    cost_shares, risk_shares = start.new_tensor(shares), start.new_tensor(risks)
    unsafe_cost, space = plant.unsafe_cost(task.horizon), _space(start, imitation, states)
    if not space.size:
        return start

    def objective(params: Tensor) -> Tensor:
        outcome = run(space.matrices(params))
        # Leaving later is better than leaving early, which leads a failing imitation to safety.
        risk = outcome.left * (2 - outcome.length.double() / task.horizon)
        return outcome.cost.double() @ cost_shares + unsafe_cost * (risk @ risk_shares)

    sigma = starting_sigma(space, imitation, settings, search, default=0.1)
    optimizer, iterations = for_plant(settings, space.size, sigma)
    patience = 40 if settings.optimizer == "es" and not settings.iterations else None
    left, best = (settings.budget or np.inf) - task.env.steps_taken, space.zero()
    per_generation = (getattr(optimizer, "population", 0) + 1) * len(seeds) * task.horizon
    plan = optimizer, int(np.clip(left / per_generation, 0, iterations))
    for step in search.run("return", plan, objective, best, _as_return, patience):
        best = step.best
    search.plant_steps += rollouts.steps_taken
    return space.matrices(best)


def _as_return(loss: float) -> dict[str, float]:
    return {"return": -loss}


def _space(origin: Tensor, imitation: Imitation, starts: np.ndarray) -> Space:
    """Whitened on the teacher's states and the starts: the best controller may go elsewhere."""
    moments, spread = imitation.moments, origin.new_tensor(starts.var(0))
    covariance = moments.covariance[: moments.n, : moments.n]
    covariance = covariance + (0.01 * spread + 1e-3 * covariance.diagonal()).diag()
    return Space(
        origin, imitation.unit * whiten(moments.mean[: moments.n], covariance, imitation.free)
    )
