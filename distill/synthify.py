"""In place of Synthify's `ES.py`: the same calls, on its environments and policies.

`env.reset(x0=None)` gives a column [n, 1], and `env.step(column)` gives (column, reward, terminal).
`policy.predict` maps [1, n] to [1, m]. `n_states` is n + 1, as it counts the bias, and `coffset` is
[W | b], m × (n + 1). Nothing is clipped, and an episode goes on past `terminal`.

`n_population`, `n_iterations`, `sigma` and `alpha` are accepted and not used, since the search
tunes itself. Starts come from the environment's own random numbers.
"""

from typing import Any

import gymnasium as gym
import numpy as np
import torch

from distill.core.errors import DistillError, blame
from distill.core.settings import SearchSettings, TeacherOptions, Where
from distill.core.spaces import Actions, Interface, numbered
from distill.fitting.context import Context
from distill.fitting.match.anchor import anchor_along
from distill.fitting.match.imitation import Imitation
from distill.fitting.match.whitening import Samples
from distill.laws.law import Law
from distill.readers.states import parse_numbers
from distill.readers.tables import real_array
from distill.teachers.loading import teacher_from_object

__all__ = ["evolution_policy", "policy_distance", "refine"]

_EPISODES, _STEPS = (16, 512), 50_000  # the fewest and most episodes, for about so many steps
_LOCAL_WEIGHT = Where().weight


def evolution_policy(
    env: Any,
    policy: Any,
    n_states: int,
    n_actions: int,
    len_episodes: int,
    n_population: int = 50,
    n_iterations: int = 50,
    sigma: float = 0.1,
    alpha: float = 0.05,
) -> np.ndarray:
    """The [W | b] that is closest to the policy, on the states that the policy visits."""
    _check_sizes(policy, n_states, len_episodes, n_actions)
    return _closest(policy, [_episodes(env, policy, len_episodes, _STEPS)])


def policy_distance(env: Any, policy: Any, n_states: int, coffset: Any, len_episodes: int) -> float:
    """The mean of |Wx + b − policy(x)|² over one episode of the policy."""
    _check_sizes(policy, n_states, len_episodes)
    law, (states, targets, _) = _law(policy, coffset), _episode(env, policy, len_episodes)
    return float((law.outputs(states) - targets).square().sum(1).mean())


def refine(
    env: Any,
    policy: Any,
    coffset: Any,
    n_states: int,
    n_actions: int,
    state: Any,
    len_episodes: int,
    n_population: int = 50,
    sigma: float = 0.1,
    alpha: float = 0.001,
) -> np.ndarray:
    """A [W | b] that is closer to the policy from `state`, and stays near `coffset` elsewhere."""
    _check_sizes(policy, n_states, len_episodes, n_actions)
    law, start = _law(policy, coffset), parse_numbers(state, "state")
    if len(start) != policy.s_dim:
        raise DistillError(f"state should have {policy.s_dim} values; got {len(start)}.")
    # The environment may count on np.matrix's `*`, or change its start in place.
    column = start[:, None].view(type(state) if isinstance(state, np.ndarray) else np.ndarray)
    local = _episode(env, policy, len_episodes, column)._replace(weight=_LOCAL_WEIGHT)
    usual = _episodes(env, policy, len_episodes, 0).states
    return _closest(policy, [local, Samples(usual, law.outputs(usual), 1 - _LOCAL_WEIGHT)], law)


def _check_sizes(policy: Any, n_states: int, steps: int, n_actions: int | None = None) -> None:
    with blame("policy should have predict, s_dim and a_dim"):
        _, n, m = policy.predict, policy.s_dim, policy.a_dim
    if n_states != n + 1:
        raise DistillError(f"n_states counts the bias, so it should be {n + 1}; got {n_states}.")
    if n_actions not in (None, m):
        raise DistillError(f"n_actions should be the policy's a_dim of {m}; got {n_actions}.")
    if steps < 1:
        raise DistillError(f"len_episodes should be at least 1; got {steps}.")


def _law(policy: Any, coffset: Any) -> Law:
    matrix = real_array(parse_numbers(coffset, "coffset", flat=False), "coffset")
    if matrix.shape != (shape := (policy.a_dim, policy.s_dim + 1)):
        raise DistillError(f"coffset should be [W | b], of shape {shape}; got {matrix.shape}.")
    return Law.of(torch.tensor(matrix, device="cpu"), Actions.unbounded(policy.a_dim))


def _episode(env: Any, policy: Any, steps: int, *start: np.ndarray) -> Samples:
    if isinstance(env, gym.Env):
        raise DistillError("This is a Gymnasium environment. Use distill.fit(env, policy).")
    states, actions = np.empty((steps, policy.s_dim)), np.empty((steps, policy.a_dim))
    with blame("The policy's episode failed"):
        state = env.reset(*start)
        for step in range(steps):
            states[step] = np.reshape(state, policy.s_dim)
            actions[step] = np.reshape(policy.predict(states[[step]]), policy.a_dim)
            state = env.step(actions[[step]].T)[0]
    if not np.isfinite(both := np.hstack([states, actions])).all():
        step = int(np.isfinite(both).all(1).argmin())
        raise DistillError(f"The policy's episode reached NaN or inf at step {step}.")
    return Samples(torch.from_numpy(states), torch.from_numpy(actions))


def _episodes(env: Any, policy: Any, length: int, steps: int) -> Samples:
    runs = [_episode(env, policy, length) for _ in range(np.clip(steps // length, *_EPISODES))]
    return Samples(
        torch.cat([run.states for run in runs]), torch.cat([run.targets for run in runs])
    )


def _closest(policy: Any, parts: list[Samples], start: Law | None = None) -> np.ndarray:
    n, m, states = policy.s_dim, policy.a_dim, parts[-1].states
    interface = Interface("env", numbered("x", n), numbered("u", m), Actions.unbounded(m))

    def one_by_one(rows: np.ndarray) -> np.ndarray:
        return np.vstack([np.reshape(policy.predict(row[None]), m) for row in rows])

    teacher = teacher_from_object(one_by_one, interface, TeacherOptions())
    anchor = anchor_along(teacher, states, states.new_zeros(len(states), dtype=torch.long))
    anchor = anchor.holding_to(start) if anchor and start is not None else anchor
    imitation = Imitation(parts, interface.actions, np.ones(n + 1, bool), anchor)
    origin = imitation.zero() if start is None else start
    return np.array(imitation.solve(origin, SearchSettings(), Context.seeded(0)).numpy().matrix)
