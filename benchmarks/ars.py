"""sb3-contrib's ARS with a linear policy, as the from-scratch baseline of the return table."""

from typing import Any

import numpy as np
import torch
from sb3_contrib.ars import ARS, LinearPolicy
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

# The RL Zoo's settings (hyperparams/ars.yml at commit 0103d98). Keys left out are ARS's defaults.
ZOO: dict[str, dict[str, Any]] = {
    "Hopper-v4": {
        "learning_rate": 0.01,
        "delta_std": 0.025,
        "n_delta": 8,
        "n_top": 4,
        "alive_bonus_offset": -1,
    },
    "HalfCheetah-v4": {"learning_rate": 0.02, "delta_std": 0.03, "n_delta": 32, "n_top": 4},
    "Walker2d-v4": {
        "learning_rate": 0.03,
        "delta_std": 0.025,
        "n_delta": 40,
        "n_top": 30,
        "alive_bonus_offset": -1,
    },
    "Ant-v4": {
        "learning_rate": 0.015,
        "delta_std": 0.025,
        "n_delta": 60,
        "n_top": 20,
        "alive_bonus_offset": -1,
    },
    "Swimmer-v4": {"learning_rate": 0.02, "delta_std": 0.01, "n_delta": 1, "n_top": 1},
    "LunarLanderContinuous-v3": {},
    "MountainCarContinuous-v0": {"n_delta": 16},
}
NOT_NORMALISED = {"Swimmer-v4"}


class QuickPolicy(LinearPolicy):
    def predict(self, observation, **_):
        """The same actions as the inherited method, without its slow checks."""
        actions = torch.from_numpy(observation).float() @ self.action_net[0].weight.detach().T
        return actions.numpy().clip(self.action_space.low, self.action_space.high), None


def train_ars(env_id: str, seed: int, budget: int) -> tuple[np.ndarray, int]:
    """Return the coefficient matrix [m, n + 1] on raw observations, and the steps taken."""
    normalise = env_id not in NOT_NORMALISED
    env = VecNormalize(make_vec_env(env_id, seed=seed), norm_obs=normalise, norm_reward=False)
    model = ARS(QuickPolicy, env, seed=seed, device="cpu", **ZOO[env_id]).learn(budget)
    weights = model.policy.action_net[0].weight.detach().double().numpy()
    bias = np.zeros(len(weights))
    if normalise:
        weights = weights / np.sqrt(env.obs_rms.var + env.epsilon)
        bias = -weights @ env.obs_rms.mean
    return np.column_stack([weights, bias]), model.num_timesteps
