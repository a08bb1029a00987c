"""Which columns of a log's table are its states, and which its actions."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distill.core.errors import DistillError, suggest
from distill.core.progress import note
from distill.core.spaces import Interface, numbered
from distill.readers.tables import Table

_UNIT = r"(\s*[(\[].*)?"
_ACTION = re.compile(r"(\w+\.)?(u|act|actions?|control|command|cmd)[ _.]?\d*" + _UNIT, re.I)
# The row's place, its outcome, or the state after it. A name may be a field of a struct or message.
_BOOKKEEPING = re.compile(
    r"(?:|(?:\w+\.)?(%?time|t|times|time_?(stamp|step)s?|date|datetime|index|steps?|episode|ep"
    r"|(episode|frame|task|step|traj|trajectory)[ _](index|id|number)|__index_level_\d+__"
    r"|rew(ard)?s?|dones?|terminals?|terminated|terminations|truncated|truncations|timeouts?"
    r"|(.*\.)?(header\..*|stamp(\.\w+)?)|infos?[./].*|unnamed: \d+"
    r"|(next|new)[ _.].*|.*[ _]next([ _.]?\d+)?))" + _UNIT,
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
    width, labelled = table.values.shape[1], choice.labelled
    titles = table.header or [str(number) for number in range(1, width + 1)]
    table = table._replace(header=titles) if choice.actions else table
    usable = [i for i in range(width) if not _BOOKKEEPING.fullmatch(titles[i])]
    usable = [i for i in usable if i not in table.remarks]
    states = _all_found(table, env.state_names) if env else None
    picked = _all_found(table, choice.features) if choice.features else None
    candidates = [i for i in usable if i not in (*(states or ()), *(picked or ()))]
    actions = _action_columns(table, titles, candidates, env, choice)
    states = states or [index for index in usable if index not in actions]
    # Among good guesses, `features` only sets the other weights to zero.
    sound = not table.faults.keys() & states and len(states) == (env.states if env else len(states))
    if picked and not (sound and set(picked) <= set(states)):
        states = picked
    if not states:
        raise DistillError(f"{table.source} has no columns left for states, after the actions.")
    unused = [i for i in range(width) if i not in states + actions and titles[i]]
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
        for name in named:
            if table.find(name) is None:
                hint = suggest(name, titles) or f" Its columns are {', '.join(titles[:20])}."
                raise DistillError(f"--actions: {table.source} has no column {name!r}.{hint}")
        return _all_found(table, named) or []
    known = _all_found(table, env.action_names) if env else None
    if found := known or [index for index in candidates if _ACTION.fullmatch(titles[index])]:
        return found
    count = 1 if env is None or env.actions.discrete else env.actions.size
    return candidates[-count:] if choice.labelled else []
