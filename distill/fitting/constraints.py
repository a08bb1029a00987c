"""What engineers constrain: the names of the states, which of them are used, and the bias."""

from dataclasses import replace

import numpy as np

from distill.core.errors import DistillError, suggest
from distill.core.settings import FitSettings
from distill.core.spaces import Interface


def named(interface: Interface, settings: FitSettings) -> Interface:
    names = settings.names
    if names is None:
        return interface
    if len(names) != interface.states or len(set(names)) != len(names) or not all(names):
        raise DistillError(
            f"--names needs {interface.states} different names, one per state of "
            f"{interface.name}; got {', '.join(names)}."
        )
    return replace(interface, state_names=tuple(names))


def free_columns(state_names: tuple[str, ...], settings: FitSettings) -> np.ndarray:
    """Which columns [n + 1] of the coefficient matrix may be other than zero."""
    for name in settings.features or ():
        if name not in state_names:
            hint = suggest(name, state_names) or f" The law can read {', '.join(state_names)}."
            raise DistillError(f"--features: there is no state {name!r}.{hint}")
    used = settings.features or state_names
    return np.array([*(name in used for name in state_names), settings.bias])
