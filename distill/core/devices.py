"""Choosing the torch device, and the amount of work that suits it."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from distill.core.errors import DistillError
from distill.core.progress import note

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
# Operations for each CPU thread. A GPU takes seconds to start and to compile for, and each of its
# small operations is slower than the CPU's, so a search that is smaller ends sooner on the CPU.
REPAYS_A_GPU = 1e11
_LEAST_FREE = 2 << 30  # bytes, without which `auto` leaves a GPU to whoever is using it


def check_device(name: str) -> None:
    """Refuse a missing device. Those that always exist pass without the wait for torch."""
    if name not in ("auto", "cpu"):
        resolve_device(name)


def resolve_device(name: str, work: float = 0.0) -> "torch.device":
    """`auto` is a GPU only for so many operations of batched `work` that it repays its start."""
    import torch

    if name == "auto":
        name = "cuda" if work > REPAYS_A_GPU * torch.get_num_threads() and _has_room() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::(\d+))?", name)
    if not match:
        raise DistillError(f"--device takes auto, cpu, cuda or cuda:N; got {name!r}.")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise DistillError(f"--device {name}: torch sees {count} CUDA devices. Try --device cpu.")
    return torch.device("cuda", index)


def _has_room() -> bool:
    import torch

    if not torch.cuda.is_available():
        return False
    try:
        if torch.cuda.mem_get_info(0)[0] >= _LEAST_FREE:
            torch.ones(1, device="cuda:0").item()  # fails on a card that this torch does not serve
            return True
    except RuntimeError:
        pass
    note("The GPU is full or does not start, so the search runs on the CPU.")
    return False


def breadth(device: "torch.device") -> int:
    """How many times the CPU's candidates, and its starts, a search takes to fill the device."""
    return 1 if device.type == "cpu" else 4


class Chunks:
    """Works through rows a chunk at a time. Chunks halve for good when a GPU runs out of memory."""

    def __init__(self, size: int) -> None:
        self.size = max(size, 1)

    def map(self, work: Callable[[slice], T], rows: int) -> list[T]:
        import torch

        results, done = [], 0
        while done < rows:
            size = min(self.size, rows - done)
            try:
                results.append(work(slice(done, done + size)))
                done += size
            except torch.OutOfMemoryError:
                if size == 1:
                    raise DistillError(
                        "The GPU is out of memory, even for the smallest batch. "
                        "Free some of it, or use --device cpu."
                    ) from None
                self.size = size // 2
        return results
