"""What a training run saves around an agent: its wrappers, its environment and its settings."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from distill.core.errors import blame, warn
from distill.core.files import read_text
from distill.teachers.normalization import FILE_NAMES
from distill.teachers.teacher import View


class Surroundings(NamedTuple):
    statistics: list[Path]  # where they may be, best first
    view: View
    normalized: bool
    trained_on: str | None


class _Loader(yaml.SafeLoader):
    """The Zoo writes Python tags. They are read as plain data, and never called."""


def _plain(loader: yaml.SafeLoader, tag: str, node: yaml.Node) -> Any:
    if isinstance(node, yaml.SequenceNode):
        items = loader.construct_sequence(node, deep=True)
        return dict(items[0]) if tag.endswith("OrderedDict") and items else items
    return loader.construct_mapping(node, deep=True) if isinstance(node, yaml.MappingNode) else tag


_Loader.add_multi_constructor("tag:yaml.org,2002:python/", _plain)


def _zoo_folders(archive: Path) -> list[Path]:
    home = archive.parent
    # best_model.zip and checkpoints do not carry the subfolder's name.
    subfolders = [args.parent for args in sorted(home.glob("*-v[0-9]*/args.yml"))]
    return [home / archive.stem, *(subfolders if len(subfolders) == 1 else []), home]


def trained_with(archive: Path) -> tuple[str | None, dict[str, Any]]:
    """The id of a Zoo agent's environment, and its options. Those of args.yml come first."""
    config, args = (_first(_zoo_folders(archive), name) for name in ("config.yml", "args.yml"))
    with blame(f"Cannot make sense of the env_kwargs beside {archive}"):
        kwargs = {**(config.get("env_kwargs") or {}), **(args.get("env_kwargs") or {})}
        json.dumps(kwargs)
    env = args.get("env")
    return env if isinstance(env, str) else None, kwargs


def configured(checkpoint: Path, keys: Sequence[str]) -> str | None:
    """The one name that Isaac Lab's params/agent.yaml gives under any of the dotted keys."""
    folders = [folder / "params" for folder in checkpoint.resolve().parents[:2]]
    settings = _first(folders, "agent.yaml") if keys else {}
    for key in keys:
        value: Any = settings
        with suppress(LookupError, TypeError):
            for part in key.split("."):
                value = value[int(part) if part.isdigit() else part]
            if len(names := {value} if isinstance(value, str) else set(value)) == 1:
                return str(names.pop())
    return None


def read_surroundings(archive: Path) -> Surroundings:
    folders = _zoo_folders(archive)
    config = _first(folders, "config.yml")
    with blame(f"Cannot make sense of the config.yml beside {archive}"):
        view = View(int(config.get("frame_stack") or 1))
        for name, options in _wrappers(config):
            if name.endswith(".TimeFeatureWrapper"):
                view = view._replace(time_feature=True, frozen_time=bool(options.get("test_mode")))
            elif name.endswith(".VecFrameStack"):
                view = view._replace(frames=int(options["n_stack"]))
            elif not name.endswith("Monitor"):
                warn(
                    f"{archive.name} was trained behind {name}, which is not applied here. If it "
                    "changes observations or actions, give a module:factory that applies it."
                )
    normalize = config.get("normalize")
    rewards_only = re.search(r"norm_obs['\"]?\s*[=:]\s*False", str(normalize))
    # CheckpointCallback saves PREFIX_vecnormalize_N_steps.pkl beside PREFIX_N_steps.zip.
    own = archive.with_name(re.sub(r"(\d+_steps)\.zip$", r"vecnormalize_\1.pkl", archive.name))
    files = [own] * (own != archive) + [folder / name for folder in folders for name in FILE_NAMES]
    return Surroundings(files, view, bool(normalize) and not rewards_only, trained_with(archive)[0])


def _first(folders: list[Path], name: str) -> dict[str, Any]:
    for path in (folder / name for folder in folders):
        if path.is_file():
            with blame(f"{path} is not valid YAML"):
                content = yaml.load(read_text(path), _Loader)
            return content if isinstance(content, dict) else {}
    return {}


def _wrappers(config: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    found = []
    for key in ("env_wrapper", "vec_env_wrapper"):
        value = config.get(key) or []
        for entry in value if isinstance(value, list) else [value]:
            named = entry if isinstance(entry, dict) else {entry: None}
            found += [(str(name), options or {}) for name, options in named.items()]
    return found
