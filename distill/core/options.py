"""The options of each command, from which its flags and its function's docstring are made.

The schemas here declare the parameters that a function names in its signature. Those may be Python
objects, so they are checked where they are opened. The default of an `output` is the command
line's alone. Every other option is a field in `settings.py`.
"""

import inspect
import textwrap
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from distill.core import settings
from distill.core.flags import HARDWARE, LOG, MAIN, Option, flags_of
from distill.core.schema import Schema
from distill.core.wording import with_keywords

Function = TypeVar("Function", bound=Callable[..., Any])

_Teacher = Annotated[
    Any, Option("The trained controller. A built-in plant has its own.", MAIN, "PATH")
]
_OtherTeacher = Annotated[Any, Option("In place of the teacher stored with it.", MAIN, "PATH")]
_OtherEnv = Annotated[
    Any, Option("In place of the environment stored with it. A bare matrix needs one.", MAIN, "ENV")
]
_State = Annotated[
    Any,
    Option(
        'A start such as "0.1,0" or "angle=0.1,rate=0", or a CSV or NPY file of them.',
        MAIN,
        "STATE",
    ),
]


def _output(text: str, default: str | None = None) -> Option:
    return Option(text, default=default, spelling="-o --output")


class FitArguments(Schema):
    teacher: _Teacher = None
    output: Annotated[Path | None, _output("Where to save it.", "controller.json")] = None
    data: Annotated[
        Path | None,
        Option(
            "Fit a log (CSV, xlsx, Parquet, NPZ, HDF5 or MAT) instead of episodes. "
            "ENV is then optional.",
            LOG,
        ),
    ] = None
    actions: Annotated[
        list[str] | None,
        Option("The log's action columns.", LOG, default="u*, action*; with no header, the last"),
    ] = None


class RefineArguments(Schema):
    output: Annotated[Path | None, _output("Where to save it.", "NAME.refined.json")] = None
    env: _OtherEnv = None
    teacher: _OtherTeacher = None
    state: _State = None


class EvaluateArguments(Schema):
    state: _State = None
    trajectories: Annotated[Path | None, Option("Write every step to this CSV file.")] = None
    env: _OtherEnv = None
    teacher: _Teacher = None
    noise: Annotated[
        Any,
        Option("Gaussian sensor noise: one standard deviation, or one per state.", HARDWARE, "SD"),
    ] = None
    parameters: Annotated[
        Any,
        Option('Values for those that have a range, as in "mass=0.02".', HARDWARE, "NAME=X[,…]"),
    ] = None


class CompareArguments(Schema):
    output: Annotated[Path | None, _output("Also write the table, as .csv, .md or .tex.")] = None
    env: _OtherEnv = None
    teacher: _OtherTeacher = None


class ShieldArguments(Schema):
    output: Annotated[Path | None, _output("Where to save it.", "NAME.shielded.json")] = None
    env: _OtherEnv = None
    teacher: _OtherTeacher = None


class CertifyArguments(Schema):
    env: _OtherEnv = None


class FalsifyArguments(Schema):
    teacher: _Teacher = None


class ExportArguments(Schema):
    output: Annotated[
        Path | None, _output(".csv, .npy, .json, .mat, .h, .py or .onnx.", "CSV on stdout")
    ] = None
    precision: Annotated[
        Literal["double", "float", "fixed"],
        Option("The number type of a C header. fixed is 32-bit integers."),
    ] = "double"
    self_test: Annotated[
        Path | None, Option("With a C header, also write this .c file, to run on the board.")
    ] = None
    env: _OtherEnv = None


class ReportArguments(Schema):
    output: Annotated[Path, _output(".html, .png, .svg or .pdf.")] = Path("report.html")
    env: _OtherEnv = None
    teacher: _OtherTeacher = None


class TrainArguments(Schema):
    output: Annotated[Path | None, _output("The teacher file to write.", "teacher.safetensors")] = (
        None
    )
    seed: settings.SeedOption = 0


_OPENING = settings.Workers, settings.TeacherOptions, settings.EnvOptions
SCHEMAS: dict[str, tuple[type[Schema], ...]] = {
    "fit": (FitArguments, settings.LogOptions, settings.FitSettings, *_OPENING, settings.Compute),
    "refine": (
        RefineArguments,
        settings.Where,
        settings.SamplingSettings,
        *_OPENING,
        settings.Compute,
    ),
    "evaluate": (settings.EvaluateSettings, EvaluateArguments, *_OPENING),
    "compare": (CompareArguments, settings.RunSettings, *_OPENING),
    "certify": (settings.CertifySettings, CertifyArguments),
    "shield": (ShieldArguments, settings.ShieldSettings, settings.TeacherOptions),
    "falsify": (
        FalsifyArguments,
        settings.FalsifySettings,
        settings.TeacherOptions,
        settings.EnvOptions,
    ),
    "export": (ExportArguments,),
    "report": (ReportArguments, settings.RunSettings, *_OPENING),
    "train": (TrainArguments, settings.TrainSettings, settings.Workers, settings.EnvOptions),
}


def lists_options(function: Function) -> Function:
    """End the docstring of a command's function with the keywords that its `**options` takes."""
    named = inspect.signature(function).parameters
    flags = [flag for flag in flags_of(SCHEMAS[function.__name__]) if flag.keyword not in named]
    lines = [inspect.cleandoc(function.__doc__ or "")]
    for heading, section in groupby(flags, lambda flag: flag.option.heading):
        lines += ["", f"{heading}:", ""]
        for flag in section:
            choices = f" ({', '.join(flag.choices)})" if flag.choices else ""
            letter = f"={flag.metavar}" if len(flag.metavar or "") == 1 else ""  # help may cite it
            entry = f"- `{flag.as_keyword}{letter}`{choices}: {with_keywords(flag.help)}"
            lines += textwrap.wrap(entry, 96, subsequent_indent="  ")
    function.__doc__ = "\n".join(lines)
    return function
