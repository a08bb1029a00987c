"""Logged states, with their actions where the log has them, from any kind of file."""

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from distill.core.errors import DistillError, blame
from distill.core.files import require_file
from distill.core.kinds import NETWORKS, refuse_kinds
from distill.core.progress import note
from distill.core.schema import check_state_count
from distill.core.spaces import Interface, numbered
from distill.readers import containers
from distill.readers.columns import Choice, Log, in_words, log_of
from distill.readers.containers import natural
from distill.readers.spreadsheets import read_workbook
from distill.readers.states import parse_numbers
from distill.readers.tables import MAX_BYTES, MAX_COLUMNS, Table, read_table, real_array

Arrays = dict[str, np.ndarray]
_STATES = ("states", "state", "observations", "observation", "observation.state", "obs", "x")
_ACTIONS = ("actions", "action", "acts", "act", "u")
_NUMBERED = re.compile(r"([^0-9]*[0-9]+)/")


def read_log(path: Path, env: Interface | None, choice: Choice) -> Log:
    require_file(path, MAX_BYTES)
    with blame(f"{path} is truncated or corrupt"):
        content = _read(path)
    if isinstance(content, Table):
        log = log_of(content, env, choice)
    else:
        content = _first_of_each_chunk(content, path)
        named = None if _is_columns(content, path) else _by_name(content, path, choice)
        log = named or log_of(_as_table(content, path), env, choice)
    check_state_count(log.states.shape[1], path)
    return log


def log_of_arrays(data: Any, choice: Choice) -> Log:
    """From (states, actions) in memory. Where a teacher is asked, the actions may be None."""
    if not (isinstance(data, tuple | list) and len(data) == 2):
        raise DistillError(
            f"data should be a file, or a pair (states, actions); got a {type(data).__name__}."
        )
    if choice.actions:
        raise DistillError("--actions names the columns of a file, and arrays have no names.")
    arrays = {
        name: parse_numbers(values, f"data: {name}", flat=False)
        for name, values in zip(("states", "actions"), data, strict=True)
        if values is not None
    }
    shapes = [values.shape for values in arrays.values()]
    if len({shape[:1] for shape in shapes}) > 1:
        raise DistillError(
            "data needs a row of states and a row of actions for each sample; "
            f"got shapes {shapes[0]} and {shapes[1]}."
        )
    log = _by_name(arrays, Path("data"), choice._replace(features=None))
    if log is None:
        raise DistillError("data needs states, and either their actions or a --teacher to ask.")
    check_state_count(log.states.shape[1], "data")
    return log


def _read(path: Path) -> Table | Arrays:
    with path.open("rb") as file:
        head = file.read(16)
    refuse_kinds(path, NETWORKS)
    if head.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            workbook = "xl/workbook.xml" in archive.namelist()
        return read_workbook(path) if workbook else _unsplit(containers.read_npz(path, MAX_BYTES))
    if head.startswith(b"PAR1"):
        return containers.read_parquet(path, MAX_BYTES)
    if head.startswith((containers.HDF5_MAGIC, b"MATLAB 7.3")):
        with containers.open_hdf5(path) as file:
            arrays = containers.hdf5_arrays(file, MAX_BYTES, path, _may_be_logged)
        if head.startswith(b"MATLAB"):
            return _upright({name.replace("/", "."): values.T for name, values in arrays.items()})
        return _joined(arrays)
    if head.startswith(b"MATLAB"):
        return _upright(containers.read_mat(path, MAX_BYTES))
    if head.startswith(b"\xd0\xcf\x11\xe0"):
        raise DistillError(f"{path} is an old or encrypted Excel file. Save it as xlsx or CSV.")
    return read_table(path)


def _may_be_logged(name: str, dataset: Any) -> bool:
    """Images are passed over, unless they stand where the states should."""
    if re.search(r"(^|/)(infos?/|metadata/|#|next_obs)", name):
        return False
    return dataset.ndim in (1, 2) or name.rpartition("/")[2] in (*_STATES, *_ACTIONS)


def _unsplit(arrays: Arrays) -> Arrays:
    """The `imitation` library keeps each episode's last observation, and where episodes split."""
    if not {"obs", "acts", "indices"} <= arrays.keys():
        return arrays
    ends = np.append(arrays["indices"], len(arrays["acts"])).astype(int)
    return arrays | {"obs": np.delete(arrays["obs"], ends + np.arange(len(ends)), axis=0)}


def _joined(arrays: Arrays) -> Arrays:
    """One episode after another, each without a last state that has no action."""
    if {"observations_0", "actions_0"} <= arrays.keys() and arrays["observations_0"].ndim == 2:
        # d3rlpy 2 numbers each episode's arrays.
        arrays = {re.sub(r"^(\D+)_(\d+)$", r"\2/\1", key): values for key, values in arrays.items()}
    # An episode is a group with its own actions, or else one with a number.
    groups = {key.rpartition("/")[0] for key in arrays if key.rpartition("/")[2] in _ACTIONS}
    groups = groups or {match[1] for key in arrays if (match := _NUMBERED.match(key))}
    episodes: dict[str, Arrays] = {}
    for key in sorted(arrays, key=natural):
        parents = (key[:at] for at, letter in enumerate(key) if letter == "/")
        if group := next((parent for parent in parents if parent in groups), None):
            episodes.setdefault(group, {})[key[len(group) + 1 :]] = arrays[key]
    parts: dict[str, list[np.ndarray]] = {}
    for episode in episodes.values():
        steps = len(episode[found]) if (found := _find(episode, _ACTIONS)) else -1
        for name, values in episode.items():
            parts.setdefault(name, []).append(values[: -1 if len(values) == steps + 1 else None])
    joined = {name: np.concatenate(values) for name, values in parts.items()}
    if any(name.startswith("obs") for name in joined):
        joined.pop("states", None)  # the simulator's own, which the policy did not see
    return joined or {key: arrays[key] for key in sorted(arrays, key=natural)}


