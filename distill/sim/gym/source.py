"""Making Gymnasium environments, and reading their spaces. Needs no torch."""

import importlib.util
import json
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator, parse_env_id

from distill.core import bundled
from distill.core.errors import DistillError, blame, first_line, missing_extra, suggest, warn
from distill.core.schema import check_state_count
from distill.core.spaces import Actions, Interface, numbered
from distill.sim.gym.titles import titles_of
from distill.sim.gym.wrappers import (
    borrowed,
    for_measuring,
    normalisation_of,
    pace_of,
)

DEFAULT_HORIZON = 1000  # for an environment with no time limit of its own
# Options that change the number of observations of Gymnasium's MuJoCo tasks.
_SIZE_OPTIONS: list[dict[str, Any]] = [
    {},
    {"use_contact_forces": True},
    {"exclude_current_positions_from_observation": False},
]


@dataclass(frozen=True)
class GymSource:
    """A recipe for one environment: an id, `module:Name-v0`, `module:factory` or a callable.

    Or the environment itself, which then runs one episode at a time.
    """

    target: str | Callable[..., gym.Env] | gym.Env
    kwargs: dict[str, Any] = field(default_factory=dict)
    registration: EnvSpec | None = None
    title: str | None = None  # of a function's environment, once one has been made
    raw: bool = True  # whether NormalizeObservation is taken off, and left to the teacher
    # Whether the calling program has its code or its objects, and so may watch or change them.
    scripted: bool = field(init=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "scripted", self._is_in_the_callers_hands())

    @property
    def name(self) -> str:
        if isinstance(self.target, str):
            return self.target
        if isinstance(self.target, gym.Env):
            return self.title or type(self.target.unwrapped).__name__
        return self.title or getattr(self.target, "__name__", "environment")

    @property
    def runs_code(self) -> bool:
        return ":" in self.name

    def _is_in_the_callers_hands(self) -> bool:
        if not isinstance(self.target, str):
            return True
        spec = gym.registry.get(self.target)
        try:
            json.dumps([self.kwargs, spec and spec.kwargs])
        except (TypeError, ValueError):
            return True
        if spec is not None:
            return not str(spec.entry_point).startswith("gymnasium.")
        return self.target.rpartition(":")[0] in sys.modules

    def portable(self) -> "GymSource":
        """The same for another process, which has not run the script that registered this id."""
        spec = gym.registry.get(self.target) if isinstance(self.target, str) else None
        if spec is not None and str(spec.entry_point).startswith("__main__:"):
            with blame(f"Cannot make the environment {self.name}"):
                creator: Any = load_env_creator(str(spec.entry_point))
            spec = replace(spec, entry_point=creator)
        return replace(self, registration=spec)

    def make(self) -> gym.Env:
        with warnings.catch_warnings(), blame(f"Cannot make the environment {self.name}"):
            # Older versions are chosen on purpose, to match a teacher.
            warnings.filterwarnings("ignore", message=".*out of date")
            env = self._make()
        if not isinstance(env, gym.Env):
            raise DistillError(f"{self.name} gave a {type(env).__name__}, not a gymnasium.Env.")
        return for_measuring(env, self.raw)

    def _make(self) -> Any:
        if isinstance(self.target, gym.Env):
            return borrowed(self.target)
        if callable(self.target):
            return self.target(**self.kwargs)
        module_name, _, name = self.target.rpartition(":")
        if module_name:
            module = _import_from_working_folder(module_name)
            if callable(factory := getattr(module, name, None)):
                return factory(**self.kwargs)
        try:
            with _without_mujoco_deprecations(name):
                options = {"disable_env_checker": True, **self.kwargs}
                return gym.make(self.registration or name, **options)
        except gym.error.DependencyNotInstalled as error:
            for extra in ("mujoco", "box2d"):
                if extra in str(error).lower():
                    raise missing_extra(extra, name) from error
            raise
        except (gym.error.UnregisteredEnv, gym.error.DeprecatedEnv, ImportError) as error:
            raise DistillError(_unknown(self.target, name, error)) from error


