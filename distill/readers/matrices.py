"""Bare coefficient matrices in CSV, NPY and MAT files."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from distill.core.errors import DistillError, blame, warn
from distill.core.files import MIB, read_text, require_file
from distill.core.schema import MAX_REGIONS, MAX_STATES, check_state_count
from distill.core.spaces import Actions, Interface, numbered
from distill.laws.memory import MAX_MEMORY, Memory
from distill.laws.shield import MAX_ROWS, Shield
from distill.readers.tables import Table, map_npy, read_table, real_array

SUFFIXES = (".csv", ".tsv", ".txt", ".npy", ".mat")
MAX_BYTES = 64 * MIB
_BIAS = ("bias", "offset", "intercept", "const", "constant", "b")
_MAT_LIMITS = ("u_min", "u_max")
_CSV_LIMITS = re.compile(r'^"?# (low|high): ([^,;"\n]*)', re.MULTILINE)
_CSV_SHIELDED = re.compile(r'^"?# *shield(?: row)?:', re.MULTILINE)
_CSV_SHIELD = re.compile(r'^"?# *shield row: *([^,;"\n]*)', re.MULTILINE)
_OF_A_LAW = ("W", "b", "gate", "gate_bias")


class Matrix(NamedTuple):
    values: np.ndarray  # [W | b]; or for several laws, their blocks [K, 1 + m, n + 1]
    may_be_a_gain: bool = False  # it had no bias column, and so may be K, with u = -K x
    memory: Memory | None = None
    shield: Shield | None = None


def read_matrix(path: Path, interface: Interface) -> Matrix:
    """With any memory and shield that an export holds."""
    require_file(path, MAX_BYTES)
    suffix, rows = path.suffix.lower(), None
    if suffix == ".npy" and (parts := _split_at_nan(map_npy(path), path)):
        law, rows = _from_whole_matrix(parts[0], interface, path, fewest=0), parts[1]
        if law is None:
            raise DistillError(
                f"{path}: the rows above the row of NaN are no law for {interface.name}."
            )
    else:
        law = _read_law(path, interface)
    if suffix == ".mat":
        rows = _mat_variables(path, "shield").get("shield")
    elif suffix != ".npy" and _CSV_SHIELDED.search(text := read_text(path, MAX_BYTES)):
        if not (lines := _CSV_SHIELD.findall(text)):
            raise DistillError(f"{path} has a `# shield` line, and no `# shield row:` lines.")
        with blame(f"{path}: the shield's rows should hold numbers, and as many in each"):
            rows = np.array([line.split() for line in lines], float)
    if rows is None:
        return law
    if len(rows := real_array(rows, f"{path}: the shield")) > MAX_ROWS:
        raise DistillError(f"{path}: a shield may have up to {MAX_ROWS:,} rows.")
    return law._replace(shield=Shield(rows))


def _split_at_nan(array: np.ndarray, path: Path) -> tuple[np.ndarray, np.ndarray] | None:
    """The rows above and below one that is all NaN."""
    if array.ndim != 2 or array.dtype != float:
        return None
    marks = np.flatnonzero(np.isnan(array).all(1))
    if len(marks) != 1 or marks[0] in (0, len(array) - 1):
        return None
    return real_array(array[: marks[0]], path), array[marks[0] + 1 :]


def _mat_variables(path: Path, *names: str) -> dict[str, Any]:
    """Those of them that it has."""
    from scipy.io import loadmat

    with blame(f"{path} is not a readable MAT file"):
        content = loadmat(path, variable_names=names)
    return {name: content[name] for name in names if name in content}


def _read_law(path: Path, interface: Interface) -> Matrix:
    m, n, suffix = interface.actions.size, interface.states, path.suffix.lower()
    if suffix == ".mat":
        matrix = _read_mat(path)
        if memory := _mat_memory(path):
            return _with_memory(matrix, *memory, interface, path)
    elif suffix == ".npy" and (array := map_npy(path)).ndim == 3:
        matrix = _pages(array, path)
    elif (
        column := _region_column(table := read_table(path, (*interface.state_names, "bias")), m, n)
    ) is not None:
        titles = table.header and table.header[:column] + table.header[column + 1 :]
        rest = Table(path, titles, np.delete(table.whole(), column, 1), {})
        order = _in_order(rest, interface)
        matrix = order.reshape(-1, 1 + m, order.shape[1])
    else:
        matrix = _in_order(table, interface)
    if matrix.ndim == 3:
        if matrix.shape[1:] != (1 + m, n + 1) or len(matrix) > MAX_REGIONS:
            raise DistillError(
                f"{path} holds {len(matrix):,} regions of {matrix.shape[1]} × {matrix.shape[2]}; "
                f"{interface.name} needs up to {MAX_REGIONS} of {1 + m} × {n + 1}: the gate's row "
                "and then a row per action, each with the bias last."
            )
        return Matrix(matrix)
    return _from_whole_matrix(matrix, interface, path) or one_law(matrix, interface, path)


def _from_whole_matrix(
    whole: np.ndarray, interface: Interface, path: Path, fewest: int = 1
) -> Matrix | None:
    """None unless it has the shape and the zeros of a `Law.whole_matrix`, with at least the
    `fewest` entries of memory."""
    m, n = interface.actions.size, interface.states
    k = whole.shape[1] - n - m - 1
    rows = len(whole) - 2 * k
    if k < fewest or not (rows == m or (rows > 1 + m and rows % (1 + m) == 0)):
        return None
    law, update, start = np.split(whole, [rows, rows + k])
    if law[:, n + k : -1].any() or start[:, n:-1].any():
        return None
    law, start = np.delete(law, np.s_[n + k : -1], 1), np.delete(start, np.s_[n:-1], 1)
    blocks = law if rows == m else law.reshape(-1, 1 + m, law.shape[1])
    return _with_memory(blocks, update, start, interface, path) if k else Matrix(blocks)


def _with_memory(
    law: np.ndarray, update: np.ndarray, start: np.ndarray, interface: Interface, path: Path
) -> Matrix:
    m, n, k = interface.actions.size, interface.states, len(update)
    if interface.actions.discrete or k > MAX_MEMORY or (law.ndim == 3 and len(law) > MAX_REGIONS):
        raise DistillError(
            f"{path} holds a law with memory, which takes continuous actions, and up to "
            f"{MAX_MEMORY} entries and {MAX_REGIONS} regions."
        )
    shapes = (m + law.ndim - 2, n + k + 1), (k, n + k + m + 1), (k, n + 1)
    if (law.shape[-2:], update.shape, start.shape) != shapes:
        raise DistillError(
            f"{path}: with {k} entries of memory, {interface.name} needs W of {m} × {n + k}, "
            f"update of {k} × {n + k + m + 1} and start of {k} × {n + 1}."
        )
    return Matrix(law, memory=Memory(numbered("m", k), update, start))


def _mat_memory(path: Path) -> tuple[np.ndarray, np.ndarray] | None:
    content = _mat_variables(path, "update", "start")
    if "update" not in content:
        return None
    if "start" not in content:
        raise DistillError(f"{path} holds the update of a law's memory, and lacks its start.")
    update, start = (real_array(content[key], f"{path}: {key}") for key in ("update", "start"))
    return update, start


def read_limits(path: Path, actions: Actions) -> Actions:
    """Those that an export states, which are part of its law. Any other file gets `actions`."""
    stated: list[Any] = []
    if path.suffix.lower() == ".mat":
        stated = [each.ravel() for each in _mat_variables(path, *_MAT_LIMITS).values()]
    elif path.suffix.lower() != ".npy":
        found = dict(_CSV_LIMITS.findall(read_text(path, MAX_BYTES)))
        stated = [found[key].split() for key in ("low", "high") if key in found]
    if len(stated) < 2 or actions.discrete:
        return actions
    with blame(f"{path} should state a low and a high limit for each action"):
        low, high = np.array(stated, float).reshape(2, actions.size)
    if not (low <= high).all():
        raise DistillError(f"{path} states a low limit that is not below its high one.")
    return Actions.box(low, high)


def one_law(matrix: np.ndarray, interface: Interface, source: object) -> Matrix:
    """[W | b], from that or from W alone."""
    m, n = interface.actions.size, interface.states
    check_state_count(matrix.shape[1] - 1, source)
    if m == 1 and matrix.shape[1] == 1:  # a column vector
        matrix = matrix.T
    if bare := matrix.shape == (m, n):
        warn(f"{source} has no bias column. It is read as W in u = W x; a gain K needs W = -K.")
        matrix = np.column_stack([matrix, np.zeros(m)])
    if matrix.shape != (m, n + 1):
        raise DistillError(
            f"{source} is {matrix.shape[0]} × {matrix.shape[1]}; "
            f"{interface.name} needs {m} × {n + 1}: "
            f"a row per action, holding {', '.join(interface.state_names[:8])}"
            f"{', ...' * (n > 8)} and then the bias."
            + (len(matrix) >= 2 * (1 + m))
            * f" With several laws, a row starts with its region's number: {1 + m} of each in turn."
        )
    return Matrix(matrix, bare)


def _region_column(table: Table, m: int, n: int) -> int | None:
    """The first, or the one with that title, if it counts blocks of 1 + m rows from 0 or from 1."""
    rows, columns = table.values.shape
    if columns != n + 2 or rows % (1 + m):
        return None
    column, counted = table.find("region") or 0, np.arange(rows) // (1 + m)
    numbers = table.values[:, column]
    return column if numbers[0] in (0, 1) and (numbers - numbers[0] == counted).all() else None


def _pages(array: np.ndarray, source: object) -> np.ndarray:
    return real_array(array.reshape(len(array), array[:1].size), source).reshape(array.shape)


def _in_order(table: Table, interface: Interface) -> np.ndarray:
    """Columns go by their titles where those are the states', and else by position."""
    table = _without_remarks(table, interface.states + 1)
    if table.header is None:
        return table.whole()
    names = table.spelling(interface.state_names, interface.titles)
    # pandas's index has no title.
    titled = [i for i, title in enumerate(table.header) if title or i]
    places = [table.find(name) for name in names]
    states = [place for place in places if place is not None]
    rest = [i for i in titled if i not in states]
    if len(states) == len(names) and len(rest) <= 1:
        return table.columns(states + rest)
    biases = (table.find(title) for title in _BIAS if title not in names)
    bias = next((place for place in biases if place is not None), None)
    # Numbered states may be counted from 1.
    named = places if names != numbered("x", len(names)) or places[0] is not None else []
    misplaced = any(place not in (None, at) for place, at in zip(named, titled, strict=False))
    if misplaced or (bias is not None and titled.index(bias) != len(names)):
        raise DistillError(
            f"{table.source} has the columns {', '.join(table.header[:20])}; "
            f"expected {', '.join(names[:20])} and bias, in any order."
        )
    return table.columns(titled)


