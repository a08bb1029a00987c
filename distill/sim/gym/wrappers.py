"""Gymnasium's wrappers for training, which would falsify returns, limits or the law's inputs."""

import gymnasium as gym
from gymnasium.wrappers import ClipAction, NormalizeObservation, NormalizeReward, TransformReward

from distill.core.errors import warn


def wrappers_of(env: gym.Env) -> list[gym.Wrapper]:
    """Outermost first."""
    return [env, *wrappers_of(env.env)] if isinstance(env, gym.Wrapper) else []


def for_measuring(env: gym.Env) -> gym.Env:
    """With its own rewards and action limits, and with no statistics that move."""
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
