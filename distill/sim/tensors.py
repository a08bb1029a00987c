"""The table of operations on torch tensors."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distill.core import operations as arrays
from distill.core import seeds
from distill.core.operations import UNARY, Extra, Operations


def torch_operations(device: torch.device, dtype: torch.dtype = torch.float64) -> Operations:
    """Vectors lie along the last axis. Each constant goes to the device once."""
    uploaded: dict[int, tuple[np.ndarray, Tensor]] = {}  # holding the array keeps its id unique

    def upload(values: Any) -> Any:
        if not isinstance(values, np.ndarray):
            return values
        if id(values) not in uploaded:
            kind = dtype if values.dtype.kind == "f" else None
            uploaded[id(values)] = values, torch.tensor(values, dtype=kind, device=device)
        return uploaded[id(values)][1]

    def affine(weights: Any, bias: Any, vector: Tensor, extra: Extra = ()) -> Tensor:
        extra = [(upload(rows), values) for rows, values in extra]
        return arrays.affine(upload(weights), upload(bias), vector, extra)

    def room(vector: Tensor, low: np.ndarray, high: np.ndarray, unit: np.ndarray) -> Tensor:
        return (torch.minimum(vector - upload(low), upload(high) - vector) / upload(unit)).amin(-1)

    def rounded(vector: Tensor, steps: np.ndarray, shares: Tensor) -> Tensor:
        return vector.where(upload(steps) == 0, (vector / upload(steps)).round() * upload(steps))

    return {
        **{name: getattr(torch, name) for name in ("add", "mul", "pow", "atan2", *UNARY)},
        **{name: arrays.NUMPY[name] for name in ("part", "scale", "shift", "repeat", "switch")},
        "const": cache(lambda value: torch.tensor(value, dtype=dtype, device=device)),
        "inv": torch.reciprocal,
        "min": torch.minimum,
        "max": torch.maximum,
        "lesser": torch.fmin,
        "greater": torch.fmax,
        "sign": lambda x: x.where(x.isnan(), x.sign()),
        "if_ge": lambda a, b, then, otherwise: torch.where(a >= b, then, otherwise),
        "entries": lambda vector: list(vector.unbind(-1)),
        "join": lambda first, second: torch.cat([first, second], dim=-1),
        "affine": affine,
        "clip": lambda vector, low, high: vector.clamp(upload(low), upload(high)),
        "round": rounded,
        "room": room,
    }


def uniform(keys: Tensor, steps: range, width: int) -> Tensor:
    """`seeds.uniform` on the device of its keys [B], as [len(steps), B, width]."""
    counters = torch.arange(steps.start * width, steps.stop * width, device=keys.device)
    bits = seeds.random_bits(keys[:, None], counters.view(len(steps), 1, width))
    return seeds.to_unit(bits.double())
