"""Small networks for the trainers, which work in unit scale and are saved in real units."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Generator, Tensor

from distill.core.seeds import search_seeds
from distill.search.optimizer import normal
from distill.sim.environment import Environment
from distill.sim.expressions import NUMPY, evaluate
from distill.sim.rollout import Driver, Episodes, run_episodes
from distill.teachers.network import Layer


@dataclass(frozen=True)
class MLP:
    """A ReLU network as a function of one flat parameter vector, so a population is a matrix."""

    sizes: Sequence[int]

    def initial(self, generator: Generator, device: torch.device) -> Tensor:
        parts = []
        for inputs, outputs in itertools.pairwise(self.sizes):
            draw = torch.rand(outputs * (inputs + 1), generator=generator, device=generator.device)
            parts.append((2 * draw.float() - 1) / math.sqrt(inputs))
        parts[-1] *= 0.1  # start close to doing nothing
        return torch.cat(parts).to(device)

    def layers(self, params: Tensor) -> list[Layer]:
        shapes = list(itertools.pairwise(self.sizes))
        parts = params.split([size for i, o in shapes for size in (o * i, o)], dim=-1)
        pairs = zip(parts[::2], parts[1::2], shapes, strict=True)
        return [(weight.unflatten(-1, (o, i)), bias) for weight, bias, (i, o) in pairs]

    def __call__(self, params: Tensor, x: Tensor) -> Tensor:
        """Parameters [D] on inputs [B, n], or [P, D] on [P, B, n] or [B, n]."""
        for index, (weight, bias) in enumerate(self.layers(params)):
            x = x.relu() if index else x
            if params.ndim == 1:
                x = torch.addmm(bias, x, weight.T)
            else:
                x = x @ weight.mT + bias[:, None]
        return x


@dataclass(frozen=True)
class Actor:
    """action = middle + half · tanh(reach · mlp((x − centre) / spread)), or scores if discrete.

    `reach` is the share of the limits that matters: some plants need a ten-thousandth of them.
    A *unit action* is the action on that scale. An `anchored` actor gives exactly no action at
    the origin, since DDPG alone leaves a small bias that a sensitive plant pays for at every step.
    """

    mlp: MLP
    centre: Tensor
    spread: Tensor
    middle: Tensor
    half: Tensor
    reach: float
    anchored: bool
    discrete: bool

    def unit_state(self, states: Tensor) -> Tensor:
        return ((states - self.centre) / self.spread).float()

    def raw(self, params: Tensor, x: Tensor) -> Tensor:
        """The output before squashing, for unit states."""
        if not self.anchored:
            return self.mlp(params, x)
        y = self.mlp(params, torch.cat([x, torch.zeros_like(x[..., :1, :])], dim=-2))
        return y[..., :-1, :] - y[..., -1:, :]

    def squash(self, raw: Tensor) -> Tensor:
        return raw if self.discrete else (self.reach * raw).tanh() / self.reach

    def outputs(self, unit_action: Tensor) -> Tensor:
        return self.middle + self.half * self.reach * unit_action.double()

    def act(self, params: Tensor, states: Tensor) -> Tensor:
        return self.outputs(self.squash(self.raw(params, self.unit_state(states))))

    def driver(self, params: Tensor) -> Driver:
        """For parameters [D], or for [episodes, D] to give each episode its own."""
        if params.ndim == 1:
            return Driver(lambda now: self.act(params, now.frames[:, 0]))
        return Driver(lambda now: self.act(params[now.episode], now.frames)[:, 0])

    def export(self, params: Tensor) -> list[Layer]:
        """Layers that read raw observations, and whose output only needs tanh and the limits."""
        params = params.detach().double()
        layers = self.mlp.layers(params)
        at_origin = self.mlp(params, params.new_zeros(1, len(self.centre)))[0] * self.anchored
        layers[-1] = self.reach * layers[-1][0], self.reach * (layers[-1][1] - at_origin)
        return fold_input(layers, self.centre, self.spread)


def fold_input(layers: list[Layer], centre: Tensor, spread: Tensor) -> list[Layer]:
    weight, bias = layers[0]
    return [(weight / spread, bias - (weight / spread) @ centre), *layers[1:]]


def scale_actor(
    env: Environment,
    hidden: Sequence[int],
    horizon: int,
    rng: np.random.Generator,
    generator: Generator,
) -> tuple[Actor, Episodes]:
    """Find the scales of states and actions from random episodes, which are returned too."""
    actions, plant = env.interface.actions, env.plant
    like = torch.zeros(actions.size, dtype=torch.float64, device=env.device)
    middle, half = like, like + 1
    if not actions.discrete:
        middle, half = like.new_tensor(actions.middle), like.new_tensor(actions.half_range)
    seeds = search_seeds(rng, 64 if plant else 8)

    def wander(reach: float) -> Episodes:
        def outputs(count: int) -> Tensor:
            return (
                middle + half * reach * normal(generator, like, count, len(like)).to(env.device) / 2
            )

        return run_episodes(
            env, Driver(lambda now: outputs(len(now.step))), seeds, horizon, record=True
        )

    reach, episodes = 1.0, wander(1.0)
    if plant:  # shrink random actions until they no longer swamp what the plant does by itself
        idle = wander(0.0)
        while reach > 1e-20 and _swamps(episodes, idle):
            reach /= 2
            episodes = wander(reach)
    states = episodes.trace.states
    anchored = _rests_at_origin(env)
    centre = states.mean(0) * (not anchored)
    spread = (states - centre).square().mean(0).sqrt()
    if plant:
        spread = spread.maximum(spread.new_tensor(np.diff(plant.initial, axis=0)[0] / 3))
    spread = spread.where(spread > 1e-6 * spread.max(), spread.max()).clamp(min=1e-12)
    mlp = MLP([env.interface.states, *hidden, actions.size])
    return Actor(mlp, centre, spread, middle, half, reach, anchored, actions.discrete), episodes


def ordinary_rewards(episodes: Episodes) -> Tensor:
    """The rewards of all steps but those that terminated an episode, or zero if there are none."""
    rewards = episodes.trace.rewards
    keep = np.ones(len(rewards), bool)
    keep[np.cumsum(episodes.lengths)[episodes.terminated] - 1] = False
    return rewards[torch.tensor(keep, device=rewards.device)] if keep.any() else rewards[:1] * 0


def _swamps(random: Episodes, idle: Episodes) -> bool:
    if random.lengths.mean() < 0.6 * idle.lengths.mean():
        return True
    noisy, quiet = (ordinary_rewards(episodes).abs().mean().item() for episodes in (random, idle))
    return noisy > 4 * quiet


def _rests_at_origin(env: Environment) -> bool:
    plant, actions = env.plant, env.interface.actions
    if plant is None or (actions.low != -actions.high).any():
        return False
    state, action = np.zeros(env.interface.states), np.zeros(actions.size)
    with np.errstate(all="ignore"):
        free = evaluate(plant.cost, [*state, *action], NUMPY) == 0
    return bool(free and plant.contains(state) and not plant.advance(state, action).any())
