"""What engineers constrain: the names of the states, which of them are used, and the bias."""

import numpy as np

from distill.core.errors import DistillError, suggest
from distill.core.settings import FitSettings
from distill.core.spaces import Interface, titled


def named(interface: Interface, settings: FitSettings) -> Interface:
    names = settings.names
    if names is None:
        return interface
    if len(names) != interface.states or len(set(names)) != len(names) or not all(names):
        raise DistillError(
            f"--names needs {interface.states} different names, one per state of "
            f"{interface.name}; got {', '.join(names)}."
        )
    return interface.renamed(names)


def free_columns(interface: Interface, settings: FitSettings) -> np.ndarray:
    """Which columns [n + 1] of the coefficient matrix may be other than zero."""
    names = titled(interface.state_names, interface.titles)
    for name in titled(settings.features or (), interface.titles):
        if name not in names:
            hint = suggest(name, names) or f" The law can read {', '.join(names)}."
            raise DistillError(f"--features: there is no state {name!r}.{hint}")
    used = titled(settings.features or names, interface.titles)
    return np.array([*(name in used for name in names), settings.bias])
