"""Bare coefficient matrices in CSV, NPY and MAT files."""

from pathlib import Path

import numpy as np

from distill.core.errors import DistillError, blame, warn
from distill.core.files import MIB, require_file
from distill.core.schema import MAX_STATES, check_state_count
from distill.core.spaces import Interface, numbered
from distill.readers.tables import Table, read_table, real_array

SUFFIXES = (".csv", ".tsv", ".txt", ".npy", ".mat")
MAX_BYTES = 64 * MIB
_BIAS = ("bias", "offset", "intercept", "const", "constant", "b")


def read_matrix(path: Path, interface: Interface) -> np.ndarray:
    """[W | b] for that environment."""
    require_file(path, MAX_BYTES)
    if path.suffix.lower() == ".mat":
        matrix = _read_mat(path)
    else:
        matrix = _in_order(read_table(path), interface.state_names)
    check_state_count(matrix.shape[1] - 1, path)
    m, n = interface.actions.size, interface.states
    if m == 1 and matrix.shape[1] == 1:  # a column vector
        matrix = matrix.T
    if matrix.shape == (m, n):
        warn(f"{path} has no bias column. It is read as W in u = W x; a gain K needs W = -K.")
        matrix = np.column_stack([matrix, np.zeros(m)])
    if matrix.shape != (m, n + 1):
        raise DistillError(
            f"{path} is {matrix.shape[0]} × {matrix.shape[1]}; "
            f"{interface.name} needs {m} × {n + 1}: "
            f"a row per action, holding {', '.join(interface.state_names[:8])}"
            f"{', ...' * (n > 8)} and then the bias."
        )
    return matrix


def _in_order(table: Table, names: tuple[str, ...]) -> np.ndarray:
    """Columns go by their titles where those are the states', and else by position."""
    if table.header is None:
        return table.whole()
    titled = [
        i for i, title in enumerate(table.header) if title or i
    ]  # pandas's index has no title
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


def _read_mat(path: Path) -> np.ndarray:
    """`W` with `b`, or else the file's only variable."""
    from scipy.io import loadmat, whosmat

    with blame(f"{path} is not a readable MAT file (in MATLAB, save it with -v7)"):
        listed = {name: (shape, kind) for name, shape, kind in whosmat(path)}
        wanted = [name for name in ("W", "b") if name in listed] if "W" in listed else list(listed)
        if "W" not in listed and (len(wanted) != 1 or wanted == ["K"]):
            raise DistillError(
                f"{path} holds {', '.join(listed) or 'nothing'}; expected W and b of u = W x + b. "
                "For a gain K in u = -K x, save W = -K."
            )
        for name in wanted:
            shape, kind = listed[name]
            if (
                max(shape) > MAX_STATES + 1
                or len(shape) > 2
                or kind in ("cell", "struct", "sparse")
            ):
                raise DistillError(
                    f"{path}: {name} is a {kind} of shape {shape}; "
                    f"expected a plain matrix within the limit of {MAX_STATES:,} states."
                )
        content = loadmat(path, variable_names=wanted)
    weights, *bias = (real_array(content[name], f"{path}: {name}") for name in wanted)
    if bias and bias[0].size != len(weights):
        raise DistillError(f"{path}: b has {bias[0].size} entries, and W has {len(weights)} rows.")
    return np.column_stack([weights, *(b.ravel() for b in bias)])
