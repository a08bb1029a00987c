"""Goal `return` on a plant: the whole population's episodes run on the fused kernels."""

import numpy as np
import torch
from torch import Tensor

from distill.core.seeds import search_seeds
from distill.core.settings import FitSettings
from distill.fitting.context import Context
from distill.fitting.data import Data
from distill.fitting.plans import for_plant
from distill.fitting.returns.noise import starting_sigma
from distill.laws.law import Law
from distill.sim.kernels.rollouts import Rollouts
from distill.sim.starts import Starts
from distill.task.task import PlantTask

_STARTS, _CORNERS = 192, 64


def maximise_return(
    task: PlantTask, start: Law, data: Data, settings: FitSettings, context: Context
) -> Law:
    """All candidates face the same starts. Corners are among them, for their safety alone."""
    plant, imitation, focus = task.source, data.imitation, data.focus
    seeds = search_seeds(context.rng, _STARTS + _CORNERS)
    corners = plant.corners(_CORNERS, context.rng)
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
    variance = imitation.moments.state_covariance.diagonal()
    cost_shares, risk_shares = variance.new_tensor(shares), variance.new_tensor(risks)
    unsafe_cost = plant.unsafe_cost(task.horizon)
    # The best law may go where the teacher does not, so the starts have a say in the whitening.
    around = imitation.coordinates(
        start, 0.01 * variance.new_tensor(states.var(0)) + 1e-3 * variance
    )
    if not around.size:
        return start

    def objective(params: Tensor) -> Tensor:
        outcome = run(around.laws(params))
        # Leaving later is better than leaving early, which leads a failing imitation to safety.
        risk = outcome.left * (2 - outcome.length.double() / task.horizon)
        return outcome.cost.double() @ cost_shares + unsafe_cost * (risk @ risk_shares)

    sigma = starting_sigma(around, imitation, settings, context, default=0.1)
    plan = for_plant(settings, around.size, sigma)
    left, best = (settings.budget or np.inf) - task.env.steps_taken, around.zero()
    per_generation = (plan.optimizer.population + 1) * len(seeds) * task.horizon
    plan = plan._replace(iterations=int(np.clip(left / per_generation, 0, plan.iterations)))
    for step in context.descend("return", plan, objective, best, lambda loss: ("return", -loss)):
        best = step.best
    context.kernel_steps += rollouts.steps_taken
    return around.laws(best)
