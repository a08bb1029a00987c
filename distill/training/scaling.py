"""Finding the scales of a task's states and actions, from random episodes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Generator, Tensor

from distill.core.seeds import search_seeds
from distill.optimizers.optimizer import normal
from distill.sim.episodes import Driver, Episodes, Moment, run_episodes
from distill.task.task import Task
from distill.training.networks import MLP, Actor


def scale_actor(
    task: Task, hidden: Sequence[int], horizon: int, rng: np.random.Generator, generator: Generator
) -> tuple[Actor, Episodes]:
    """An actor in those scales, and the random episodes."""
    actions, seeds = task.interface.actions, search_seeds(rng, task.sizes.warm_up)

    def wander(authority: float) -> Episodes:
        def outputs(now: Moment) -> Tensor:
            noise = normal(generator, now.frames, len(now.step), actions.size)
            return actions.from_unit(authority * noise / 2)

        return run_episodes(task.env, Driver(outputs), seeds, horizon, record=True)

    authority, episodes = 1.0, wander(1.0)
    if task.plant:  # shrink random actions until they no longer swamp what it does by itself
        idle = wander(0.0)
        while authority > 1e-20 and _swamps(episodes, idle):
            authority /= 2
            episodes = wander(authority)
    states = episodes.trace.states
    anchored = task.rests_at_origin and not actions.middle.any()
    centre = states.mean(0) * (not anchored)
    spread = (states - centre).square().mean(0).sqrt()
    spread = spread.maximum(spread.new_tensor(task.initial_widths / 3))
    spread = spread.where(spread > 1e-6 * spread.max(), spread.max()).clamp(min=1e-12)
    mlp = MLP([task.interface.for_teacher.states, *hidden, actions.size])
    return Actor(mlp, centre, spread, actions, authority, anchored), episodes


def ordinary_rewards(episodes: Episodes) -> Tensor:
    """The rewards of all steps but those that terminated or failed, or zero if there are none."""
    rewards = episodes.trace.rewards
    keep = np.ones(len(rewards), bool)
    keep[np.cumsum(episodes.lengths)[episodes.terminated] - 1] = False
    if episodes.monitor:  # one that broke just at a sample is paid for in the step before or after
        episode, requirement = np.nonzero(episodes.monitor.broken_at < np.inf)
        time, lengths = episodes.monitor.broken_at[episode, requirement], episodes.lengths
        for step in (np.ceil(time) - 1, np.floor(time)):
            keep[
                (lengths.cumsum() - lengths)[episode]
                + step.clip(0, lengths[episode] - 1).astype(int)
            ] = False
    return rewards[torch.tensor(keep, device=rewards.device)] if keep.any() else rewards[:1] * 0


def _swamps(random: Episodes, idle: Episodes) -> bool:
    if random.lengths.mean() < 0.6 * idle.lengths.mean():
        return True
    noisy, quiet = (ordinary_rewards(episodes).abs().mean().item() for episodes in (random, idle))
    return noisy > 4 * quiet
