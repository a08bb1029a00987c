"""What a training run saves around an agent: its wrappers, its environment and its settings."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from distill.core.errors import blame
from distill.core.files import read_text, require_file
from distill.readers.containers import read_npz
from distill.teachers.checkpoints import MAX_BYTES, Leaves, leaves, load_checkpoint
from distill.teachers.normalization import FILE_NAMES
from distill.teachers.teacher import SavedReturns, View


class Surroundings(NamedTuple):
    statistics: list[Path]  # where they may be, best first
    view: View
    normalized: bool
    trained_on: str | None
    other_wrappers: list[str]  # which are not applied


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


def read_settings(candidates: list[Path]) -> Leaves:
    """The first of those YAML, JSON or pickle files that exists."""
    for path in filter(Path.is_file, candidates):
        with blame(f"Cannot read the settings in {path}"):
            if path.suffix == ".pkl":
                require_file(path, MAX_BYTES)
                return leaves(load_checkpoint(path))
            text = read_text(path)
            return leaves(json.loads(text) if path.suffix == ".json" else yaml.load(text, _Loader))
    return {}


def evaluated_returns(teacher: Path, steps: int | None = None) -> SavedReturns | None:
    """From EvalCallback's file beside it: the last evaluation, or that nearest to its `steps`."""
    path = teacher.with_name("evaluations.npz")
    if not path.is_file():
        return None
    require_file(path, MAX_BYTES)
    with blame(f"Cannot read the returns in {path}"):
        saved = read_npz(path, MAX_BYTES)
        if "results" not in saved or not saved["results"].size:
            return None
        when = saved.get("timesteps")
        index = -1 if not steps or when is None else np.abs(when - steps).argmin()
        return SavedReturns(np.array(saved["results"][index], float, ndmin=1), path.name)


def read_surroundings(archive: Path) -> Surroundings:
    folders = _zoo_folders(archive)
    config = _first(folders, "config.yml")
    with blame(f"Cannot make sense of the config.yml beside {archive}"):
        view, others = View(int(config.get("frame_stack") or 1)), []
        for name, options in _wrappers(config):
            if name.endswith(".TimeFeatureWrapper"):
                view = view._replace(time_feature=True, frozen_time=bool(options.get("test_mode")))
            elif name.endswith(".VecFrameStack"):
                view = view._replace(frames=int(options["n_stack"]))
            elif not name.endswith("Monitor"):
                others.append(name)
    normalize = config.get("normalize")
    rewards_only = re.search(r"norm_obs['\"]?\s*[=:]\s*False", str(normalize))
    # CheckpointCallback saves PREFIX_vecnormalize_N_steps.pkl beside PREFIX_N_steps.zip.
    own = archive.with_name(re.sub(r"(\d+_steps)\.zip$", r"vecnormalize_\1.pkl", archive.name))
    files = [own] * (own != archive) + [folder / name for folder in folders for name in FILE_NAMES]
    normalized = bool(normalize) and not rewards_only
    return Surroundings(files, view, normalized, trained_with(archive)[0], others)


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
