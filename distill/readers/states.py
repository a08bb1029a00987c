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


def parse_states(
    given: Any, names: Sequence[str], titles: Mapping[str, str] | None = None
) -> np.ndarray:
    """States [B, n] from text, a CSV or NPY file, a mapping by name or title, or an array."""
    titles = titles or {}
    if isinstance(given, os.PathLike) or _names_a_file(given):
        states = _from_file(Path(given), names, titles)
    elif isinstance(given, Mapping):
        states = _by_name(list(given.items()), names, titles)
    elif isinstance(given, str) and "=" in given:
        states = _by_name(_pairs(given), names, titles)
    else:
        states = real_array(parse_numbers(given, "--state", flat=False), "--state")
    if states.shape[1] == 1 and len(states) == len(names):  # one state, as a column
        states = states.T
    if states.shape[1] != len(names):
        raise DistillError(
            f"A state has {len(names)} values ({', '.join(titled(names, titles))}); "
            f"got {states.shape[1]}."
        )
    return states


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


def _pairs(text: str) -> list[tuple[str, float]]:
    """Names may hold spaces, so each value ends at the first separator after its `=`."""
    name, *rest = text.strip().strip("[](){}").split("=")
    pairs = []
    for part in rest:
        value, *following = re.split(r"[,;\s]+", part.strip(), maxsplit=1)
        pairs.append((name.strip(), _number(value, "--state")))
        name = "".join(following)
    if name:
        raise DistillError(f"--state: expected name=value, found {name[:40]!r}.")
    return pairs


def _by_name(
    pairs: list[tuple[str, Any]], names: Sequence[str], titles: Mapping[str, str]
) -> np.ndarray:
    names = titled(names, titles)
    values = {titles.get(key, key): value for key, value in pairs}
    for key in values:
        if key not in names:
            hint = suggest(str(key), names) or f" Expected {', '.join(names)}."
            raise DistillError(f"--state: unknown name {key!r:.40}.{hint}")
    if len(pairs) != len(names) or len(values) != len(names):
        raise DistillError(f"--state should give each of {', '.join(names)} once.")
    return real_array(parse_numbers([values[name] for name in names], "--state"), "--state")


def _from_file(path: Path, names: Sequence[str], titles: Mapping[str, str]) -> np.ndarray:
    table = read_table(path, (*names, *titles.values()))
    if table.header is None:
        return table.whole()
    names = table.spelling(names, titles)
    marked = (STATE_PREFIX * (table.find(STATE_PREFIX + name) is not None) + name for name in names)
    found = list(map(table.find, marked))
    if None not in found:
        return table.columns([index for index in found if index is not None])
    if len(table.header) != len(names) or any(at not in (None, i) for i, at in enumerate(found)):
        raise DistillError(f"{path}: expected the columns {', '.join(names)}.")
    return table.whole()
