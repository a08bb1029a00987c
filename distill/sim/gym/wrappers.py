"""An environment's wrappers. Those for training would falsify returns, limits or observations."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import ClipAction, NormalizeObservation, NormalizeReward, TransformReward

from distill.core.errors import DistillError
from distill.core.spaces import Normalisation


def wrappers_of(env: gym.Env) -> list[gym.Wrapper]:
    """Outermost first."""
    return [env, *wrappers_of(env.env)] if isinstance(env, gym.Wrapper) else []


def time_limits(env: gym.Env) -> list[gym.wrappers.TimeLimit]:
    return [w for w in wrappers_of(env) if isinstance(w, gym.wrappers.TimeLimit)]


class _Lent(gym.Wrapper):
    def close(self) -> None:
        """That is left to its owner."""


def borrowed(env: gym.Env) -> gym.Env:
    """The caller's own simulator, inside copies of its wrappers that may be changed.

    A deep copy would not do. MuJoCo and Box2D tasks are copied by making them anew, which drops
    whatever was changed since, such as a mass.
    """
    if not isinstance(env, gym.Wrapper):
        return _Lent(env)
    wrapper = copy.copy(env)
    wrapper.env = borrowed(env.env)
    return wrapper


def is_bookkeeping(wrapper: gym.Wrapper) -> bool:
    """Such as a time limit. It leaves states, observations and actions as they are."""
    common = type(wrapper).__module__ == gym.wrappers.TimeLimit.__module__
    return common or isinstance(wrapper, _Lent | _Unnormalised)


class _Unnormalised(gym.Wrapper):
    """In place of NormalizeObservation. It passes raw observations, and keeps the statistics."""

    def __init__(self, wrapper: NormalizeObservation, clip: np.ndarray) -> None:
        super().__init__(wrapper.env)
        moments = wrapper.obs_rms
        mean, variance = (np.array(each, float).ravel() for each in (moments.mean, moments.var))
        self.statistics = Normalisation(mean, variance, wrapper.epsilon, clip, moments.count)


def for_measuring(env: gym.Env, raw: bool) -> gym.Env:
    """With rewards that are not normalised, its own action limits, and no statistics that move.

    With `raw`, its observations are not normalised either.
    """
    if not isinstance(env, gym.Wrapper):
        return env
    # What is done to a normalised reward, such as clipping it to ±10, goes with the normalising.
    normalised = any(isinstance(wrapper, NormalizeReward) for wrapper in wrappers_of(env))
    if normalised and isinstance(env, NormalizeReward | TransformReward):
        return for_measuring(env.env, raw)
    env.env = for_measuring(env.env, raw)
    if isinstance(env, ClipAction):
        env.action_space = env.env.action_space
    if raw and (below := _unnormalised(env.env)) and _may_change_observations(env):
        if (bound := _clip_of(env, len(below.statistics.mean))) is None:
            raise DistillError(
                f"{type(env).__name__} changes observations after NormalizeObservation, so the "
                "statistics cannot be folded into the law. Put NormalizeObservation outside it."
            )
        below.statistics = below.statistics._replace(clip=np.minimum(below.statistics.clip, bound))
        return env.env
    if isinstance(env, NormalizeObservation):
        env.update_running_mean = False
        return _Unnormalised(env, np.array(np.inf)) if raw else env
    return env


def _may_change_observations(wrapper: gym.Wrapper) -> bool:
    reshaped = wrapper.observation_space.shape != wrapper.env.observation_space.shape
    return reshaped or isinstance(wrapper, gym.ObservationWrapper)


def _clip_of(wrapper: gym.Wrapper, size: int) -> np.ndarray | None:
    """The bound [size], if all that the wrapper does to an observation is to clip it."""
    if not isinstance(wrapper, gym.ObservationWrapper) or isinstance(wrapper, NormalizeObservation):
        return None
    shape = wrapper.env.observation_space.shape or ()
    probes = np.outer([1e30, -1e30, 0.5, -3.0], np.linspace(1, 2, size))
    seen = [np.ravel(wrapper.observation(probe.reshape(shape))) for probe in probes]
    is_clip = len(seen[0]) == size and np.allclose(seen, probes.clip(-seen[0], seen[0]))
    return np.asarray(seen[0], float) if is_clip else None


def _unnormalised(env: gym.Env) -> _Unnormalised | None:
    return next((each for each in wrappers_of(env) if isinstance(each, _Unnormalised)), None)


def normalisation_of(env: gym.Env) -> Normalisation | None:
    return wrapper.statistics if (wrapper := _unnormalised(env)) else None


def may_repeat_actions(env: gym.Env) -> bool:
    """Whether one of its steps may be several of the simulator's."""
    plain = (gym.Wrapper, gym.ObservationWrapper, gym.ActionWrapper, gym.RewardWrapper)
    steps = [kind.step for kind in plain]
    return any(type(w).step not in steps and not is_bookkeeping(w) for w in wrappers_of(env))


class _Counter(gym.Wrapper):
    steps = 0

    def step(self, action: Any) -> Any:
        self.steps += 1
        return self.env.step(action)


def pace_of(env: gym.Env) -> tuple[int, int | None]:
    """How many of the simulator's steps one of its own takes, and how many of its own the time
    limits allow. Where a wrapper may repeat actions, one step is taken to see."""
    limits, repeats = time_limits(env), 1
    rates = [1] * len(limits)
    if may_repeat_actions(env):
        env.reset(seed=0)
        innermost = wrappers_of(env)[-1]
        innermost.env = counter = _Counter(innermost.env)
        before = [limit._elapsed_steps or 0 for limit in limits]
        try:
            env.step(_idle_action(env.action_space))
        finally:
            innermost.env = counter.env
        repeats = counter.steps
        rates = [(w._elapsed_steps or 0) - was for w, was in zip(limits, before, strict=True)]
    allowed = (-(-own_limit(w) // max(rate, 1)) for w, rate in zip(limits, rates, strict=True))
    return max(repeats, 1), min(allowed, default=None)


def _idle_action(space: Any) -> Any:
    if isinstance(space, gym.spaces.Discrete):
        return int(space.start)
    return np.zeros(space.shape, space.dtype).clip(space.low, space.high)


def own_limit(limit: gym.wrappers.TimeLimit) -> int:
    """As it was made. It is lifted for an episode that is to outlast it."""
    return int(vars(limit).setdefault("_own_limit", limit._max_episode_steps))
