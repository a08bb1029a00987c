"""What the RL Zoo saves around an agent's zip: its wrappers and its environment."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from distill.core.errors import blame, warn
from distill.core.files import read_text
from distill.teachers.teacher import View


class Surroundings(NamedTuple):
    folders: list[Path]  # where statistics may be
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


def read_surroundings(archive: Path) -> Surroundings:
    home = archive.parent
    # best_model.zip and checkpoints do not carry the subfolder's name.
    subfolders = [args.parent for args in sorted(home.glob("*-v[0-9]*/args.yml"))]
    folders = [home / archive.stem, *(subfolders if len(subfolders) == 1 else []), home]
    config, args = (_first(folders, name) for name in ("config.yml", "args.yml"))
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
    env = args.get("env")
    trained_on = env if isinstance(env, str) else None
    return Surroundings(folders, view, bool(normalize) and not rewards_only, trained_on)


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
