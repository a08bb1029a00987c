"""Logged states, with their actions where the log has them, from CSV, NPY and NPZ files."""

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from distill.core.errors import DistillError, blame, suggest
from distill.core.files import MIB, require_file
from distill.core.progress import note
from distill.core.schema import check_state_count
from distill.core.spaces import Interface, numbered
from distill.readers.tables import MAX_BYTES, Table, read_table, real_array

_UNIT = r"(\s*[(\[].*)?"
_ACTION = re.compile(r"(u|act|actions?|control|command|cmd)[ _]?\d*" + _UNIT, re.I)
_BOOKKEEPING = re.compile(
    r"(|t|time|timestamp|date|datetime|index|step|episode|reward|done|terminated|truncated)"
    + _UNIT,
    re.I,
)


class Log(NamedTuple):
    states: np.ndarray  # [N, n]
    actions: np.ndarray | None  # [N, m], or the choices as [N, 1]
    state_names: tuple[str, ...]
    action_names: tuple[str, ...]


def read_log(
    path: Path, env: Interface | None, actions: Sequence[str] | None, labelled: bool
) -> Log:
    """`actions` names the action columns. A log that is not `labelled` may do without any."""
    if path.suffix.lower() == ".npz":
        log = _from_archive(path, labelled)
    else:
        log = _from_table(read_table(path), env, actions, labelled)
    check_state_count(log.states.shape[1], path)
    return log


def _from_archive(path: Path, labelled: bool) -> Log:
    require_file(path, MAX_BYTES)
    with blame(f"{path} is not a readable NPZ file of numbers"):
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise DistillError(
                    f"{path} unpacks to more than the limit of {MAX_BYTES // MIB:,} MiB."
                )
        with np.load(path, allow_pickle=False) as saved:

            def array(*names: str) -> np.ndarray:
                key = next((key for key in saved if key.lower() in names), None)
                if key is None:
                    raise DistillError(
                        f"{path} has no array {names[0]!r}; it has {', '.join(saved)}."
                    )
                values = saved[key]
                return real_array(values[:, None] if values.ndim == 1 else values, f"{path}: {key}")

            states = array("states", "state", "observations", "obs", "x")
            actions = array("actions", "action", "acts", "u") if labelled else None
    if actions is not None and len(actions) != len(states):
        raise DistillError(f"{path} has {len(states):,} states but {len(actions):,} actions.")
    count = 0 if actions is None else actions.shape[1]
    return Log(states, actions, numbered("x", states.shape[1]), numbered("u", count))


def _from_table(
    table: Table, env: Interface | None, named: Sequence[str] | None, labelled: bool
) -> Log:
    width = table.values.shape[1]
    titles = table.header or [str(number) for number in range(1, width + 1)]
    table = table._replace(header=titles) if named else table
    numeric = np.flatnonzero(~np.isnan(table.values).all(0)).tolist()
    usable = [i for i in range(width) if not _BOOKKEEPING.fullmatch(titles[i])]
    usable = [i for i in usable if i in numeric or i not in table.faults]  # not those of remarks
    states = _all_found(table, env.state_names) if env else None
    actions = _action_columns(
        table, titles, [i for i in usable if i not in (states or ())], env, named, labelled
    )
    states = states or [index for index in usable if index not in actions]
    if not states:
        raise DistillError(f"{table.source} has no columns left for states, after the actions.")
    unused = [titles[i] for i in range(width) if i not in states + actions and titles[i]]
    listed = [", ".join(titles[i] for i in group[:20]) for group in (states, actions)]
    note(
        f"{table.source.name}: states are columns {listed[0]}"
        + f"; actions are {listed[1]}" * labelled
        + f"; not used: {', '.join(unused[:20])}" * bool(unused)
        + "."
    )
    if labelled:
        table = table.without_rows_lacking(actions)  # an episode's last state has no action
    names = [
        numbered(prefix, len(group))
        if titles[group[0]].isdigit()
        else tuple(titles[i] for i in group)
        for prefix, group in (("x", states), ("u", actions))
        if group
    ]
    if len(set(names[0])) < len(states):
        raise DistillError(f"{table.source} has more than one column with the same name.")
    return Log(
        table.columns(states),
        table.columns(actions) if labelled else None,
        names[0],
        names[-1] if actions else (),
    )


def _all_found(table: Table, names: Sequence[str]) -> list[int] | None:
    found = [index for name in names if (index := table.find(name)) is not None]
    return found if len(found) == len(names) else None


def _action_columns(
    table: Table,
    titles: list[str],
    candidates: list[int],
    env: Interface | None,
    named: Sequence[str] | None,
    labelled: bool,
) -> list[int]:
    """Those named; else the environment's; else those that look like actions; else the last."""
    if named:
        for name in named:
            if table.find(name) is None:
                hint = suggest(name, titles) or f" Its columns are {', '.join(titles[:20])}."
                raise DistillError(f"--actions: {table.source} has no column {name!r}.{hint}")
        return _all_found(table, named) or []
    known = _all_found(table, env.action_names) if env else None
    if found := known or [index for index in candidates if _ACTION.fullmatch(titles[index])]:
        return found
    count = 1 if env is None or env.actions.discrete else env.actions.size
    return candidates[-count:] if labelled else []
