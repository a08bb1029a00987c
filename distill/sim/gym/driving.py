"""Starting a Gymnasium episode, from a given state too, and acting in it. Needs no torch."""

import sys
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from distill.core.errors import DistillError
from distill.core.spaces import Interface, numbered
from distill.sim.gym.source import GymSource
from distill.sim.gym.wrappers import is_bookkeeping, own_limit, time_limits, wrappers_of


def start_episode(env: gym.Env, seed: int, outlasts: bool, state: np.ndarray | None) -> np.ndarray:
    """Reset, set the simulator's state where one is given, and return the flat observation.

    The time limits are lifted for an episode that `outlasts` the environment's own.
    """
    for limit in time_limits(env):
        limit._max_episode_steps = max(own_limit(limit), sys.maxsize if outlasts else 0)
    observation, _ = env.reset(seed=int(seed))
    if state is not None:
        observation = _set_state(env, state)
    return np.array(observation, float).ravel()


def without_a_past(env: gym.Env, source: GymSource) -> gym.Env:
    """A Box2D world may outlive `reset`, and earlier episodes then change the next. So each
    episode gets a new environment, where one can be made."""
    has_world = any(type(each).__name__ == "b2World" for each in vars(env.unwrapped).values())
    if not has_world or isinstance(source.target, gym.Env):
        return env
    env.close()
    return source.make()


def action_caster(env: gym.Env) -> Callable[[np.ndarray], Any]:
    """From an applied action to the type and shape that the environment's space asks for."""
    space = env.action_space
    if isinstance(space, gym.spaces.Discrete):
        return int
    dtype, shape = np.dtype(space.dtype), space.shape or ()
    if dtype.kind != "f":
        return lambda action: action.round().astype(dtype).reshape(shape)
    return lambda action: action.astype(dtype).reshape(shape)


def simulator_state_names(env: gym.Env, interface: Interface) -> tuple[str, ...]:
    """What `--state` sets: qpos then qvel on MuJoCo, the `state` attribute on classic control."""
    inner: Any = env.unwrapped
    env.reset(seed=0)
    wrappers = [w for w in wrappers_of(env) if not isinstance(w, gym.ObservationWrapper)]
    passive = all(type(w).reset is gym.Wrapper.reset or is_bookkeeping(w) for w in wrappers)
    if passive and hasattr(inner, "set_state") and hasattr(inner, "model"):
        return numbered("qpos", inner.model.nq) + numbered("qvel", inner.model.nv)
    if passive and getattr(inner, "state", None) is not None:
        size = np.size(inner.state)
        if _observer(inner) is not None:
            return numbered("state", size)
        if size == interface.states:
            return interface.state_names
    raise DistillError(
        f"The state of {interface.name} cannot be set from outside. "
        "Use --reset-seed N to pick an episode; `distill evaluate` lists the worst ones."
    )


def _observer(inner: Any) -> Callable[[], np.ndarray] | None:
    return getattr(inner, "_get_obs", None) or getattr(inner, "_get_ob", None)


def _set_state(env: gym.Env, state: np.ndarray) -> np.ndarray:
    inner: Any = env.unwrapped
    if hasattr(inner, "set_state") and hasattr(inner, "model"):
        inner.set_state(state[: inner.model.nq], state[inner.model.nq :])
    else:
        inner.state = state.copy()
    observer = _observer(inner)
    observation = observer() if observer else state.astype(inner.observation_space.dtype)
    for wrapper in reversed(wrappers_of(env)):
        if isinstance(wrapper, gym.ObservationWrapper):
            observation = wrapper.observation(observation)
    return observation
