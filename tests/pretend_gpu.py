"""A stand-in for a GPU, which shows what would cross to one and what would wait for it.

Tensors stay on the CPU, and those that were asked for on `cuda` say that they lie there. Mixing
the two kinds fails as it does on a GPU. `test_cuda` counts the waits on a real one.
"""

import contextlib
from collections import Counter
from traceback import walk_stack
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from distill.sim.kernels import rollouts
from distill.sim.kernels.cpu import CpuKernel

CUDA = torch.device("cuda", 0)
READS = {"item", "tolist", "cpu", "equal", "__bool__", "__int__", "__float__", "__index__"}
# These look at values on the host, to size their result or to check for errors.
WAITS = {"nonzero", "unique", "masked_select", "bincount", "quantile", "allclose"}
WAITS |= {f"linalg_{name}" for name in ("eigh", "solve", "inv", "cholesky", "matrix_exp", "svd")}
INDEXING = {"__getitem__", "__setitem__"}


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        made = super().__new__(cls)
        made.named = torch.device(device)
        return made

    device = property(lambda self: self.named)


def _tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors(value)


def _there(value):
    return getattr(value, "on_the_gpu", False)


def _names_cuda(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class PretendGpu(TorchFunctionMode):
    """`crossings` counts transfers and waits, by the line of the product that caused them."""

    def __init__(self):
        super().__init__()
        self.crossings = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if function is torch.device:
            return function(*args, **kwargs)
        tensors = list(_tensors([*args, *kwargs.values()]))
        was = any(map(_there, tensors))
        if function == Tensor.device.__get__ and was:
            return CUDA
        goes = self._destination(name, args, kwargs, was)
        if "generator" in kwargs:
            assert _names_cuda(kwargs["generator"].device) == goes, "the generator's device"
        if was and name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        apart = any(tensor.ndim and not _there(tensor) for tensor in tensors)
        if was and apart and name != "to" and not (name in INDEXING and _there(args[0])):
            raise RuntimeError(f"{name}: expected all tensors to be on the same device")
        moves = name in ("to", "cpu", "as_tensor") and goes != _there(args[0])
        uploads = goes and name in ("tensor", "new_tensor")
        if moves or uploads or (was and (name in READS | WAITS or self._picks(name, args))):
            lines = (f"{frame.f_code.co_filename}:{line}" for frame, line in walk_stack(None))
            self.crossings[next((line for line in lines if "/distill/" in line), "outside")] += 1

        args = ["cpu" if _names_cuda(arg) else arg for arg in args]
        result = function(*args, **{k: "cpu" if _names_cuda(v) else v for k, v in kwargs.items()})
        result = result.clone() if moves else result
        for leaf in _tensors([result] if goes else []):
            leaf.on_the_gpu = True
        return result

    @staticmethod
    def _destination(name, args, kwargs, was):
        named = [kwargs["device"]] if kwargs.get("device") else []
        if name == "to":
            named += [arg for arg in args[1:] if isinstance(arg, str | torch.device | Tensor)]
        return _there(named[0]) or _names_cuda(named[0]) if named else was and name != "cpu"

    @staticmethod
    def _picks(name, args):
        """Indexing waits for a mask, and uploads an index or a value that is not there yet."""
        if name not in INDEXING:
            return False
        for index in args[1] if isinstance(args[1], tuple) else args[1:2]:
            plain = index is None or index is ... or isinstance(index, int | slice)
            if not (plain or (_there(index) and index.dtype != torch.bool and index.ndim)):
                return True
        return name == "__setitem__" and not isinstance(args[2], Tensor)


class Kernel(CpuKernel):
    """In place of Triton's rollouts: one launch, on what lies there already."""

    compiles_in_time = True

    def __call__(self, laws, starts, signals, steps):
        assert all(map(_there, (laws.parameters, starts, signals.keys, signals.courses)))
        with torch._C.DisableTorchFunction():
            results = super().__call__(laws, starts, signals, steps)
        results.on_the_gpu = True
        return results


@contextlib.contextmanager
def pretend_gpu(free=80 << 30):
    cuda = {"is_available": lambda: True, "device_count": lambda: 1}
    cuda["is_current_stream_capturing"] = lambda: False  # Adam asks, where torch is built for CUDA
    with (
        mock.patch.multiple(torch.cuda, mem_get_info=lambda _: (free, 80 << 30), **cuda),
        mock.patch.object(torch, "Generator", Generator),
        mock.patch.object(rollouts, "CudaKernel", Kernel),
        PretendGpu() as mode,
    ):
        yield mode.crossings
