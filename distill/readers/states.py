"""States as users type them, or keep them in a file."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from distill.core.errors import DistillError, blame, suggest
from distill.core.spaces import titled
from distill.readers.tables import read_table, real_array, to_number

STATE_PREFIX = "state."  # of a state's column, where an observation has the same name
SEED_COLUMN = "reset_seed"


def parse_states(
    given: Any,
    names: Sequence[str],
    titles: Mapping[str, str] | None = None,
    optional: Sequence[str] = (),
) -> np.ndarray:
    """States [B, n + k] from text, a CSV or NPY file, a mapping by name or title, or an array.

    The values of the k `optional` names follow those of the `names`, and are NaN if left out.
    """
    titles = titles or {}
    if isinstance(given, os.PathLike) or _names_a_file(given):
        states = _from_file(Path(given), names, titles, optional)
    elif isinstance(given, Mapping) or (isinstance(given, str) and "=" in given):
        states = parse_named(given, "--state", names, optional, titles)
    else:
        states = real_array(parse_numbers(given, "--state", flat=False), "--state")
    width = len(names) + len(optional)
    if states.shape[1] == 1 < len(names) and len(states) in (len(names), width):  # as a column
        states = states.T
    if states.shape[1] not in (len(names), width):
        more = f", which all of {', '.join(optional)} may follow" if optional else ""
        raise DistillError(
            f"A state has {len(names)} values ({', '.join(titled(names, titles))}){more}; "
            f"got {states.shape[1]}."
        )
    return np.pad(states, ((0, 0), (0, width - states.shape[1])), constant_values=np.nan)


def reset_seeds_in(given: Any) -> np.ndarray | None:
    """Those that go with the states of a file that has a column for them."""
    if not (isinstance(given, os.PathLike) or _names_a_file(given)):
        return None
    table = read_table(Path(given), (SEED_COLUMN,))
    if table.header is None or (column := table.find(SEED_COLUMN)) is None:
        return None
    seeds = table.columns([column])[:, 0]
    if ((seeds < 0) | (seeds % 1 > 0) | (seeds >= 2**53)).any():
        raise DistillError(f"{given}: {SEED_COLUMN} should hold whole numbers from 0.")
    return seeds.astype(np.int64)


def parse_numbers(given: Any, flag: str, flat: bool = True) -> np.ndarray:
    """Numbers from text such as `0.1,0`, `0.1 0` or `[0.1; 0]`, or from an array."""
    if not isinstance(given, str):
        with blame(f"{flag} should be numbers"):
            array = np.array(given.tolist() if hasattr(given, "detach") else given, float)
        return array.ravel() if flat else array
    text = given.strip().strip("[](){}\"' ")
    if re.search(r"\d,\d", text) and re.search(r";|\d\s+[-+−.\d]", text):
        raise DistillError(f"{flag} {given[:60]!r} mixes separators. Write decimals with a point.")
    cells = re.split(r"[,;]", " ".join(text.split()).rstrip(",;"))
    words = [word for cell in cells for word in cell.split() or [""]]
    return np.array([_number(word, flag) for word in words])


def _number(word: str, flag: str) -> float:
    value = to_number(word)
    if value is None:
        raise DistillError(f"{flag}: expected a number, found {word[:40]!r}.")
    return value


def _names_a_file(given: Any) -> bool:
    return isinstance(given, str) and given.lower().endswith((".csv", ".npy", ".txt", ".tsv"))


def _pairs(text: str, flag: str) -> list[tuple[str, float]]:
    """Names may hold spaces, so each value ends at the first separator after its `=`."""
    name, *rest = text.strip().strip("[](){}").split("=")
    pairs = []
    for part in rest:
        value, *following = re.split(r"[,;\s]+", part.strip(), maxsplit=1)
        pairs.append((name.strip(), _number(value, flag)))
        name = "".join(following)
    if name:
        raise DistillError(f"{flag}: expected name=value, found {name[:40]!r}.")
    return pairs


def parse_named(
    given: Mapping[str, Any] | str,
    flag: str,
    names: Sequence[str],
    optional: Sequence[str] = (),
    titles: Mapping[str, str] | None = None,
) -> np.ndarray:
    """One row [1, n + k] as in `parse_states`, from a mapping or text such as `x=1,v=0`."""
    titles, pairs = titles or {}, _pairs(given, flag) if isinstance(given, str) else given.items()
    names = titled(names, titles)
    known, values = [*names, *optional], {titles.get(key, key): value for key, value in pairs}
    for key in values:
        if key not in known:
            hint = suggest(str(key), known) or f" Expected {', '.join(known)}."
            raise DistillError(f"{flag}: unknown name {key!r:.40}.{hint}")
    if len(pairs) != len(values) or not values.keys() >= set(names):
        raise DistillError(f"{flag} should give each of {', '.join(names or values)} once.")
    row = np.full((1, len(known)), np.nan)
    numbers = real_array(parse_numbers(list(values.values()), flag), flag)
    if numbers.size != len(values):
        raise DistillError(f"{flag} should give one number for each name.")
    row[0, list(map(known.index, values))] = numbers.ravel()
    return row


def _from_file(
    path: Path, names: Sequence[str], titles: Mapping[str, str], optional: Sequence[str]
) -> np.ndarray:
    table = read_table(path, (*names, *titles.values(), *optional))
    if table.header is None:
        return table.whole()

    def column(name: str) -> int | None:
        marked = table.find(STATE_PREFIX + name)
        return table.find(name) if marked is None else marked

    names = table.spelling(names, titles)
    found = list(map(column, (*names, *optional)))
    if None not in found[: len(names)]:
        values = table.columns([index for index in found if index is not None])
        states = np.full((len(values), len(found)), np.nan)
        states[:, [index is not None for index in found]] = values
        return states
    if len(table.header) != len(names) or any(at not in (None, i) for i, at in enumerate(found)):
        raise DistillError(f"{path}: expected the columns {', '.join(names)}.")
    return table.whole()