def _without_remarks(table: Table, width: int) -> Table:
    """Last columns of text, after that many of numbers."""
    if table.header is None or table.remarks != set(range(width, len(table.header))):
        return table
    return table._replace(header=table.header[:width], values=table.values[:, :width])


def _read_mat(path: Path) -> np.ndarray:
    """`W` with `b` and any gate, or else the file's only variable."""
    from scipy.io import loadmat, whosmat

    with blame(f"{path} is not a readable MAT file (in MATLAB, save it with -v7)"):
        listed = {name: (shape, kind) for name, shape, kind in whosmat(path)}
        wanted = [name for name in _OF_A_LAW if name in listed] if "W" in listed else list(listed)
        if "W" not in listed and (len(wanted) != 1 or wanted == ["K"]):
            raise DistillError(
                f"{path} holds {', '.join(listed) or 'nothing'}; expected W and b of u = W x + b. "
                "For a gain K in u = -K x, save W = -K."
            )
        for name in wanted:
            shape, kind = listed[name]
            if (
                max(shape) > MAX_STATES + 1
                or len(shape) > 2 + (name == "W")
                or max(shape[2:], default=0) > MAX_REGIONS
                or kind in ("cell", "struct", "sparse")
            ):
                raise DistillError(
                    f"{path}: {name} is a {kind} of shape {shape}; "
                    f"expected a plain matrix within the limit of {MAX_STATES:,} states "
                    f"and {MAX_REGIONS} regions."
                )
        content = loadmat(path, variable_names=wanted)
    if {"gate", "gate_bias"} & set(wanted) or content[wanted[0]].ndim == 3:
        return _mat_blocks(content, path)
    weights, *bias = (real_array(content[name], f"{path}: {name}") for name in wanted)
    if bias and bias[0].size != len(weights):
        raise DistillError(f"{path}: b has {bias[0].size} entries, and W has {len(weights)} rows.")
    return np.column_stack([weights, *(b.ravel() for b in bias)])


def _mat_blocks(content: dict[str, Any], path: Path) -> np.ndarray:
    if missing := [name for name in _OF_A_LAW if name not in content]:
        raise DistillError(f"{path} holds several laws, and lacks {' and '.join(missing)}.")
    weights = _pages(np.atleast_3d(content["W"]), f"{path}: W")
    bias, gate, gate_bias = (real_array(content[key], f"{path}: {key}") for key in _OF_A_LAW[1:])
    m, n, count = weights.shape
    if (bias.shape, gate.shape, gate_bias.size) != ((m, count), (count, n), count):
        raise DistillError(
            f"{path}: W is {m} × {n} × {count}, as actions × states × regions. So b should be "
            f"{m} × {count}, gate {count} × {n} and gate_bias {count} × 1."
        )
    laws = np.dstack([weights.transpose(2, 0, 1), bias.T])
    return np.concatenate([np.column_stack([gate, gate_bias.ravel()])[:, None], laws], axis=1)
