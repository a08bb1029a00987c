"""`export`: write a controller in the format that a file's extension asks for. Needs no torch."""

import os
from collections.abc import Callable
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import cast, get_args

import numpy as np

from distill.core.errors import DistillError
from distill.core.files import PathLike, format_of, write_atomically, writing
from distill.core.progress import note
from distill.exporting.c import integer
from distill.exporting.c.header import to_c_header
from distill.exporting.c.self_test import check_self_test, to_self_test
from distill.exporting.csv import to_csv
from distill.exporting.mat import to_mat
from distill.exporting.npy import to_npy
from distill.exporting.onnx import to_onnx
from distill.exporting.python_module import to_python
from distill.laws.controller import Controller
from distill.task.controllers import open_controller
from distill.task.sources import EnvLike, interface_of, plant_for, resolve_env
from distill.verification.deployed import Deployment, Precision
from distill.verification.stored import Checked, check_stored
from distill.verification.verdicts import Statement

_TABLES: dict[str, Callable[[Checked], str | bytes]] = {
    ".csv": to_csv,
    ".npy": to_npy,
    ".mat": to_mat,
}
_PRECISIONS = {".h": get_args(Precision), ".py": ["double"], ".onnx": ["double", "float"]}  # code
FORMATS = (".json", ".h", *_TABLES, ".py", ".onnx")


def export(
    controller: Controller | PathLike,
    output: PathLike,
    *,
    precision: str = "double",
    self_test: PathLike | None = None,
    env: EnvLike | None = None,
) -> None:
    """Write .csv, .npy, .json, .mat, .h, .py or .onnx.

    A C header's `precision` is "double", "float" or "fixed", and `self_test` names a .c file to
    write with it. A claim of safety is checked again. For code, that is with its rounding, and it
    is an error if the claim holds only without.
    """
    if not isinstance(self_test, str | os.PathLike | None):
        raise DistillError("--self-test takes the name of a .c file.")
    path, test = Path(output), None if self_test is None else Path(self_test)
    suffix = format_of(path, FORMATS)
    if precision not in _PRECISIONS.get(suffix, ["double"]):
        raise DistillError(
            f"--precision {precision} is for a C header, not for {suffix}."
            if precision in get_args(Precision)
            else f"--precision is double, float or fixed; got {precision!r}."
        )
    if test:
        check_self_test(path, test)
    with writing(path, test):
        opened = open_controller(controller, env)
        if suffix not in _PRECISIONS:
            _write_numbers(check_stored(opened, env), path, env)
            return
        deployment = Deployment(opened, env)
        checked, code = deployment.check(
            cast(Precision, "float" if suffix == ".onnx" else precision)
        )
        contents: dict[Path, str | bytes] = {}
        if suffix == ".h":
            contents[path] = to_c_header(checked, code, path.stem)
        else:
            contents[path] = to_python(checked) if suffix == ".py" else to_onnx(checked, code)
        if test:
            contents[test] = to_self_test(opened, code, deployment.box, path.name)
    for file, content in contents.items():
        write_atomically(file, content)
    if code.integers:
        for key, text in integer.facts(opened, code.integers).items():
            note(f"{key.capitalize()}: {text}.")


def _write_numbers(checked: Checked, path: Path, env: EnvLike | None) -> None:
    suffix = path.suffix.lower()
    if suffix == ".npy" and (checked.controller.memory or checked.controller.shield):
        _require_the_plants_limits(checked.controller, env)
    if suffix == ".json":
        # This file keeps its own plant, so its claim must hold for that one too.
        _restated(checked if env is None else check_stored(checked.controller, None)).save(path)
    else:
        write_atomically(path, _TABLES[suffix](checked))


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
