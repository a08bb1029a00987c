"""A plant as a Gymnasium environment: `distill/NAME-v0`, or `distill/plant-v0` with a `path`."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from distill.core.files import PathLike
from distill.loops.open_loop import OpenLoop
from distill.plants.file import builtin_plant, load_plant
from distill.sim.runs import SeededRun


class PlantEnv(gym.Env[np.ndarray, np.ndarray]):
    """`reset(seed=N)` gives the same episode as reset seed N does everywhere else in distill.

    It shows the teacher's observations, or with `sensors` what a law reads. Where the plant has
    them, `info` holds the readings under "sensors", and the episode's "parameters".
    """

    def __init__(
        self,
        name: str,
        render_mode: None = None,
        path: PathLike | None = None,
        sensors: bool = False,
    ) -> None:
        self.plant = plant = builtin_plant(name) if path is None else load_plant(Path(path))
        self._loop, self._shows_sensors = OpenLoop(plant), sensors
        self.interface = plant.interface if sensors else plant.interface.for_teacher
        actions, self.dt = plant.interface.actions, plant.interface.dt
        self.observation_space = gym.spaces.Box(
            -np.inf, np.inf, (self.interface.states,), np.float64
        )
        self.action_space = gym.spaces.Box(actions.low.astype("f4"), actions.high.astype("f4"))
        self._unsafe_cost = plant.unsafe_cost(plant.interface.horizon)
        self._limit = np.inf if path is None else plant.interface.horizon  # else Gymnasium's

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._seed = np.array([self.np_random.integers(2**63) if seed is None else seed])
        self._run = SeededRun(self._loop, self._seed)
        return self._get_obs(), self._info()

    @property
    def state(self) -> np.ndarray:
        """The plant's own. Setting it starts the episode again from there."""
        return self._run.x[0]

    @state.setter
    def state(self, state: np.ndarray) -> None:
        start = self._loop.placed(np.array(state, float).reshape(1, -1))
        self._run = SeededRun(self._loop, self._seed, start)

    @property
    def readings(self) -> np.ndarray:
        """What a law sees now."""
        return self._run.reading[0]

    @property
    def steps(self) -> int:
        """Since the episode began."""
        return self._run.steps

    def _get_obs(self) -> np.ndarray:
        return (self._run.reading if self._shows_sensors else self._run.observation)[0].copy()

    def _info(self) -> dict[str, Any]:
        info: dict[str, Any] = {"sensors": self._run.reading[0]} if self.plant.sensors else {}
        if self.plant.parameters:
            info["parameters"] = self._loop.named(self._loop.split(self._run.state[0])[2])
        return info

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        run, outputs = self._run, np.asarray(action, float).reshape(1, -1)
        reward = run.step(self.plant.interface.actions.clip(outputs), self._unsafe_cost).item()
        ended, over = run.monitor.ended.item(), run.steps >= self._limit
        return self._get_obs(), reward, ended, over, self._info()
