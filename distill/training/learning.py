"""DDPG's updates, with gradients by hand. On networks this small, autograd is most of the time."""

import torch
from torch import Generator, Tensor

from distill.core.settings import TrainSettings
from distill.teachers.network import Layer
from distill.training.networks import MLP, Actor, fold_input
from distill.training.snapshot import Snapshot

_PULL = 1e-3  # to zero. It keeps the actor out of tanh's flat ends, where it could not learn.


def _forward(layers: list[Layer], x: Tensor) -> list[Tensor]:
    """Each layer's input, and then the output."""
    values = [x]
    for index, (weight, bias) in enumerate(layers, 1):
        y = torch.nn.functional.linear(values[-1], weight, bias)
        values.append(y if index == len(layers) else y.relu_())
    return values


class _Trained:
    """A network with its gradient, Adam's state and a target that follows it, all kept in place."""

    def __init__(self, mlp: MLP, rate: float, tau: float, generator: Generator) -> None:
        self.params, self._rate, self._tau, self._steps = mlp.initial(generator), rate, tau, 0
        self.target = self.params.clone()
        self.gradient, self._mean, self._square = (torch.zeros_like(self.params) for _ in range(3))
        self.layers, self.target_layers, self._gradients = map(
            mlp.layers, (self.params, self.target, self.gradient)
        )

    def _back(self, index: int, values: list[Tensor], slope: Tensor) -> Tensor:
        slope = slope @ self.layers[index][0]
        return slope.mul_(values[index].sign()) if index else slope

    def input_slope(self, values: list[Tensor], slope: Tensor) -> Tensor:
        """A loss's slope in the input of a forward pass, from its `slope` in the output."""
        for index in reversed(range(len(self.layers))):
            slope = self._back(index, values, slope)
        return slope

    def learn(self, values: list[Tensor], slope: Tensor) -> None:
        """One step of Adam against that loss."""
        for index, (weight, bias) in reversed(list(enumerate(self._gradients))):
            torch.mm(slope.T, values[index], out=weight)
            torch.sum(slope, 0, out=bias)
            if index:
                slope = self._back(index, values, slope)
        self._steps += 1
        # Running means that are corrected for their start at zero as they go.
        self._mean.lerp_(self.gradient, 0.1 / (1 - 0.9**self._steps))
        self._square.lerp_(self.gradient.square(), 0.001 / (1 - 0.999**self._steps))
        self.params.addcdiv_(self._mean, self._square.sqrt().add_(1e-8), value=-self._rate)
        self.target.lerp_(self.params, self._tau)


class Learner:
    def __init__(self, actor: Actor, settings: TrainSettings, generator: Generator) -> None:
        self._actor = actor
        self._q = MLP([len(actor.centre) + actor.actions.size, *settings.critic_structure, 1])
        self.policy = _Trained(actor.mlp, settings.actor_lr, settings.tau, generator)
        self.critic = _Trained(self._q, settings.critic_lr, settings.tau, generator)

    def _raw(self, layers: list[Layer], state: Tensor) -> tuple[Tensor, list[Tensor]]:
        """As `Actor.raw`, with the forward pass."""
        if not self._actor.anchored:
            values = _forward(layers, state)
            return values[-1], values
        values = _forward(layers, torch.nn.functional.pad(state, (0, 0, 0, 1)))
        return values[-1][:-1] - values[-1][-1], values

    @torch.inference_mode()
    def update(
        self, state: Tensor, action: Tensor, reward: Tensor, following: Tensor, discount: Tensor
    ) -> None:
        """The critic lowers its mean squared error, and then the actor raises its mean value."""
        actor, policy, critic, count = self._actor, self.policy, self.critic, len(state)
        next_action = actor.squash(self._raw(policy.target_layers, following)[0])
        later = _forward(critic.target_layers, torch.cat([following, next_action], 1))[-1]
        values = _forward(critic.layers, torch.cat([state, action], 1))
        critic.learn(values, (values[-1] - reward.addcmul(discount, later)).mul_(2 / count))

        raw, acting = self._raw(policy.layers, state)
        chosen = actor.squash(raw)
        values = _forward(critic.layers, torch.cat([state, chosen], 1))
        slope = critic.input_slope(values, torch.full_like(reward, -1 / count))[:, state.shape[1] :]
        slope = slope * (1 - (actor.authority * chosen).square())
        slope.add_(raw, alpha=2 * _PULL / raw.numel())
        policy.learn(acting, torch.cat([slope, -slope.sum(0, True)]) if actor.anchored else slope)

    def snapshot(self, reward_scale: float, done: int, total: int) -> Snapshot:
        """The target networks, which are running averages and so steadier than the live ones."""
        actor = self._actor
        layers = self._q.layers(self.critic.target.double())
        layers[-1] = reward_scale * layers[-1][0], reward_scale * layers[-1][1]
        centre = torch.cat([actor.centre, actor.centre.new_tensor(actor.actions.middle)])
        swing = actor.spread.new_tensor(actor.actions.half_range * actor.authority)
        spread = torch.cat([actor.spread, swing])
        return Snapshot(
            actor, self.policy.target.clone(), fold_input(layers, centre, spread), done, total
        )
