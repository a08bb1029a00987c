"""configs.json: settings per environment, the bundled file overlaid by the user's."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from distill.core import bundled
from distill.core.errors import DistillError, suggest, warn
from distill.core.files import PathLike, read_json
from distill.core.progress import note
from distill.core.schema import validate
from distill.core.settings import FitSettings, TrainSettings

_BOX_KEYS = ("specification", "slice_spec", "var_map", "spec_lens")


class _Entry(TrainSettings):
    model_path: str | None = None
    fit: FitSettings | None = None
    initial_conditions: Any = None


@dataclass(frozen=True)
class Config:
    """One environment's entry. `train` and `fit` hold only the keys that a file gave."""

    train: dict[str, Any] = field(default_factory=dict)
    fit: dict[str, Any] = field(default_factory=dict)
    model_path: Path | None = None
    starts: Any = None  # the `initial_conditions` of VRL and Synthify, only to compare


def load_config(
    env_name: str,
    path: PathLike | None,
    use_bundled: bool = True,
    initial: np.ndarray | None = None,
) -> Config:
    """`initial` [2, n] is the plant's own box of starts."""
    base = (_read_entry(bundled.CONFIGS, env_name) if use_bundled else None) or Config()
    if path is None:
        return base
    if (own := _read_entry(Path(path), env_name)) is None:
        hint = suggest(env_name, read_json(Path(path)))
        raise DistillError(f"--config: {path} has no entry for {env_name}.{hint}")
    if own.starts is not None and not _same_box(own.starts, initial):
        warn(
            f"{path}: initial_conditions are not used, and differ from the starts of "
            f"{env_name}. To change those, edit a copy of its plant file."
        )
    return Config(base.train | own.train, base.fit | own.fit, own.model_path or base.model_path)


def has_entry(path: Path, env_name: str) -> bool:
    return path.is_file() and _read_entry(path, env_name) is not None


def _same_box(starts: Any, initial: np.ndarray | None) -> bool:
    """`starts` should hold [low, high] for each state."""
    try:
        box = np.array(starts, float)
    except (TypeError, ValueError):
        return False
    return (
        initial is not None and box.shape == initial.T.shape and np.allclose(box, initial.T, atol=0)
    )


def _read_entry(path: Path, env_name: str) -> Config | None:
    entries = read_json(path)
    if not isinstance(entries, dict):
        raise DistillError(f"{path} should hold an object with one entry per environment.")
    for key, value in entries.items():
        if not isinstance(value, dict):
            raise DistillError(
                f"{path}: {key}: should be an environment's entry, "
                f'as in {{"{env_name}": {{"{key}": ...}}}}.'
            )
    key = next((k for k in entries if env_name in (k, bundled.builtin_name(k))), None)
    if key is None:
        return None
    keys = {name: value for name, value in entries[key].items() if name not in _BOX_KEYS}
    entry = validate(_Entry, keys, f"{path}: {key}")
    if ignored := [name for name in _BOX_KEYS if name in entries[key]]:
        note(f"{path}: {', '.join(ignored)} not read; the plant's own boxes are used.")
    train = entry.model_dump(
        exclude_unset=True, exclude={"model_path", "fit", "initial_conditions"}
    )
    fit = entry.fit.model_dump(exclude_unset=True) if entry.fit else {}
    model = path.parent / entry.model_path.replace("\\", "/") if entry.model_path else None
    return Config(train, fit, model, entry.initial_conditions)
