"""Choosing the torch device."""

import re
from typing import TYPE_CHECKING

from distill.core.errors import DistillError

if TYPE_CHECKING:
    import torch


def check_device(name: str) -> None:
    """Refuse a missing device. Those that always exist pass without the wait for torch."""
    if name not in ("auto", "cpu"):
        resolve_device(name)


def resolve_device(name: str) -> "torch.device":
    import torch

    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::(\d+))?", name)
    if not match:
        raise DistillError(f"--device takes auto, cpu, cuda or cuda:N; got {name!r}.")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise DistillError(f"--device {name}: torch sees {count} CUDA devices. Try --device cpu.")
    return torch.device("cuda", index)
