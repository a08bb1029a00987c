"""DDPG (Lillicrap et al., arXiv 1509.02971) on a batch of episodes at a time."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Generator, Tensor

from distill.core.errors import DistillError, warn
from distill.core.seeds import search_seeds
from distill.core.settings import TrainSettings
from distill.optimizers.calibration import calibrate
from distill.optimizers.optimizer import normal
from distill.sim.episodes import Driver, Episodes, Moment, run_episodes
from distill.task.task import Task
from distill.training.learning import Learner
from distill.training.networks import Actor
from distill.training.scaling import ordinary_rewards, scale_actor
from distill.training.snapshot import Snapshot


def train_ddpg(
    task: Task, settings: TrainSettings, rng: np.random.Generator, generator: Generator
) -> Iterator[Snapshot]:
    """Alternate between running a batch of exploring episodes and learning from the buffer."""
    if task.interface.actions.discrete:
        raise DistillError(
            f"DDPG needs continuous actions. For {task.interface.name}, use --algo nes."
        )
    horizon = settings.max_episode_len or task.interface.horizon
    hidden = [64, 64] if settings.actor_structure is None else settings.actor_structure
    actor, warm_up = scale_actor(task, hidden, horizon, rng, generator)
    replay = _Replay(actor, warm_up, settings, has_unsafe_cost=task.plant is not None)
    replay.add(warm_up)
    learner = Learner(actor, settings, generator)
    batch, done = task.sizes.per_round, 0
    while done < settings.max_episodes:
        count = min(batch, settings.max_episodes - done)
        noise = settings.exploration_noise * (1 - 0.7 * done / settings.max_episodes)
        params = learner.policy.params
        if settings.exploration == "parameter":
            states = replay.sample(256, generator)[0]
            driver = actor.driver(perturbed_actors(actor, params, states, count, noise, generator))
        else:
            driver = _with_action_noise(actor, params, noise, generator)
        replay.add(run_episodes(task.env, driver, search_seeds(rng, count), horizon, record=True))
        for _ in range(count * settings.updates_per_episode * task.sizes.update_factor):
            learner.update(*replay.sample(settings.minibatch_size, generator))
        done += count
        yield learner.snapshot(replay.reward_scale, done, settings.max_episodes)


def _with_action_noise(actor: Actor, params: Tensor, noise: float, generator: Generator) -> Driver:
    def outputs(now: Moment) -> Tensor:
        unit = actor.squash(actor.raw(params, actor.unit_state(now.frames[:, 0])))
        return actor.outputs(unit + noise * normal(generator, unit, *unit.shape))

    return Driver(outputs)


def perturbed_actors(
    actor: Actor, params: Tensor, states: Tensor, count: int, distance: float, generator: Generator
) -> Tensor:
    """Copies [count, D] of the actor whose unit actions are `distance` from its own, on average.

    Only weights are perturbed: the input scaling is no part of `params`.
    """
    noise = normal(generator, params, count, len(params))
    found = calibrate(lambda many: actor.squash(actor.raw(many, states)), params, noise, distance)
    if not found.reached:
        warn("The actor saturates, so parameter noise cannot reach exploration_noise.")
    return params + found.sigma * noise


class _Replay:
    """A ring of transitions in unit scale: state, action, reward, next state, discount."""

    def __init__(
        self, actor: Actor, warm_up: Episodes, settings: TrainSettings, has_unsafe_cost: bool
    ) -> None:
        self._actor, self._gamma, self._capacity = actor, settings.gamma, settings.buffer_size
        sizes = ordinary_rewards(warm_up).abs()
        lookahead = 1 / max(1 - settings.gamma, 1e-3)
        self.reward_scale = (sizes.mean().item() or 1.0) * lookahead / 4
        # A plant's unsafe_cost is far too large to regress on. This one still outweighs staying.
        worst = sizes[:1_000_000].quantile(0.99).item() or 1.0
        self._floor = -worst * lookahead if has_unsafe_cost else -np.inf
        n, m = len(actor.centre), actor.actions.size
        self._widths = [n, m, 1, n, 1]
        self._rows = sizes.new_zeros(0, sum(self._widths)).float()

    def add(self, episodes: Episodes) -> None:
        actor, trace = self._actor, episodes.trace
        last = torch.tensor(np.cumsum(episodes.lengths) - 1, device=trace.states.device)
        following = trace.states.roll(-1, 0)
        following[last] = following.new_tensor(episodes.final * ~episodes.terminated[:, None])
        discount = torch.full_like(trace.rewards, self._gamma)
        discount[last] *= discount.new_tensor(~episodes.terminated)
        applied = actor.actions.to_unit(trace.outputs).clamp(-1, 1) / actor.authority
        reward = trace.rewards.clamp(min=self._floor) / self.reward_scale
        states, following = actor.unit_state(trace.states), actor.unit_state(following)
        rows = torch.cat([states, applied, reward[:, None], following, discount[:, None]], dim=1)
        self._rows = torch.cat([self._rows, rows.float().nan_to_num()])[-self._capacity :]

    def sample(self, count: int, generator: Generator) -> tuple[Tensor, ...]:
        picks = torch.randint(
            len(self._rows), (count,), generator=generator, device=generator.device
        )
        return self._rows[picks].split(self._widths, dim=1)
