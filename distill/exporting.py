"""`export`: write a controller in the format that a file's extension asks for. Needs no torch."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from distill.analysis.proof import proved_with_margin
from distill.controller import LinearController, with_matrix
from distill.core.errors import DistillError, warn
from distill.core.files import PathLike, check_output, write_atomically
from distill.core.schema import validate
from distill.core.settings import FitSettings, given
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

    A proof of safety is checked again, and a warning given where it would not hold in the export.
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
    law = with_checked_proof(
        open_controller(controller, env), env, suffix == ".onnx" or precision == "float"
    )
    if suffix == ".json":
        law.save(path)
    else:
        write_atomically(
            path,
            to_c_header(law, path.stem, precision) if suffix == ".h" else _WRITERS[suffix](law),
        )


def with_checked_proof(
    law: LinearController, env: EnvLike | None, float32: bool = False
) -> LinearController:
    """The controller, no longer marked as proved if the coefficients to be exported are not."""
    rounded, claimed = _rounded(law) if float32 else None, law.safety == "proved"
    if not (claimed or float32):
        return law
    stored = law.env.get("kind") in ("builtin", "plant")
    if not (stored if env is None else isinstance(resolve_env(env), Plant)):
        if claimed:
            warn("The proof cannot be checked again without the plant. Give --env.")
        return law
    stated = given(margin=law.settings.get("margin")) if claimed else {"margin": 0}
    margin = validate(FitSettings, stated, "The controller's settings").margin

    def holds(version: LinearController) -> bool:
        plant = controlled_plant(version, env, "A proof")[1]
        return proved_with_margin(plant, version.matrix, margin)

    if not holds(law):
        if not claimed:
            return law
        warn("The controller is marked as proved, but the proof no longer holds. Run `certify`.")
    elif rounded is None or holds(rounded):
        return law
    else:
        warn(
            "The proof of safety does not hold for the coefficients rounded to float32. "
            "Export in double precision, or fit again with a larger --margin."
        )
    return replace(law, safety="unchecked")


def _rounded(law: LinearController) -> LinearController:
    with np.errstate(over="ignore"):
        parts = law.matrix, law.action.low, law.action.high
        matrix, low, high = (part.astype("f4").astype(float) for part in parts)
    if not np.isfinite(matrix).all():
        raise DistillError("A coefficient is too large for float32.")
    return replace(with_matrix(law, matrix), action=replace(law.action, low=low, high=high))
