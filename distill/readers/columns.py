"""Which columns of a log's table are its states, and which its actions."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from distill.core.errors import DistillError, suggest
from distill.core.progress import note
from distill.core.spaces import Interface, numbered
from distill.readers.roles import episodes_shown, is_bookkeeping, named_as_actions
from distill.readers.tables import Table
from distill.readers.units import to_si, unit_of

_SAMPLED_ROWS = 4000


class Log(NamedTuple):
    source: Path
    states: np.ndarray  # [N, n]
    actions: np.ndarray | None  # [N, m], or the choices as [N, 1]
    state_names: tuple[str, ...]
    action_names: tuple[str, ...]
    units: tuple[str, ...]  # of each column; empty where the log gives none
    taken: dict[str, list[str]]  # what the file calls its "states", "actions" and the "unused"
    episodes: np.ndarray | None = None  # [N], the number of each row's, where a column shows that

    @property
    def titles(self) -> tuple[str, ...]:
        return self.state_names + self.action_names

    @property
    def columns(self) -> list[np.ndarray]:
        return [*self.states.T, *(() if self.actions is None else self.actions.T)]

    def rows(self, index: np.ndarray | slice) -> "Log":
        actions, episodes = (None if a is None else a[index] for a in (self.actions, self.episodes))
        return self._replace(states=self.states[index], actions=actions, episodes=episodes)

    def scaled(self, factors: Sequence[float]) -> "Log":
        """A column that changes loses the unit in its name."""
        n, pairs = len(self.state_names), zip(self.titles, factors, strict=True)
        names = tuple(name if k == 1 else re.split(r"\s*[(\[]", name)[0] for name, k in pairs)
        actions = None if self.actions is None else self.actions * factors[n:]
        states = self.states * factors[:n]
        return self._replace(
            states=states, actions=actions, state_names=names[:n], action_names=names[n:]
        )


class Choice(NamedTuple):
    """What the user said of the columns. A log that is not `labelled` may do without actions."""

    actions: Sequence[str] | None
    features: Sequence[str] | None
    labelled: bool
    skips_gaps: bool = False  # rows with a cell that holds no number


def log_of(table: Table, env: Interface | None, choice: Choice) -> Log:
    table = _without_numbered_header(table)
    width = table.values.shape[1]
    titles = table.header or [str(number) for number in range(1, width + 1)]
    headed = not all(title.isdigit() or not title for title in titles)
    table = table._replace(header=titles) if choice.actions else table
    if env and env.titles:
        env = replace(
            env,
            state_names=table.spelling(env.state_names, env.titles),
            action_names=table.spelling(env.action_names, env.titles),
        )
    plain = _without_shared_prefix(titles)
    known = _all_found(table, env.state_names) if env else None
    picked = _all_found(table, choice.features) if choice.features else None
    named = {*(known or ()), *(picked or ())}
    usable = [
        index
        for index, values in enumerate(table.values.T)
        if index not in table.remarks
        and not is_bookkeeping(plain[index], plain, values, ask=not named)
    ]
    candidates = [index for index in usable if index not in named]
    actions = _action_columns(table, plain if headed else None, candidates, env, choice)
    states = known or [index for index in usable if index not in actions]
    if picked and not known and _overrules(picked, states, table, env):
        states = picked
    if env and not known:
        _check_positions(table, states, env)
    if not states:
        raise DistillError(f"{table.source} has no columns left for states, after the actions.")
    if not choice.labelled and np.isnan(table.values[:, actions]).all(0).any():
        actions = []  # a teacher is asked, and these would only have checked it
    table = _whole_rows(table, states, actions, choice)
    unused = [i for i in range(width) if i not in states + actions and titles[i]]
    groups = {"states": states, "actions": actions, "unused": unused}
    taken = {role: [titles[index] for index in group] for role, group in groups.items()}
    note(f"{table.source.name}: {in_words(taken, 'columns ')}.")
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
        table.source,
        table.columns(states),
        table.columns(actions) if actions else None,
        names[0],
        names[-1] if actions else (),
        tuple(_unit(titles[i], table.units[i] if table.units else "") for i in states + actions),
        taken,
        episodes_shown([plain[i] for i in unused], [table.values[:, i] for i in unused]),
    )


def _whole_rows(table: Table, states: list[int], actions: list[int], choice: Choice) -> Table:
    """Those with a number in each of these columns. An episode's last state has no action."""
    if choice.skips_gaps:
        return table.without_gaps(states + actions)
    table = table.without_rows_lacking(actions) if actions else table
    try:
        for index in states + actions:
            table.columns([index])
    except DistillError as error:
        hint = "" if "decimal commas" in str(error) else " --missing nan leaves such rows out."
        raise DistillError(f"{error}{hint}") from None
    return table


def _unit(title: str, below: str) -> str:
    """Of the two places that may give it, one that says something other than SI."""
    return below if to_si(below) != 1 else unit_of(title)


def in_words(taken: dict[str, list[str]], noun: str = "") -> str:
    words = {"states": f"states are {noun}", "actions": "actions are ", "unused": "not used: "}
    return "; ".join(words[role] + ", ".join(taken[role]) for role in words if taken.get(role))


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
    places = zip(env.state_names, states, strict=True)
    mentioned = [_name_within(table.header[index], env.state_names) for index in states]
    reordered = set(mentioned) == set(env.state_names) and tuple(mentioned) != env.state_names
    if reordered or any(table.find(name) not in (None, at) for name, at in places):
        raise DistillError(
            f"{table.source} has the columns {titles}, and {env.name} has the states "
            f"{', '.join(env.state_names)}. Name the columns in that order with --features."
        )
    note(f"Taking {titles} as {', '.join(env.state_names)}; --features gives another order.")


def _name_within(title: str, names: Sequence[str]) -> str | None:
    """The longest that is a part of the title, as `rate` is of `obs.rate` and `rate_meas`."""
    found = (n for n in names if re.search(rf"(?<![a-z]){re.escape(n)}(?![a-z])", title, re.I))
    return max(found, key=len, default=None)


def _all_found(table: Table, names: Sequence[str]) -> list[int] | None:
    found = [index for name in names if (index := table.find(name)) is not None]
    return found if len(found) == len(names) else None


def _action_columns(
    table: Table,
    titles: list[str] | None,
    candidates: list[int],
    env: Interface | None,
    choice: Choice,
) -> list[int]:
    """Those given; else the environment's; else those that `titles` name; with none, the last."""
    if named := choice.actions:
        header = table.header or []
        for name in named:
            if table.find(name) is None:
                hint = suggest(name, header) or f" Its columns are {', '.join(header[:20])}."
                raise DistillError(f"--actions: {table.source} has no column {name!r}.{hint}")
        return _all_found(table, named) or []
    if known := _all_found(table, env.action_names) if env else None:
        return known
    if titles is None:
        count = 1 if env is None or env.actions.discrete else env.actions.size
        return candidates[-count:] if choice.labelled else []
    sample = table.values[:: max(len(table.values) // _SAMPLED_ROWS, 1), candidates]
    places, sure = named_as_actions([titles[index] for index in candidates], sample)
    found = [candidates[place] for place in places]
    if sure or not choice.labelled:
        return found if sure else []
    if not candidates:
        raise DistillError(f"{table.source} has no column left for --actions.")
    header = table.header or titles
    maybe = f" Its names suggest {', '.join(header[i] for i in found[:8])}." if found else ""
    raise DistillError(
        f"{table.source} does not say which of {', '.join(header[i] for i in candidates[:20])} are "
        f"actions. Name them with --actions, and the states with --features if they are not all "
        f"the rest.{maybe}"
    )
