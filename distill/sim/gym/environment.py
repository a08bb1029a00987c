"""Gymnasium environments behind the batched interface. They step on the CPU on any device."""

from collections.abc import Sequence

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from distill.core.errors import DistillError
from distill.plants.courses import Course
from distill.sim.environment import Environment, Step, on_cpu
from distill.sim.gym.source import GymSource, describe
from distill.sim.gym.workers.bank import Advance, Reset
from distill.sim.gym.workers.process import default_workers
from distill.sim.gym.workers.spread import SpreadBank
from distill.sim.gym.wrappers import may_repeat_actions


class GymEnvironment(Environment):
    batch = 64
    # A batch is too small for torch's threads, which would spin on the workers' cores. They
    # change the rounding, so there is one whether or not workers run.
    threads = 1

    def __init__(self, source: GymSource, workers: int | None = None) -> None:
        self.source = source
        self.batch = 1 if isinstance(source.target, gym.Env) else self.batch
        # A script that watches its own objects would not see a worker's copies change.
        most = workers or (1 if source.scripted else default_workers())
        self._bank = SpreadBank(source, most)
        self.interface = describe(self.sample, source)
        self.steps_taken = int(may_repeat_actions(self.sample))  # to describe it

    @property
    def sample(self) -> gym.Env:
        return self._bank.local.envs[0]

    def reset(
        self,
        seeds: np.ndarray,
        horizon: int,
        states: np.ndarray | None = None,
        courses: Sequence[Course] = (),
    ) -> Tensor:
        self._running, self._left = np.arange(len(seeds)), horizon
        outlasts = horizon > self.interface.horizon
        (observations,) = self._bank.run(Reset(self._running, seeds, states, horizon, outlasts))
        return self._finite(observations, "an observation")

    def step(self, outputs: Tensor, gain: float = 1.0) -> Step:
        actions = gain * self.interface.actions.apply(outputs.numpy())
        self._left -= 1
        self.steps_taken += len(actions)
        observations, rewards, terminated, truncated, success = self._bank.run(
            Advance(self._running, actions)
        )
        return Step(
            self._finite(observations, "an observation"),
            self._finite(rewards, "a reward"),
            on_cpu(terminated, torch.bool),
            on_cpu(truncated | (self._left <= 0), torch.bool),
            success,
        )

    def keep(self, rows: Tensor) -> None:
        self._running = self._running[rows.numpy()]

    def close(self) -> None:
        self._bank.close()

    def _finite(self, values: np.ndarray, what: str) -> Tensor:
        if not np.isfinite(values).all():
            raise DistillError(
                f"The environment {self.interface.name} gave {what} that is NaN or inf."
            )
        return on_cpu(values)
