"""A controller from what a user gave: the object, its file, or a bare matrix with an ENV."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from distill.core.errors import DistillError
from distill.core.files import read_text, require_file
from distill.core.spaces import Actions, Interface
from distill.laws.controller import Controller, controller_of, load
from distill.laws.inputs import protect_inputs, with_inputs
from distill.laws.law import Law
from distill.loops.closed_loop import ClosedLoop
from distill.loops.linearisation import operating_point
from distill.plants.plant import Plant
from distill.readers.matrices import MAX_BYTES, SUFFIXES, Matrix, one_law, read_limits, read_matrix
from distill.readers.states import parse_numbers
from distill.readers.tables import real_array
from distill.task.sources import (
    EnvLike,
    Source,
    env_record,
    interface_of,
    need_plant,
    protect_module,
    resolve_env,
    source_for,
)


def is_controller(subject: Any) -> bool:
    """For a command that takes a controller or else an environment."""
    if not isinstance(subject, str | os.PathLike):
        return isinstance(subject, Controller)
    if Path(subject).suffix.lower() in (".json", *SUFFIXES):
        return True
    return os.path.isfile(subject) and read_text(Path(subject)).lstrip().startswith("{")  # noqa: PTH113


def open_controller(
    given: Any, env: EnvLike | None = None, env_kwargs: dict[str, Any] | None = None
) -> Controller:
    """The files that it names count as inputs, whether or not they are read."""
    controller = given if isinstance(given, Controller) else _read(given, env, env_kwargs)
    protect_inputs(controller)
    protect_module(controller.env.get("name"))
    return controller


def _read(given: Any, env: EnvLike | None, env_kwargs: dict[str, Any] | None) -> Controller:
    if not isinstance(given, str | os.PathLike):
        raise DistillError(f"Expected a controller or its file; got a {type(given).__name__}.")
    path = Path(given)
    if path.suffix.lower() not in SUFFIXES:
        return load(path)
    require_file(path, MAX_BYTES)
    if env is None:
        raise DistillError(f"{path} is a bare matrix. Say what it controls with --env.")
    source = resolve_env(env, env_kwargs)
    interface = interface_of(source)
    matrix, actions = read_matrix(path, interface), read_limits(path, interface.actions)
    return with_inputs(_bare(matrix, source, replace(interface, actions=actions)), [path])


def from_matrix(matrix: Any, env: EnvLike, env_kwargs: dict[str, Any] | None) -> Controller:
    values = real_array(parse_numbers(matrix, "matrix", flat=False), "matrix")
    source = resolve_env(env, env_kwargs)
    interface = interface_of(source)
    return _bare(one_law(values, interface, "matrix"), source, interface)


def _bare(matrix: Matrix, source: Source, interface: Interface) -> Controller:
    values = matrix.values
    law = (Law.of_blocks if values.ndim == 3 else Law.of)(values, interface.actions)
    law = law.with_memory(matrix.memory)
    if matrix.may_be_a_gain and isinstance(source, Plant):
        as_read, negated = (
            operating_point(ClosedLoop(source, each)).spectral_radius()
            for each in (law, Law.of(-values, interface.actions))
        )
        if negated < 1 <= as_read:
            raise DistillError(
                f"The matrix has no bias column, and looks like a gain K: {source.name} is "
                "unstable under u = W x, and stable under u = -W x. Give W = -K, or add the bias."
            )
    return controller_of(law, interface, env=env_record(source), shield=matrix.shield)


def controlled_plant(given: Any, env: EnvLike | None, purpose: str) -> tuple[Controller, Plant]:
    """A controller and its plant, whose limits are narrowed to the controller's own."""
    controller = open_controller(given, env)
    # Only a plant will do, and a recipe for anything else is refused before it is run.
    plant = need_plant(source_for(controller, env, None, trust=True), purpose)
    controller.check_fits(plant.interface)
    return controller, within_limits_of(controller, plant)


def within_limits_of(controller: Controller, plant: Plant) -> Plant:
    theirs = plant.interface.actions
    limits = Actions.box(theirs.apply(controller.action.low), theirs.apply(controller.action.high))
    return replace(plant, interface=replace(plant.interface, actions=limits))
