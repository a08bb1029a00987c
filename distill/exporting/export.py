"""`export`: write a controller in the format that a file's extension asks for. Needs no torch."""

from collections.abc import Callable
from dataclasses import asdict, fields, replace
from pathlib import Path

import numpy as np

from distill.core.errors import DistillError
from distill.core.files import PathLike, format_of, write_atomically, writing
from distill.exporting.c_header import to_c_header
from distill.exporting.csv import to_csv
from distill.exporting.mat import to_mat
from distill.exporting.npy import to_npy
from distill.exporting.onnx import to_onnx
from distill.exporting.python_module import to_python
from distill.laws.controller import Controller
from distill.task.controllers import open_controller
from distill.task.sources import EnvLike, interface_of, plant_for, resolve_env
from distill.verification.stored import Checked, check_stored
from distill.verification.verdicts import Statement

_WRITERS: dict[str, Callable[[Checked], str | bytes]] = {
    ".csv": to_csv,
    ".npy": to_npy,
    ".mat": to_mat,
    ".py": to_python,
    ".onnx": to_onnx,
}
FORMATS = (".json", ".h", *_WRITERS)


def export(
    controller: Controller | PathLike,
    output: PathLike,
    *,
    precision: str = "double",
    env: EnvLike | None = None,
) -> None:
    """Write .csv, .npy, .json, .mat, .h, .py or .onnx. `precision` may be "float" for a C header.

    A claim of safety is checked again, and a warning given where it would not hold in the export.
    """
    path = Path(output)
    suffix = format_of(path, FORMATS)
    if precision not in ("float", "double") or (
        precision == "float" and suffix not in (".h", ".onnx")
    ):
        raise DistillError("--precision is double, or float for a C header.")
    float32 = suffix == ".onnx" or precision == "float"
    with writing(path):
        checked = check_stored(open_controller(controller, env), env, float32)
    if suffix == ".npy" and (checked.controller.memory or checked.controller.shield):
        _require_the_plants_limits(checked.controller, env)
    if suffix == ".json":
        # This file keeps its own plant, so its claim must hold for that one too.
        _restated(checked if env is None else check_stored(checked.controller, None)).save(path)
    elif suffix == ".h":
        write_atomically(path, to_c_header(checked, path.stem, precision))
    else:
        write_atomically(path, _WRITERS[suffix](checked))


def _require_the_plants_limits(controller: Controller, env: EnvLike | None) -> None:
    """A memory and a shield go by the clipped actions, so other limits would change them."""
    source = plant_for(controller) if env is None else resolve_env(env)
    theirs = source and interface_of(source)
    if theirs and not np.array_equal(theirs.actions.limits, controller.action.limits):
        part = "memory" if controller.memory else "shield"
        raise DistillError(
            f"This law's {part} depends on its action limits, which are not those of "
            f"{theirs.name}, and an NPY file cannot hold them. Export it to .csv or .mat."
        )


def _restated(checked: Checked) -> Controller:
    """With the verdict just found in its metrics, in place of the stored one."""
    stale = {field.name for field in fields(Statement)}
    metrics = {key: value for key, value in checked.controller.metrics.items() if key not in stale}
    return replace(
        checked.controller,
        metrics=metrics | (asdict(checked.statement) if checked.statement else {}),
    )
