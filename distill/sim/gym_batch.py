"""Gymnasium environments behind the batched interface. They step on the CPU on any device."""

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from distill.core.errors import DistillError, blame
from distill.sim.environment import Step
from distill.sim.gym_source import GymSource, describe, start_episode, to_action
from distill.sim.plant import Plant


class GymEnvironment:
    def __init__(self, source: GymSource, device: torch.device) -> None:
        self.source, self.device = source, device
        self.plant: Plant | None = None
        self.batch, self.steps_taken = 64, 0
        self.envs: list[gym.Env] = [source.make()]
        self.interface = describe(self.envs[0], source.name)

    def reset(self, seeds: np.ndarray, horizon: int, states: np.ndarray | None = None) -> Tensor:
        self.envs += [self.source.make() for _ in range(len(seeds) - len(self.envs))]
        if len({id(env.unwrapped) for env in self.envs}) < len(self.envs):
            raise DistillError(f"{self.interface.name} must make a new environment at each call.")
        self._running, self._left = self.envs[: len(seeds)], horizon
        starts = [None] * len(seeds) if states is None else states
        with blame(f"{self.interface.name} failed in reset"):
            episodes = zip(self._running, seeds, starts, strict=True)
            observations = [start_episode(env, seed, horizon, x) for env, seed, x in episodes]
            return self._finite(np.array(observations), "an observation")

    def step(self, outputs: Tensor, gain: float = 1.0) -> Step:
        actions = gain * self.interface.actions.apply(outputs.cpu().numpy())
        self._left -= 1
        self.steps_taken += len(actions)
        with blame(f"{self.interface.name} failed in step"):
            pairs = zip(self._running, actions, strict=True)
            results = [env.step(to_action(env, action))[:4] for env, action in pairs]
            observations, rewards, terminated, truncated = map(np.array, zip(*results, strict=True))
            return Step(
                self._finite(observations.reshape(len(actions), -1), "an observation"),
                self._finite(rewards.reshape(len(actions)), "a reward"),
                torch.tensor(terminated, dtype=torch.bool, device=self.device),
                torch.tensor(truncated, dtype=torch.bool, device=self.device) | (self._left <= 0),
            )

    def keep(self, mask: Tensor) -> None:
        self._running = [env for env, on in zip(self._running, mask.tolist(), strict=True) if on]

    def _finite(self, values: np.ndarray, what: str) -> Tensor:
        if not np.isfinite(values).all():
            raise DistillError(
                f"The environment {self.interface.name} gave {what} that is NaN or inf."
            )
        return torch.tensor(values, dtype=torch.float64, device=self.device)
