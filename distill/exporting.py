"""`export`: write a controller in the format that a file's extension asks for. Needs no torch."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from distill.analysis.proof import proved_with_margin
from distill.controller import LinearController, with_matrix
from distill.core.errors import DistillError, warn
from distill.core.files import PathLike, check_output, write_atomically
from distill.core.schema import validate
from distill.core.settings import FitSettings, given
from distill.core.spaces import Actions
from distill.opening import controlled_plant, open_controller
from distill.sim.plant import Plant
from distill.sim.resolve import EnvLike, resolve_env
from distill.writers.c_header import to_c_header
from distill.writers.csv import to_csv
from distill.writers.mat import to_mat
from distill.writers.npy import to_npy
from distill.writers.onnx import to_onnx
from distill.writers.python_module import to_python

_WRITERS: dict[str, Callable[[LinearController], str | bytes]] = {
    ".csv": to_csv,
    ".npy": to_npy,
    ".mat": to_mat,
    ".py": to_python,
    ".onnx": to_onnx,
}
FORMATS = (".json", ".h", *_WRITERS)


def export(
    controller: LinearController | PathLike,
    output: PathLike,
    *,
    precision: str = "double",
    env: EnvLike | None = None,
) -> None:
    """Write .csv, .npy, .json, .mat, .h, .py or .onnx. `precision` may be "float" for a C header.

    A float32 export warns where the rounding would lose a proof of safety.
    """
    path = Path(output)
    suffix = path.suffix.lower()
    if suffix not in FORMATS:
        raise DistillError(f"Cannot tell the format of {path}. Use one of {', '.join(FORMATS)}.")
    if precision not in ("float", "double") or (
        precision == "float" and suffix not in (".h", ".onnx")
    ):
        raise DistillError("--precision is double, or float for a C header.")
    check_output(path)
    law = open_controller(controller, env)
    if suffix == ".onnx" or precision == "float":
        law = _for_float32(law, env)
    if suffix == ".json":
        law.save(path)
    else:
        write_atomically(
            path,
            to_c_header(law, path.stem, precision) if suffix == ".h" else _WRITERS[suffix](law),
        )


def _for_float32(law: LinearController, env: EnvLike | None) -> LinearController:
    """The controller, no longer marked as proved if its rounded coefficients are not."""
    with np.errstate(over="ignore"):
        matrix, low, high = (
            v.astype("f4").astype(float) for v in (law.matrix, law.action.low, law.action.high)
        )
    if not np.isfinite(matrix).all():
        raise DistillError("A coefficient is too large for float32.")
    stored = law.env.get("kind") in ("builtin", "plant")
    if not (stored if env is None else isinstance(resolve_env(env), Plant)):
        if law.safety == "proved":
            warn("The proof cannot be checked again in float32 without the plant. Give --env.")
        return law
    stated: dict[str, Any] = (
        given(margin=law.settings.get("margin")) if law.safety == "proved" else {"margin": 0}
    )
    margin = validate(FitSettings, stated, "The controller's settings").margin
    rounded = replace(with_matrix(law, matrix), action=Actions.box(low, high))
    before, after = (
        proved_with_margin(controlled_plant(version, env, "A proof")[1], version.matrix, margin)
        for version in (law, rounded)
    )
    if after or not (before or law.safety == "proved"):
        return law
    warn(
        "The proof of safety does not hold for the coefficients rounded to float32. "
        "Export in double precision, or fit again with a larger --margin."
    )
    return replace(law, safety="unchecked")
