"""From what a user typed as ENV, or a controller stored, to a plant or a Gymnasium recipe."""

import json
import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym

from distill.core import bundled
from distill.core.errors import DistillError
from distill.core.files import PathLike, protect, read_text
from distill.core.progress import note
from distill.core.spaces import Interface
from distill.laws.controller import Controller
from distill.plants.file import builtin_plant, load_plant, parse_plant
from distill.plants.plant import Plant
from distill.plants.schema import SteppingName
from distill.sim.gym.source import GymSource, describe

EnvLike = PathLike | Callable[..., Any] | gym.Env
Source = Plant | GymSource


def resolve_env(env: EnvLike, kwargs: dict[str, Any] | None = None) -> Source:
    """Try a plant file, a built-in plant, a Gymnasium id and `module:factory`, in that order."""
    if isinstance(env, gym.Env) and kwargs:
        raise DistillError("--env-kwargs cannot change an environment that has been made.")
    if isinstance(env, gym.Env) or callable(env):
        return GymSource(env, kwargs or {})
    if not isinstance(env, str | os.PathLike):
        raise DistillError(
            "env should be a name, a path, one gymnasium.Env or a function that makes one; "
            f"got a {type(env).__name__}." + " Give arrays as data=." * hasattr(env, "shape")
        )
    text = os.fspath(env)
    name = bundled.builtin_name(text.removeprefix("distill/").removesuffix("-v0"))
    # CartPole-v0 is Gymnasium's; only our own namespace may carry a version.
    name = name if text.startswith("distill/") or not text.endswith("-v0") else None
    if text.lower().endswith(".toml") or (not name and os.path.isfile(text)):  # noqa: PTH113
        plant = load_plant(Path(text))
    elif name:
        plant = builtin_plant(name)
    else:
        protect_module(text)
        return GymSource(text, kwargs or {})
    if kwargs:
        raise DistillError("--env-kwargs is for Gymnasium environments; edit the plant's file.")
    return plant


def protect_module(env: object) -> None:
    """The source of `module:factory` in the working folder is an input."""
    module, colon, _ = str(env).partition(":")
    if colon and module.replace(".", "_").isidentifier():
        protect(Path(*module.split(".")).with_suffix(".py"))


def interface_of(source: Source) -> Interface:
    if isinstance(source, Plant):
        return source.interface
    with closing(source.make()) as env:
        return describe(env, source)


def is_builtin(source: Source) -> bool:
    return (
        isinstance(source, Plant)
        and source.name in bundled.plant_names()
        and source.text == builtin_plant(source.name).text
    )


def env_record(source: Source) -> dict[str, Any]:
    """What a controller file keeps of its environment."""
    if is_builtin(source):
        return {"kind": "builtin", "name": source.name}
    if isinstance(source, Plant):
        record = {"kind": "plant", "name": source.name, "toml": source.text, "path": source.path}
        return record | {"stepping": "continuous" if source.continuous else "euler"}
    try:
        kwargs = json.loads(json.dumps(source.kwargs, allow_nan=False))
    except (TypeError, ValueError):
        kwargs = None
    if not isinstance(source.target, str) or kwargs is None:
        return {"kind": "python", "name": source.name}
    return {"kind": "gymnasium", "name": source.name, "kwargs": kwargs}


def source_for(
    controller: Controller, env: EnvLike | None, kwargs: dict[str, Any] | None, trust: bool
) -> Source:
    """The environment to use a controller on: the one given, or else the one it stored."""
    record = controller.env
    same = env is None or (record.get("kind") == "gymnasium" and record.get("name") == env)
    if env is None:
        source = _restore(record | ({"kwargs": kwargs} if kwargs else {}), trust)
    else:
        source = resolve_env(env, kwargs or (record.get("kwargs") if same else None))
    # On its own environment, a law that does not say "raw" reads what the wrappers give.
    if isinstance(source, GymSource) and (same or record.get("kind") == "python"):
        return replace(source, raw=record.get("observations") == "raw")
    return source


def names_a_plant(controller: Controller, env: EnvLike | None) -> bool:
    """Whether `source_for` would give one, without making anything that the controller stored."""
    if env is None:
        return controller.env.get("kind") in ("builtin", "plant")
    return isinstance(resolve_env(env), Plant)


def plant_for(controller: Controller) -> Plant | None:
    """The one that it stored, if any."""
    source = _restore(controller.env, trust=False) if names_a_plant(controller, None) else None
    return source if isinstance(source, Plant) else None


def need_plant(source: Source, purpose: str) -> Plant:
    if not isinstance(source, Plant):
        raise DistillError(
            f"{purpose} needs a plant, with equations and a safe box; {source.name} is a Gymnasium "
            "environment. See docs/plants.md to write one."
        )
    return source


def _restore(record: dict[str, Any], trust: bool) -> Source:
    """The inverse of `env_record`. It imports nothing that the file names, unless trusted."""
    kind, name = record.get("kind"), str(record.get("name"))
    if kind == "builtin" and name in bundled.plant_names():
        return builtin_plant(name)
    if kind == "plant" and isinstance(record.get("toml"), str):
        return _stored_plant(record, name)
    if kind == "gymnasium" and isinstance(kwargs := record.get("kwargs", {}), dict):
        source = GymSource(name, kwargs)
        if source.runs_code and not trust:
            raise DistillError(
                f"The controller's environment {name!r} would import and run Python code. "
                "Name it again with --env, or pass --trust."
            )
        return source
    raise DistillError("The controller does not say how to make its environment. Give --env.")


def _stored_plant(record: dict[str, Any], name: str) -> Plant:
    """Its file as it stands. The stored copy serves where that is unchanged, or gone."""
    path = record["path"] if isinstance(record.get("path"), str) else None
    if path is not None:
        protect(Path(path))
        if os.path.lexists(path) and read_text(Path(path)) != record["toml"]:
            note(f"{path} has changed since this controller was fitted. It is used as it is now.")
            return load_plant(Path(path))
    # A record with no stepping is from a release in which dt alone meant Euler steps.
    stepping: SteppingName = "continuous" if record.get("stepping") == "continuous" else "euler"
    plant = parse_plant(
        record["toml"], name, "The plant stored in the controller", stepping, stored=True
    )
    return replace(plant, path=path)
