"""A Gymnasium environment behind a shield."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from distill.core.errors import DistillError
from distill.core.files import PathLike
from distill.core.spaces import Actions
from distill.laws.controller import Controller, guarded, load
from distill.sim.gym.plant_env import PlantEnv


class ShieldWrapper(gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Each action is a proposal to the guard of `law`, a shielded controller or its file.

    The guard reads a plant's sensors, and on any other environment `info["sensors"]` or else the
    observation. After a step, `info["intervened"]` says whether it stepped in, and
    `info["applied_action"]` is what the environment got. Wrappers that change observations or
    actions go around this one.
    """

    def __init__(self, env: gym.Env[Any, Any], law: Controller | PathLike) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, law=law)
        super().__init__(env)
        self.law = law if isinstance(law, Controller) else load(law)
        if self.law.shield is None:
            raise DistillError("This controller has no shield. `distill shield` gives it one.")
        _refuse_other_units(env, self.law)
        if isinstance(env.unwrapped, PlantEnv):
            self.law.check_fits(env.unwrapped.plant.interface)
        self._readings: np.ndarray | None = None
        self._memory: np.ndarray | None = None

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**options)
        self._readings, self._memory = np.array(info.get("sensors", observation), float), None
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if self._readings is None:
            raise gym.error.ResetNeeded("Call reset before step.")
        plant = self.env.unwrapped  # its state may have been set since the last observation
        readings = plant.readings if isinstance(plant, PlantEnv) else self._readings
        result = guarded(self.law, readings, action, self._memory)
        observation, reward, terminated, truncated, info = self.env.step(result.actions)
        self._readings = np.array(info.get("sensors", observation), float)
        self._memory = result.next_memory
        more = {"intervened": bool(result.stepped_in), "applied_action": result.actions}
        return observation, reward, terminated, truncated, info | more


def _refuse_other_units(env: gym.Env[Any, Any], law: Controller) -> None:
    """The rows are in the plant's own units, and for one action in each of its periods."""
    wrappers = gym.wrappers
    changing = (
        *(wrappers.NormalizeObservation, wrappers.RescaleObservation, wrappers.DelayObservation),
        *(wrappers.RescaleAction, wrappers.StickyAction, wrappers.MaxAndSkipObservation),
        *([gym.ActionWrapper] if isinstance(env.unwrapped, PlantEnv) else []),
    )
    inner = env
    while isinstance(inner, gym.Wrapper):
        if isinstance(inner, changing):
            raise DistillError(
                f"{type(inner).__name__} changes what the shield reads or applies. "
                "Put ShieldWrapper on first, and that wrapper around it."
            )
        inner = inner.env
    space = env.action_space
    limits = Actions.box(space.low, space.high) if isinstance(space, gym.spaces.Box) else None
    if not (limits and limits.size == law.action.size and limits.same_limits(law.action)):
        raise DistillError(
            f"The shield is for actions from {law.action.low.tolist()} to "
            f"{law.action.high.tolist()}, and the environment takes {space}."
        )
