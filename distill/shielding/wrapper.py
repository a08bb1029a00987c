"""A Gymnasium environment behind a shield."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from distill.core.errors import DistillError, warn
from distill.core.files import PathLike
from distill.core.spaces import Actions
from distill.laws.controller import Controller, guarded, load
from distill.sim.gym.plant_env import PlantEnv
from distill.task.controllers import within_limits_of
from distill.verification.claim import Claim
from distill.verification.stored import loop_on, runs_at_dt_of, stored_loop
from distill.verification.verdicts import Proved, Statement
from distill.verification.verify import verify

_PROVED: set[tuple[object, ...]] = set()  # so that a vector of environments takes one proof


class ShieldWrapper(gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Each action is a proposal to the guard of `law`, a shielded controller or its file.

    The guard reads a plant's sensors, and on any other environment `info["sensors"]` or else the
    observation. After a step, `info["intervened"]` says whether it stepped in, and
    `info["applied_action"]` is what the environment got. Wrappers that change observations or
    actions go around this one.

    A stored proof is checked again first, once in a process: on the plant that is wrapped, if it is
    one, and else on the law's own.
    """

    def __init__(self, env: gym.Env[Any, Any], law: Controller | PathLike) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, law=law)
        super().__init__(env)
        self.law = law if isinstance(law, Controller) else load(law)
        if self.law.shield is None:
            raise DistillError("This controller has no shield. `distill shield` gives it one.")
        _refuse_other_units(env, self.law)
        _require_its_proof(self.law, env.unwrapped)
        self._readings: np.ndarray | None = None
        self._memory: np.ndarray | None = None

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**options)
        self._readings, self._memory = np.array(info.get("sensors", observation), float), None
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if self._readings is None:
            raise gym.error.ResetNeeded("Call reset before step.")
        if isinstance(plant := self.env.unwrapped, PlantEnv):
            # Setting its state starts the episode again.
            self._readings, self._memory = plant.readings, self._memory if plant.steps else None
        result = guarded(self.law, self._readings, action, self._memory)
        observation, reward, terminated, truncated, info = self.env.step(result.actions)
        self._readings = np.array(info.get("sensors", observation), float)
        self._memory = result.next_memory
        more = {"intervened": bool(result.stepped_in), "applied_action": result.actions}
        return observation, reward, terminated, truncated, info | more


def _require_its_proof(law: Controller, env: gym.Env[Any, Any]) -> None:
    """Rows that claim no proof are run as they are, with a warning."""
    plant = env.plant if isinstance(env, PlantEnv) else None
    if plant:
        if not runs_at_dt_of(law, plant):
            raise DistillError(f"The controller's dt is not that of {plant.name}.")
        law.check_fits(plant.interface)
    if law.safety != "proved":
        warn("This shield is not proved. `distill shield` makes one that is.")
        return
    loop = loop_on(within_limits_of(law, plant), law) if plant else stored_loop(law, None)
    assert loop.shield is not None
    arrays = loop.law.parameters, loop.law.actions.limits, loop.shield.rows
    key = (
        loop.plant.text,
        loop.plant.continuous,
        loop.gain_tolerance,
        loop.law.regions,
        *((each.shape, each.tobytes()) for each in arrays),
    )
    if key not in _PROVED:
        if not isinstance(verdict := verify(loop), Proved):
            reason = Statement.of(verdict, Claim.of(loop)).reason
            raise DistillError(
                f"The shield is not proved on {loop.plant.name}: {reason}. "
                "Make it again with `distill shield`."
            )
        _PROVED.add(key)


def _refuse_other_units(env: gym.Env[Any, Any], law: Controller) -> None:
    """The rows are in the plant's own units, and for one action in each of its periods."""
    wrappers = gym.wrappers
    changing = (
        *(wrappers.NormalizeObservation, wrappers.RescaleObservation, wrappers.DelayObservation),
        *(wrappers.RescaleAction, wrappers.StickyAction, wrappers.MaxAndSkipObservation),
        wrappers.Autoreset,
        *([gym.ActionWrapper] if isinstance(env.unwrapped, PlantEnv) else []),
    )
    inner = env
    while isinstance(inner, gym.Wrapper):
        if isinstance(inner, changing):
            raise DistillError(
                f"{type(inner).__name__} changes what the shield reads or applies, or when. "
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
