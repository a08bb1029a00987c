"""Which columns of a log's table are its states, and which its actions."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from distill.core.errors import DistillError, suggest
from distill.core.progress import note
from distill.core.spaces import Interface, numbered
from distill.readers.tables import Table

_UNIT = r"(\s*[(\[].*)?"
_ACTION = re.compile(r"(u|act|actions?|control|command|cmd)[ _.]?\d*" + _UNIT, re.I)
# The row's place, its outcome, or the observation after it.
_BOOKKEEPING = re.compile(
    r"(|%?time|t|tout|times|time_?(stamp|step)s?|date|datetime|index|step|episode|unnamed: \d+"
    r"|(episode|frame|task|step|traj|trajectory)[ _](index|id|number)|__index_level_\d+__"
    r"|rewards?|dones?|terminals?|terminated|terminations|truncated|truncations|timeouts?"
    r"|(.*\.)?(header\..*|stamp(\.\w+)?)|.*\.time|(next|new)[ _.](obs|state|reward|done).*)"
    + _UNIT,
    re.I,
)


class Log(NamedTuple):
    states: np.ndarray  # [N, n]
    actions: np.ndarray | None  # [N, m], or the choices as [N, 1]
    state_names: tuple[str, ...]
    action_names: tuple[str, ...]


class Choice(NamedTuple):
    """What the user said of the columns. A log that is not `labelled` may do without actions."""

    actions: Sequence[str] | None
    features: Sequence[str] | None
    labelled: bool


def log_of(table: Table, env: Interface | None, choice: Choice) -> Log:
    table, labelled = _without_numbered_header(table), choice.labelled
    width = table.values.shape[1]
    titles = table.header or [str(number) for number in range(1, width + 1)]
    table = table._replace(header=titles) if choice.actions else table
    if env and env.titles:
        env = replace(
            env,
            state_names=table.spelling(env.state_names, env.titles),
            action_names=table.spelling(env.action_names, env.titles),
        )
    plain = _without_shared_prefix(titles)
    usable = [i for i in range(width) if not _is_bookkeeping(plain[i], plain)]
    usable = [i for i in usable if i not in table.remarks]
    known = _all_found(table, env.state_names) if env else None
    picked = _all_found(table, choice.features) if choice.features else None
    candidates = [i for i in usable if i not in (*(known or ()), *(picked or ()))]
    actions = _action_columns(table, plain, candidates, env, choice)
    states = known or [index for index in usable if index not in actions]
    if picked and not known and _overrules(picked, states, table, env):
        states = picked
    if env and not known:
        _check_positions(table, states, env)
    if not states:
        raise DistillError(f"{table.source} has no columns left for states, after the actions.")
    unused = [i for i in range(width) if i not in states + actions * labelled and titles[i]]
    listed = [", ".join(titles[i] for i in group) for group in (states, actions, unused)]
    note(
        f"{table.source.name}: states are columns {listed[0]}"
        + f"; actions are {listed[1]}" * labelled
        + f"; not used: {listed[2]}" * bool(unused)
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


def _without_numbered_header(table: Table) -> Table:
    """pandas heads unnamed columns 0, 1, 2 and so on, and its index with nothing."""
    first = table.values[0]
    numbers = first[int(np.isnan(first[0])) :]
    if table.header or len(numbers) < 2 or (numbers != np.arange(len(numbers))).any():
        return table
    header = [""] * (len(first) - len(numbers)) + [str(i + 1) for i in range(len(numbers))]
    return table._replace(
        header=header, values=table.values[1:], lines=table.lines and table.lines[1:]
    )


def _without_shared_prefix(titles: list[str]) -> list[str]:
    """Such as a struct's name, or the `field.` of a ROS message."""
    heads = {title.partition(".")[0] + "." for title in titles if title not in ("time", "%time")}
    return [title.removeprefix(min(heads)) for title in titles] if len(heads) == 1 else titles


def _is_bookkeeping(title: str, titles: list[str]) -> bool:
    earlier = re.sub(r"^(next|new)[ _.]|[ _]next", "", title, flags=re.I)
    return bool(_BOOKKEEPING.fullmatch(title)) or (earlier != title and earlier in titles)


def _overrules(picked: list[int], guessed: list[int], table: Table, env: Interface | None) -> bool:
    """Among a usable guess, `--features` only sets the other weights to zero."""
    if env and (len(picked) == env.states or len(guessed) != env.states):
        return True
    return not set(picked) <= set(guessed) or bool(table.faults.keys() & set(guessed))


def _check_positions(table: Table, states: list[int], env: Interface) -> None:
    """Columns with other names than the states' go by position, unless a name speaks against it."""
    if (
        not table.header
        or env.state_names == numbered("x", env.states)
        or len(states) != env.states
    ):
        return
    titles = ", ".join(table.header[index] for index in states)
    if any(
        table.find(name) not in (None, at) for name, at in zip(env.state_names, states, strict=True)
    ):
        raise DistillError(
            f"{table.source} has the columns {titles}, and {env.name} has the states "
            f"{', '.join(env.state_names)}. Name the columns in that order with --features."
        )
    note(f"Taking {titles} as {', '.join(env.state_names)}; --features gives another order.")


def _all_found(table: Table, names: Sequence[str]) -> list[int] | None:
    found = [index for name in names if (index := table.find(name)) is not None]
    return found if len(found) == len(names) else None


def _action_columns(
    table: Table,
    titles: list[str],
    candidates: list[int],
    env: Interface | None,
    choice: Choice,
) -> list[int]:
    """Those named; else the environment's; else those that look like actions; else the last."""
    if named := choice.actions:
        header = table.header or titles
        for name in named:
            if table.find(name) is None:
                hint = suggest(name, header) or f" Its columns are {', '.join(header[:20])}."
                raise DistillError(f"--actions: {table.source} has no column {name!r}.{hint}")
        return _all_found(table, named) or []
    known = _all_found(table, env.action_names) if env else None
    if found := known or [index for index in candidates if _ACTION.fullmatch(titles[index])]:
        return found
    count = 1 if env is None or env.actions.discrete else env.actions.size
    return candidates[-count:] if choice.labelled else []
