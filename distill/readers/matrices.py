"""Bare coefficient matrices in CSV, NPY and MAT files."""

from pathlib import Path

import numpy as np

from distill.core.errors import DistillError, blame
from distill.core.files import MIB, require_file
from distill.core.schema import MAX_STATES, check_state_count
from distill.readers.tables import read_table, real_array

SUFFIXES = (".csv", ".tsv", ".txt", ".npy", ".mat")


def read_matrix(path: Path) -> np.ndarray:
    require_file(path, 64 * MIB)
    matrix = _read_mat(path) if path.suffix.lower() == ".mat" else read_table(path).whole()
    check_state_count(matrix.shape[1] - 1, path)
    return matrix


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
