"""The classes that a pickle may name. Nothing else in one is ever called."""

import pickle
import re
from collections import OrderedDict, deque
from typing import Any

import numpy as np


class Inert:
    """Stands in for a class: it keeps what it is given, and has none of the behaviour."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "Inert":
        self = super().__new__(cls)
        vars(self).update(enumerate(args))  # type: ignore[arg-type]
        return self

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {})

    def __setitem__(self, key: Any, value: Any) -> None:
        vars(self)[key] = value

    def __call__(self, *args: Any) -> "Inert":
        return self


def _numeric_dtype(*args: Any) -> np.dtype:
    """An array of objects could be given arbitrary pointers as its bytes."""
    dtype = np.dtype(*args)
    if dtype.kind not in "biuf":
        raise pickle.UnpicklingError(f"it holds an array of {dtype}, not of numbers")
    return dtype


def _jax_array(_build: Any, _arguments: Any, state: Any, _traits: Any) -> np.ndarray:
    """JAX pickles the state of a numpy array."""
    array = np.zeros(0)
    array.__setstate__(state)
    return array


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
    "pathlib._local.PosixPath",  # as Python 3.13 names them
    "pathlib._local.WindowsPath",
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
# torch's own unpickler has the first two already.
_IN_PLAIN_PICKLES = ALLOWED | {
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": str.encode,
    "collections.deque": deque,
    "jax._src.array._reconstruct_array": _jax_array,
    "jax._src.device_array.reconstruct_device_array": _jax_array,
}
_RECORDS_OF_LIBRARIES = re.compile(
    r"stable_baselines3?\.[\w.]+\.(VecNormalize|RunningMeanStd)"
    r"|(gym(nasium)?\.(spaces|utils\.seeding)|numpy\.random|brax|flax|ray\.rllib)\.[\w.]+"
    r"|packaging\.version\.\w+|ray\.cloudpickle\.[\w.]+"  # in RLlib's settings
)


class NotAllowed(pickle.UnpicklingError):
    """Its text is the name of the class or the function."""


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        full = f"{module}.{name}"
        if full not in _IN_PLAIN_PICKLES and not _RECORDS_OF_LIBRARIES.fullmatch(full):
            raise NotAllowed(full)
        return _IN_PLAIN_PICKLES.get(full, Inert)
