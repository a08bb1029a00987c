"""A plant as a Gymnasium environment: `distill/NAME-v0`, or `distill/plant-v0` with a `path`."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from distill.core.files import PathLike
from distill.plants.file import builtin_plant, load_plant
from distill.sim.runs import Run


class PlantEnv(gym.Env[np.ndarray, np.ndarray]):
    """`reset(seed=N)` gives the same episode as reset seed N does everywhere else in distill."""

    def __init__(self, name: str, render_mode: None = None, path: PathLike | None = None) -> None:
        self.plant = plant = builtin_plant(name) if path is None else load_plant(Path(path))
        actions, self.dt = plant.interface.actions, plant.interface.dt
        self.observation_space = gym.spaces.Box(
            -np.inf, np.inf, (plant.interface.states,), np.float64
        )
        self.action_space = gym.spaces.Box(actions.low.astype("f4"), actions.high.astype("f4"))
        self._unsafe_cost = plant.unsafe_cost(plant.interface.horizon)
        self._limit = np.inf if path is None else plant.interface.horizon  # else Gymnasium's

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._seed = np.array([self.np_random.integers(2**63) if seed is None else seed])
        self.state = self.plant.starts(self._seed)[0]
        return self._get_obs(), {}

    @property
    def state(self) -> np.ndarray:
        """The plant's own. Setting it starts the episode again from there."""
        return self._run.state[0]

    @state.setter
    def state(self, state: np.ndarray) -> None:
        self._run = Run(self.plant, np.array(state, float).reshape(1, -1))

    def _get_obs(self) -> np.ndarray:
        return self._run.observation[0].copy()

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        run, outputs = self._run, np.asarray(action, float).reshape(1, -1)
        charged, applied = run.monitor.failures, self.plant.interface.actions.clip(outputs)
        run.advance(applied, self.plant.noise(self._seed, run.steps))
        reward = run.rewards(applied, charged, self._unsafe_cost).item()
        return self._get_obs(), reward, run.monitor.ended.item(), run.steps >= self._limit, {}
