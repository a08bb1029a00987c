"""Small Gymnasium environments, importable as `tests.toy_envs:NAME` by workers too."""

import os
from time import sleep

import gymnasium as gym
import numpy as np


class Point(gym.Env):
    """A point on a plane, paid for being near the origin. Its action bounds are uneven."""

    pull = 0.1

    def __init__(self, steps=20, size=3, pause=0.0, nan_at=None, crash=False, discrete=False):
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,), np.float32)
        self.action_space = gym.spaces.Box(np.float32([0, -1]), np.float32([5, 3]))
        if discrete:
            self.action_space = gym.spaces.Discrete(3)
        self.steps, self.pause, self.nan_at, self.crash = steps, pause, nan_at, crash

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.t = self.np_random.uniform(-1, 1, self.observation_space.shape), 0
        return self.x.astype(np.float32), {}

    def allows(self, action):
        """As `contains`, which would take most of a step's time."""
        space = self.action_space
        if isinstance(space, gym.spaces.Discrete):
            return type(action) is int and 0 <= action < space.n
        entries = zip(space.low.tolist(), action.tolist(), space.high.tolist(), strict=True)
        return action.dtype == space.dtype and all(low <= u <= high for low, u, high in entries)

    def step(self, action):
        assert self.allows(action)
        if self.crash:
            os._exit(1)
        if self.pause:
            sleep(self.pause)
        self.t += 1
        u, v = (action, action) if type(action) is int else action.tolist()
        x, y = self.x[:2].tolist()
        self.x[0] = x = np.nan if self.t == self.nan_at else x + self.pull * (u - 2.5)
        self.x[1] = y = y + self.pull * (v - 1)
        return self.x.astype(np.float32), -(x * x + y * y), False, self.t >= self.steps, {}


def point(**options):
    return gym.wrappers.TimeLimit(Point(**options), options.get("steps", 20))


def with_spaces(observation_space, action_space=None):
    env = Point()
    env.observation_space, env.action_space = observation_space, action_space or env.action_space
    return env


class Slow(gym.Wrapper):
    """Slow enough, to make and to step, that a few episodes of 2,000 steps are worth a worker."""

    def __init__(self, env):
        super().__init__(env)
        sleep(0.06)

    def step(self, action):
        sleep(0.001)
        return super().step(action)


def slow(name=None):
    return Slow(gym.make(name) if name else point())


class Ledge(gym.Env):
    """An unstable point that earns 1 for each step within ±2, and a `prize` beyond 0.05."""

    observation_space = action_space = gym.spaces.Box(-3, 3, (1,))

    def __init__(self, prize=0):
        self.prize = prize

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = np.float32(self.np_random.uniform(-1, 1, 1))
        return self.x, {}

    def step(self, action):
        self.x = 1.2 * self.x + action
        return self.x, 1 + self.prize * (self.x[0] > 0.05), bool(abs(self.x[0]) > 2), False, {}


class Reaching(Ledge):
    """It ends after three steps, and tells of success only within 0.3 of the origin."""

    def step(self, action):
        self.x, self.t = self.x + action, getattr(self, "t", 0) % 3 + 1
        return self.x, 1.0, False, self.t == 3, {"is_success": True} if abs(self.x[0]) < 0.3 else {}
