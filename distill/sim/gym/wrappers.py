"""An environment's wrappers. Those for training would falsify returns, limits or observations."""

import copy

import gymnasium as gym
from gymnasium.wrappers import ClipAction, NormalizeObservation, NormalizeReward, TransformReward

from distill.core.errors import warn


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
    return common or isinstance(wrapper, _Lent)


def for_measuring(env: gym.Env) -> gym.Env:
    """With rewards that are not normalised, its own action limits, and no statistics that move."""
    if not isinstance(env, gym.Wrapper):
        return env
    # What is done to a normalised reward, such as clipping it to ±10, goes with the normalising.
    normalised = any(isinstance(wrapper, NormalizeReward) for wrapper in wrappers_of(env))
    if normalised and isinstance(env, NormalizeReward | TransformReward):
        return for_measuring(env.env)
    env.env = for_measuring(env.env)
    if isinstance(env, ClipAction):
        env.action_space = env.env.action_space
    if isinstance(env, NormalizeObservation):
        env.update_running_mean = False
    return env


def warn_of_normalised_observations(env: gym.Env, name: str) -> None:
    for wrapper in wrappers_of(env):
        if isinstance(wrapper, NormalizeObservation):
            empty = ", and they are still empty" if wrapper.obs_rms.count < 1 else ""
            warn(
                f"{name} is wrapped in NormalizeObservation. Its statistics are frozen{empty}. "
                "The law reads what that wrapper gives, not raw observations, and no export holds "
                "the statistics. For a law on raw observations, leave the wrapper out, and give "
                "its pickled obs_rms with --normalize."
            )
