"""Goal `return` on a plant: the whole population's episodes run on the fused kernels."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from distill.core.devices import breadth
from distill.core.seeds import search_seeds
from distill.core.settings import FitSettings
from distill.fitting.context import Context
from distill.fitting.data import Data
from distill.fitting.plans import for_plant, plant_work
from distill.fitting.regions.by_region import ByRegion
from distill.fitting.returns.noise import starting_sigma
from distill.laws.law import Law
from distill.loops.closed_loop import ClosedLoop
from distill.loops.scenarios import Draws
from distill.plants.plant import Plant
from distill.plants.ranges import random_corners
from distill.sim.kernels.rollout import watched_clauses
from distill.sim.kernels.rollouts import Outcome, Rollouts, runs_well
from distill.task.task import PlantTask

_STARTS, _CORNERS = 192, 64
_MOST_VERSIONS = 12  # of the result, which are run at the end
_PRICE = 1e-3  # the share of the cost that steadier gains may add


def maximise_return(
    task: PlantTask, starts: Sequence[Law], data: Data, settings: FitSettings, context: Context
) -> Law:
    """From the best of the laws `starts`, which share any gate.

    All candidates face the same states. Corners are among them, for their safety alone.
    """
    plant, focus, start = task.source, data.focus, starts[0]
    work = plant_work(settings, plant, (_STARTS + _CORNERS) * task.horizon)
    loop, work = ClosedLoop(plant, start), min(work, (settings.budget or np.inf) * plant.loop_size)
    device = context.place(work, partial(runs_well, loop, torch.float32, "cost"))
    imitation = data.imitation
    if start.switches and not (focus or start.memory):
        imitation = ByRegion(imitation, start)
    imitation = imitation.on(device)
    wider = 1 if settings.budget else breadth(device)  # a budget is better spent on generations
    # Several laws could fail in a small region that a few starts never enter.
    seeds = search_seeds(context.rng, wider * (_STARTS * min(start.regions, 3) + _CORNERS))
    corners = random_corners(loop.initial, wider * _CORNERS, context.rng)
    if loop.signals:  # the best law may graze a bound, which one lucky draw would hide
        corners = np.resize(corners, (wider * _CORNERS, loop.size))
    random = len(seeds) - len(corners)
    states = np.vstack([loop.starts(seeds[:random]), corners])
    shares = np.append(np.full(random, 1 / random), np.zeros(len(corners)))
    risks = np.full(len(seeds), 1 / len(seeds))
    if focus is not None:
        local = np.full(len(focus.seeds), focus.weight / len(focus.seeds))
        shares, risks = (np.append((1 - focus.weight) * part, local) for part in (shares, risks))
        states = np.vstack([states, loop.of_open(task.starts(focus.seeds, focus.states))])
        seeds = np.append(seeds, focus.seeds)
    rollouts = Rollouts(loop, device, torch.float32, "cost")
    run = rollouts.prepare(Draws(states, seeds), task.horizon)
    variance = imitation.moments.state_covariance.diagonal()
    cost_shares, risk_shares = variance.new_tensor(shares), variance.new_tensor(risks)
    unsafe_cost = plant.unsafe_cost(task.horizon)
    # The best law may go where the teacher does not, so the starts have a say in the whitening.
    readings = np.pad(loop.read(states, loop.calm(states)), ((0, 0), (0, len(start.memory_names))))
    spread = 0.01 * variance.new_tensor(readings.var(0)) + 1e-3 * variance

    def losses(laws: Law) -> Tensor:
        outcome = run(laws)
        # Leaving later is better than leaving early, which leads a failing imitation to safety.
        risk = outcome.left * (2 - outcome.length.double() / task.horizon)
        if plant.requirements:
            risk = risk + _broken(outcome, plant)
        return outcome.cost.double() @ cost_shares + unsafe_cost * (risk @ risk_shares)

    def together(laws: Sequence[Law]) -> Tensor:
        return losses(start.map(lambda _: torch.stack([w.beside(spread).parameters for w in laws])))

    each = len(seeds) * task.horizon  # steps, for one law
    left = (settings.budget or np.inf) - task.env.steps_taken - context.kernel_steps
    if len(starts) > 1 and left >= len(starts) * each:
        start, left = starts[int(together(starts).argmin())], left - len(starts) * each
    start = start.beside(spread)
    around = imitation.for_return(start, spread, focus.regions if focus else None)
    if not around.size:
        return start.beside(data.imitation.moments.mean)

    def objective(params: Tensor) -> Tensor:
        return losses(around.laws(params))

    sigma = starting_sigma(around, imitation, settings, context, default=0.1)
    plan = for_plant(settings, around.size, sigma, wider)
    affordable = (left / each - _MOST_VERSIONS) / (plan.optimizer.population + 1)
    plan = plan._replace(iterations=int(np.clip(affordable, 0, plan.iterations)))
    best = around.zero()
    for step in context.descend("return", plan, objective, best, lambda loss: ("return", -loss)):
        best = step.best
    found = around.laws(best)
    if plan.iterations:  # directions that the return ignores have drifted
        versions = [*imitation.steadier(found), found]
        own = together(versions)
        found = versions[int((own <= own[-1] + _PRICE * own[-1].abs()).int().argmax())]
    context.kernel_steps += rollouts.steps_taken
    return found.beside(data.imitation.moments.mean)


def _broken(outcome: Outcome, plant: Plant) -> Tensor:
    """How many requirements [P, S] break. A wider miss counts for more, to show the way back."""
    misses = (-outcome.margins[..., 1:]).clamp(min=0).double()
    owners = [each for each, _ in watched_clauses(plant, "cost")]
    total = torch.zeros_like(misses[..., 0])
    for each in plant.requirements:
        miss = misses[..., owners.index(each) :][..., : owners.count(each)].sum(-1).clamp(max=1e9)
        cut_short = outcome.left & (outcome.length < each.window.last)
        total += (miss > 0).logical_or(cut_short) + miss.log1p() / (1 + miss.log1p())
    return total
