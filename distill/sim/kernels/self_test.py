"""No compiled kernel is relied on before it has given torch's results on this machine."""

from collections.abc import Callable
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor

from distill.core.errors import first_line, warn

K = TypeVar("K")
_TOLERANCE = 1e-3  # of a figure's own size plus the typical size in its row
# A start that lies on a switch or an edge may round to either side. So a few may differ.
_MOST_APART = 0.1


def self_tested(build: Callable[[], K], reference: K, trial: Callable[[K], Tensor]) -> K:
    """The built kernel, or the reference if that cannot be built or its `trial` differs.

    A trial gives rows [·, cases] of one kind of figure each.
    """
    expected = trial(reference)
    try:
        kernel = build()
        if _agree(trial(kernel), expected):
            return kernel
        problem = "disagrees with torch"
    except Exception as error:  # a compiler may be missing, or fail in any way
        problem = f"cannot be built ({first_line(error)})"
    warn_once(f"A fused kernel for {expected.device} {problem}. Going on with torch, more slowly.")
    return reference


warn_once = cache(warn)


def _agree(ours: Tensor, expected: Tensor) -> bool:
    sizes = expected.abs().nan_to_num(0, 0)
    typical = sizes.sort(1).values[:, sizes.shape[1] // 2, None]
    near = (ours - expected).abs() <= _TOLERANCE * (sizes + typical) + torch.finfo(ours.dtype).eps
    apart = ~near & (ours.isfinite() | expected.isfinite())
    return bool(apart.double().mean(1).max() <= _MOST_APART)
