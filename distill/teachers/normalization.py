"""VecNormalize statistics, read from their pickle through a list of allowed classes."""

import importlib
import pickle
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from distill.core.errors import DistillError, blame
from distill.core.files import MIB, require_file
from distill.core.progress import note
from distill.teachers.teacher import Normalizer, Options

FILE_NAMES = ("vecnormalize.pkl", "vec_normalize.pkl")
_REAL = re.compile(
    r"numpy (ndarray|dtype)|numpy\._?core\.multiarray (_reconstruct|scalar)"
    r"|numpy\._?core\.numeric _frombuffer|collections OrderedDict|_codecs encode"
)
_INERT = re.compile(
    r"stable_baselines3?\.[\w.]+ (VecNormalize|RunningMeanStd)"
    r"|gym(nasium)?\.(spaces\.\w+|utils\.seeding) [\w.]+|numpy\.random[\w.]* \w+"
)


class _Inert:
    """Stands in for an allowed class: it keeps the attributes and has none of the behaviour."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.__dict__.update(state if isinstance(state, dict) else {})


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if _INERT.fullmatch(f"{module} {name}"):
            return _Inert
        if not _REAL.fullmatch(f"{module} {name}"):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is not an allowed class")
        found = getattr(importlib.import_module(module.replace(".core.", "._core.")), name)
        # An array of objects could be given arbitrary pointers as its bytes.
        return _numeric_dtype if found is np.dtype else found


def _numeric_dtype(*args: Any) -> np.dtype:
    dtype = np.dtype(*args)
    if dtype.kind not in "biuf":
        raise pickle.UnpicklingError(f"it holds an array of {dtype}, not of numbers")
    return dtype


def find_normalizer(
    folders: Sequence[Path], options: Options, why_expected: str | None
) -> Normalizer | None:
    """Read the statistics that `options` names, or else the first in `folders`."""
    if options.normalize is False:
        return None
    if isinstance(options.normalize, str):
        return read_normalizer(Path(options.normalize))
    for path in (folder / name for folder in folders for name in FILE_NAMES):
        if path.is_file():
            if normalizer := read_normalizer(path):
                note(f"Normalising the teacher's observations with {path}.")
            return normalizer
    if why_expected:
        raise DistillError(
            f"{why_expected}, and there is no {FILE_NAMES[0]}. Name that file with --normalize, "
            "or go on without it with --no-normalize."
        )
    return None


def read_normalizer(path: Path) -> Normalizer | None:
    """None where only rewards were normalised."""
    require_file(path, 64 * MIB)
    with blame(f"{path} is not a readable VecNormalize file"), path.open("rb") as file:
        saved = _Unpickler(file).load()
        if not saved.norm_obs:
            return None
        if isinstance(saved.obs_rms, dict):
            raise ValueError("it is for Dict observations")
        mean, variance = (
            np.array(v, float).ravel() for v in (saved.obs_rms.mean, saved.obs_rms.var)
        )
        if mean.shape != variance.shape or not np.isfinite([mean, np.sqrt(variance)]).all():
            raise ValueError("its statistics are not finite")
        return Normalizer(mean, variance, float(saved.epsilon), float(saved.clip_obs))