def _upright(variables: dict[str, Any]) -> Arrays:
    """MATLAB's signals run along rows as often as down columns. Time is the longer axis.

    Simulink keeps a logged signal's numbers under `signals.values`.
    """
    return {
        name.removesuffix(".signals.values"): values.T if values.shape[1] > len(values) else values
        for name, values in variables.items()
        if isinstance(values, np.ndarray) and values.dtype.kind in "biuf" and values.ndim == 2
    }


def _find(arrays: Arrays, names: Sequence[str]) -> str | None:
    """The first array with one of these names, or else the only one in a struct or a group."""
    wanted = [name.lower() for name in names]
    inside = [key for key in arrays if re.sub(r"^\w+[./]", "", key).lower() in wanted]
    fallback = inside[0] if len(inside) == 1 else None
    return next((key for key in arrays if key.lower() in wanted), fallback)


def _by_name(arrays: Arrays, path: Path, choice: Choice) -> Log | None:
    """Where one array holds the states and one the actions, and no other columns are asked for."""
    state_key, action_key = _find(arrays, _STATES), _find(arrays, choice.actions or _ACTIONS)
    if state_key is None or (action_key is None and choice.labelled):
        return None
    others = {_find(arrays, (name,)) for name in choice.features or ()} - {None}
    if others or len(choice.actions or ()) > 1:
        return None
    if (
        action_key
        and not choice.labelled
        and abs(len(arrays[state_key]) - len(arrays[action_key])) > 1
    ):
        action_key = None  # a teacher is asked, and these would only have checked it
    states = real_array(_columns(arrays[state_key]), f"{path}: {state_key}")
    actions = (
        real_array(_columns(arrays[action_key]), f"{path}: {action_key}") if action_key else None
    )
    if actions is not None and len(states) == len(actions) + 1:
        note(f"{path.name}: the last state has no action, and is left out.")
        states = states[:-1]
    if actions is not None and len(states) != len(actions):
        raise DistillError(f"{path} has {len(states):,} states but {len(actions):,} actions.")
    unused = [key for key in arrays if key not in (state_key, action_key)]
    taken = {"states": [state_key], "actions": [action_key] if action_key else [], "unused": unused}
    note(f"{path.name}: {in_words(taken)}.")
    n, m = states.shape[1], 0 if actions is None else actions.shape[1]
    return Log(path, states, actions, numbered("x", n), numbered("u", m), ("",) * (n + m), taken)


def _first_of_each_chunk(arrays: Arrays, path: Path) -> Arrays:
    """A row may hold the actions of the next steps too, as LeRobot's do."""
    key, states = _find(arrays, _ACTIONS), _find(arrays, _STATES)
    if key is None or arrays[key].ndim != 3 or (states and arrays[states].ndim > 2):
        return arrays
    note(f"{path.name}: taking the first of the {arrays[key].shape[1]} actions in each row.")
    return arrays | {key: arrays[key][:, 0]}


def _is_columns(arrays: Arrays, path: Path) -> bool:
    """Outside an NPZ file, a lone column `x` or `state` is one signal among others."""
    key = _find(arrays, _STATES)
    return (
        path.suffix.lower() != ".npz"
        and key is not None
        and _columns(arrays[key]).shape[1:] == (1,)
    )


def _columns(values: np.ndarray) -> np.ndarray:
    return values.reshape(-1, 1) if values.ndim < 2 else values


def _as_table(arrays: Arrays, path: Path) -> Table:
    """The arrays as long as the log, side by side, as NAME or as NAME_0, NAME_1 and so on."""
    signals = {
        name: _columns(values)
        for name, values in arrays.items()
        if values.dtype.kind in "biuf" and values.ndim <= 2 and len(_columns(values)) > 1
    }
    if not signals:
        raise DistillError(f"{path} holds no columns of numbers.")
    rows = max(map(len, signals.values()))
    # Much shorter arrays are parameters. Others are signals that do not line up.
    if odd := [f"{k} has {len(v):,}" for k, v in signals.items() if rows != len(v) > rows / 2]:
        raise DistillError(
            f"{path}: the longest array has {rows:,} rows, but {', '.join(odd[:5])}."
        )
    signals = {name: values for name, values in signals.items() if len(values) == rows}
    titles = [
        title
        for name, values in signals.items()
        for title in ([name] if values.shape[1] == 1 else numbered(f"{name}_", values.shape[1]))
    ]
    if len(titles) > MAX_COLUMNS:
        raise DistillError(f"{path} has {len(titles):,} columns; the limit is {MAX_COLUMNS:,}.")
    values = np.hstack(list(signals.values()), dtype=float)
    bad = ~np.isfinite(values)
    faults = {
        int(index): f"{titles[index]} holds NaN or inf, first in row {bad[:, index].argmax() + 1}."
        for index in np.flatnonzero(bad.any(0))
    }
    return Table(path, titles, values, faults)
