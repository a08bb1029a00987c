"""The classes that a pickle may name. Nothing else in one is ever called."""

import pickle
import re
from collections import OrderedDict
from typing import Any

import numpy as np


class Inert:
    """Stands in for an allowed class: it keeps the attributes and has none of the behaviour."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.__dict__.update(state if isinstance(state, dict) else {})


def _numeric_dtype(*args: Any) -> np.dtype:
    """An array of objects could be given arbitrary pointers as its bytes."""
    dtype = np.dtype(*args)
    if dtype.kind not in "biuf":
        raise pickle.UnpicklingError(f"it holds an array of {dtype}, not of numbers")
    return dtype


_FUNCTIONS = {
    "multiarray.scalar": np.float64(0).__reduce__()[0],
    "multiarray._reconstruct": np.zeros(0).__reduce__()[0],
    "numeric._frombuffer": np.zeros(1).__reduce_ex__(5)[0],
}
_RECORDS = (
    "argparse.Namespace",
    "types.SimpleNamespace",
    "pathlib.PosixPath",
    "pathlib.WindowsPath",
    "gym.wrappers.normalize.RunningMeanStd",
    "gymnasium.wrappers.normalize.RunningMeanStd",
    "gymnasium.wrappers.utils.RunningMeanStd",
    "stable_baselines3.common.running_mean_std.RunningMeanStd",
    "tianshou.utils.statistics.RunningMeanStd",
    "__main__.RunningMeanStd",
)
ALLOWED: dict[str, Any] = {
    **{f"numpy.{core}.{name}": f for core in ("core", "_core") for name, f in _FUNCTIONS.items()},
    **dict.fromkeys(_RECORDS, Inert),
    "numpy.ndarray": np.ndarray,
    "numpy.dtype": _numeric_dtype,
}
NUMERIC_DTYPES = list({type(np.dtype(code)) for code in "?bhilqBHILQefd"})
_AROUND_STATISTICS = re.compile(
    r"stable_baselines3?\.[\w.]+\.(VecNormalize|RunningMeanStd)"
    r"|gym(nasium)?\.(spaces\.\w+|utils\.seeding)\.[\w.]+|numpy\.random\.[\w.]+"
)


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        full = f"{module}.{name}"
        allowed = ALLOWED | {"collections.OrderedDict": OrderedDict, "_codecs.encode": str.encode}
        if full not in allowed and not _AROUND_STATISTICS.fullmatch(full):
            raise pickle.UnpicklingError(f"it names {full}, which is not an allowed class")
        return allowed.get(full, Inert)
