"""Choosing the torch device."""

import re

import torch

from distill.core.errors import DistillError


def resolve_device(name: str) -> torch.device:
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