@contextmanager
def _without_mujoco_deprecations(env_id: str) -> Iterator[None]:
    """MuJoCo prints them for each copy of Gymnasium's own models, and logs them to a file too."""
    entry_point = getattr(gym.registry.get(env_id), "entry_point", "")
    if "envs.mujoco" not in str(entry_point) or not importlib.util.find_spec("mujoco"):
        yield
        return
    mujoco = importlib.import_module("mujoco")
    previous = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda text: None if "deprecated" in text else warn(text))
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(previous)


def _import_from_working_folder(name: str) -> Any:
    """An installed command does not have the working folder on its path; users expect it to."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


def other_versions(env_id: str) -> list[str]:
    """The other registered versions of a task that can still be made, oldest first."""
    if not re.fullmatch(r"[\w/.-]+-v\d+", env_id):
        return []
    task = parse_env_id(env_id)[:2]
    specs = [
        spec
        for spec in gym.registry.values()
        if (spec.namespace, spec.name) == task and spec.id != env_id
        # Retired ids stay registered, with a function that only raises.
        if isinstance(spec.entry_point, str)
    ]
    return [spec.id for spec in sorted(specs, key=lambda spec: spec.version or 0)]


def versions_with(env_id: str, states: int) -> str | None:
    """A version of the task, with its options, that gives `states` observations."""
    for options in _SIZE_OPTIONS:
        for candidate in [env_id] * (env_id in gym.registry) + other_versions(env_id):
            try:
                with (source := GymSource(candidate, options)).make() as env:
                    if describe(env, source).states == states:
                        flag = f" --env-kwargs '{json.dumps(options)}'" if options else ""
                        return candidate + flag
            except DistillError:
                continue
    return None


def _unknown(target: str, name: str, error: Exception) -> str:
    if versions := other_versions(name):
        return f"{name} is not available in this Gymnasium. Try {' or '.join(versions)}."
    if isinstance(error, ImportError):
        return f"Cannot make the environment {target}: {first_line(error)}"
    hint = suggest(name, [*gym.registry, *bundled.plant_names(), *map(str, Path().glob("*.toml"))])
    return (
        f"{target!r} is no plant file, built-in plant, Gymnasium id or module:factory."
        f"{hint or ' `distill envs` lists the built-in plants.'}"
    )


def describe(env: gym.Env, source: GymSource) -> Interface:
    """It is named by its spec, or without one by its source."""
    seen, taken = env.observation_space, env.action_space
    name = spec.id if (spec := env.unwrapped.spec) else source.name
    if not isinstance(seen, gym.spaces.Box):
        raise DistillError(
            f"{name} has {type(seen).__name__} observations; a linear law needs a Box of numbers. "
            "Wrap it in gymnasium.wrappers.FlattenObservation, and give the teacher as a function "
            "of that flat vector. docs/teachers.md has an example."
        )
    if len(seen.shape) > 2 or (len(seen.shape) == 2 and seen.dtype == np.uint8):
        raise DistillError(
            f"{name} observes images {seen.shape}; a linear law needs a state vector."
        )
    states = int(np.prod(seen.shape))
    check_state_count(states, name)
    if isinstance(taken, gym.spaces.Discrete):
        actions = Actions.choices(int(taken.n), int(taken.start))
    elif isinstance(taken, gym.spaces.Box):
        actions = Actions.box(taken.low, taken.high)
    else:
        raise DistillError(f"{name} has {type(taken).__name__} actions; Box or Discrete is needed.")
    periods = (getattr(env.unwrapped, key, None) for key in ("dt", "tau"))
    names = numbered("x", states), numbered("choice" if actions.discrete else "u", actions.size)
    with blame(f"{name} failed in its first step"):
        repeats, horizon = pace_of(env)
    return Interface(
        name,
        *names,
        actions,
        next((repeats * float(dt) for dt in periods if isinstance(dt, float) and dt > 0), None),
        horizon or DEFAULT_HORIZON,
        titles_of(env, *names),
        normalisation_of(env),
        from_registry=name == source.target
        and str(spec and spec.entry_point).startswith("gymnasium."),
    )
