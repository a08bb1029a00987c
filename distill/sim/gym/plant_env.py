"""A plant as a Gymnasium environment. The built-in ones are `distill/NAME-v0`."""

from typing import Any

import gymnasium as gym
import numpy as np

from distill.plants.file import builtin_plant


class PlantEnv(gym.Env[np.ndarray, np.ndarray]):
    """`reset(seed=N)` gives the same episode as reset seed N does everywhere else in distill."""

    def __init__(self, name: str, render_mode: None = None) -> None:
        self.plant = plant = builtin_plant(name)
        actions = plant.interface.actions
        self.dt = plant.interface.dt
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, plant.initial[0].shape, np.float64)
        self.action_space = gym.spaces.Box(actions.low.astype("f4"), actions.high.astype("f4"))
        self._unsafe_cost = plant.unsafe_cost(plant.interface.horizon)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._seed = np.array([self.np_random.integers(2**63) if seed is None else seed])
        self._time = 0
        self.state = self.plant.starts(self._seed)[0]
        return self.state.copy(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        plant, outputs = self.plant, np.asarray(action, float).ravel()
        noise = plant.noise(self._seed, self._time)[0]
        with np.errstate(all="ignore"):
            self.state, applied = plant.step(self.state, outputs, noise=noise)
        self._time += 1
        left = not plant.safe.holds(self.state)
        cost = plant.step_cost(self.state, applied) + left * self._unsafe_cost
        return self.state.copy(), -float(cost), left, False, {}
