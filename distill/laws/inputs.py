"""The files that a controller was made from, which no command writes over."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from distill.core import bundled
from distill.core.files import PathLike, protect, sha256
from distill.laws.controller import Controller


def inputs_of(controller: Controller) -> list[dict[str, Any]]:
    """Each with its `path` and its `sha256`, by which it is known even where it has moved."""
    kept = controller.settings.get("inputs")
    entries = [controller.env, controller.teacher, *(kept if isinstance(kept, list) else ())]
    return [
        each for each in entries if isinstance(each, dict) and isinstance(each.get("path"), str)
    ]


def protect_inputs(controller: Controller) -> None:
    for each in inputs_of(controller):
        protect(Path(each["path"]), each.get("sha256"))


def unless_replaced(given: Controller | PathLike, output: PathLike | None) -> list[Path]:
    """The file of a controller that another is made from. The `output` may be that very file."""
    if isinstance(given, Controller) or (
        output and Path(given).resolve() == Path(output).resolve()
    ):
        return []
    return [Path(given)]


def with_inputs(controller: Controller, paths: Iterable[Path]) -> Controller:
    """Its teacher and its plant have records of their own."""
    known = {each["path"] for each in inputs_of(controller)}
    files = dict.fromkeys(path.resolve() for path in paths if path.is_file())
    new = [
        {"path": str(path), "sha256": sha256(path)}
        for path in files
        if str(path) not in known and not bundled.holds(path)
    ]
    return (
        replace(controller, settings=controller.settings | {"inputs": new}) if new else controller
    )
