"""`export`: write a controller in the format that a file's extension asks for. Needs no torch."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from distill.core.errors import DistillError, warn
from distill.core.files import PathLike, check_output, write_atomically
from distill.core.settings import DEFAULT_GAIN_TOLERANCE
from distill.exporting.c_header import to_c_header
from distill.exporting.csv import to_csv
from distill.exporting.mat import to_mat
from distill.exporting.npy import to_npy
from distill.exporting.onnx import to_onnx
from distill.exporting.python_module import to_python
from distill.laws.controller import LinearController, kept_settings, law_of, with_law
from distill.task.controllers import controlled_plant, open_controller
from distill.task.sources import EnvLike, names_a_plant
from distill.verification.proof import is_proved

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
    float32 = suffix == ".onnx" or precision == "float"
    checked = with_checked_proof(open_controller(controller, env), env, float32)
    if suffix == ".json":
        checked.save(path)
    elif suffix == ".h":
        write_atomically(path, to_c_header(checked, path.stem, precision))
    else:
        write_atomically(path, _WRITERS[suffix](checked))


def with_checked_proof(
    controller: LinearController, env: EnvLike | None, float32: bool = False
) -> LinearController:
    """The controller, no longer marked as proved if the coefficients to be exported are not."""
    rounded, claimed = _rounded(controller) if float32 else None, controller.safety == "proved"
    if not (claimed or float32):
        return controller
    if not names_a_plant(controller, env):
        if claimed:
            warn("The proof cannot be checked again without the plant. Give --env.")
        return controller
    stated = kept_settings(controller).margin if claimed else 0.0
    gain_tolerance = DEFAULT_GAIN_TOLERANCE if stated is None else stated

    def holds(version: LinearController) -> bool:
        plant = controlled_plant(version, env, "A proof")[1]
        return is_proved(plant, law_of(version), gain_tolerance)

    if not holds(controller):
        if not claimed:
            return controller
        warn("The controller is marked as proved, but the proof no longer holds. Run `certify`.")
    elif rounded is None or holds(rounded):
        return controller
    else:
        warn(
            "The proof of safety does not hold for the coefficients rounded to float32. "
            "Export in double precision, or fit again with a larger --margin."
        )
    return replace(controller, safety="unchecked")


def _rounded(controller: LinearController) -> LinearController:
    law = law_of(controller).rounded()
    if not np.isfinite(law.parameters).all():
        raise DistillError("A coefficient is too large for float32.")
    with np.errstate(over="ignore"):
        low, high = law.actions.limits.astype(np.float32).astype(float)
    return with_law(controller, replace(law, actions=replace(law.actions, low=low, high=high)))
