"""TorchScript and torch.export archives. They hold programs, so they are opened only on trust."""

import logging
import warnings
import zipfile
from pathlib import Path

import torch

from distill.core.errors import DistillError
from distill.core.settings import TeacherOptions
from distill.core.spaces import Interface
from distill.teachers.callables import adapt
from distill.teachers.checkpoints import check_archive
from distill.teachers.teacher import Stored, guess_of_units


def read_program(path: Path, kind: str, env: Interface | None, options: TeacherOptions) -> Stored:
    if not options.trust:
        raise DistillError(
            f"it is a {kind} archive, which holds a program. Pass --trust to run it."
        )
    if env is None:
        raise DistillError(f"a {kind} archive needs its environment to be given.")
    with zipfile.ZipFile(path) as archive:
        check_archive(archive)
    logging.getLogger("torch.export").setLevel(logging.ERROR)  # it logs tracebacks, then raises
    with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
        if kind == "TorchScript":
            module = torch.jit.load(file, map_location="cpu").eval()
        else:
            module = torch.export.load(file).module()
    return Stored(adapt(module, env, path.name), None, "clip", guesses=guess_of_units(module))
