"""Small networks for the trainers, which work in unit scale and are saved in real units."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from distill.core.spaces import Actions
from distill.sim.episodes import Driver
from distill.teachers.network import Layer


@dataclass(frozen=True)
class MLP:
    """A ReLU network as a function of one flat parameter vector, so a population is a matrix."""

    sizes: Sequence[int]

    def initial(self, generator: Generator) -> Tensor:
        parts = []
        for inputs, outputs in itertools.pairwise(self.sizes):
            draw = torch.rand(outputs * (inputs + 1), generator=generator, device=generator.device)
            parts.append((2 * draw.float() - 1) / math.sqrt(inputs))
        parts[-1] *= 0.1  # start close to doing nothing
        return torch.cat(parts)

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
    """action = tanh(authority · mlp((x − centre) / spread)) mapped onto the limits, or scores.

    `authority` is the share of the limits that matters: some plants need a ten-thousandth of them.
    A *unit action* is the action on that scale. An `anchored` actor gives exactly no action at
    the origin, since DDPG alone leaves a small bias that a sensitive plant pays for at every step.
    """

    mlp: MLP
    centre: Tensor
    spread: Tensor
    actions: Actions
    authority: float
    anchored: bool

    def unit_state(self, states: Tensor) -> Tensor:
        return ((states - self.centre) / self.spread).float()

    def raw(self, params: Tensor, x: Tensor) -> Tensor:
        """The output before squashing, for unit states."""
        if not self.anchored:
            return self.mlp(params, x)
        y = self.mlp(params, torch.cat([x, torch.zeros_like(x[..., :1, :])], dim=-2))
        return y[..., :-1, :] - y[..., -1:, :]

    def squash(self, raw: Tensor) -> Tensor:
        return raw if self.actions.discrete else (self.authority * raw).tanh() / self.authority

    def outputs(self, unit_action: Tensor) -> Tensor:
        return self.actions.from_unit(self.authority * unit_action.double())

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
        layers[-1] = self.authority * layers[-1][0], self.authority * (layers[-1][1] - at_origin)
        return fold_input(layers, self.centre, self.spread)


def fold_input(layers: list[Layer], centre: Tensor, spread: Tensor) -> list[Layer]:
    weight, bias = layers[0]
    return [(weight / spread, bias - (weight / spread) @ centre), *layers[1:]]
