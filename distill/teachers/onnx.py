"""ONNX graphs, run by onnxruntime on the CPU."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distill.core.errors import DistillError, import_extra
from distill.core.spaces import Interface
from distill.teachers.teacher import Stored

_TYPES = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(float16)": np.float16}


def read_onnx(path: Path, env: Interface | None) -> Stored:
    runtime = import_extra("onnxruntime", "onnx", "Reading an ONNX file")
    runtime.disable_telemetry_events()
    settings = runtime.SessionOptions()
    settings.log_severity_level, settings.intra_op_num_threads = 4, 1
    session = runtime.InferenceSession(str(path), settings, providers=["CPUExecutionProvider"])
    if len(session.get_inputs()) != 1:
        inputs = ", ".join(item.name for item in session.get_inputs())
        raise DistillError(
            f"it has several inputs ({inputs}), as a recurrent policy or one on Dict observations "
            "does; a teacher takes one vector."
        )
    (source,) = session.get_inputs()
    if source.type not in _TYPES:
        raise DistillError(f"its input is {source.type}; a teacher takes floating-point numbers.")
    batched = len(source.shape) > 1
    rest = source.shape[batched:]
    if sum(isinstance(size, int) and size > 1 for size in rest) > 2:
        raise DistillError(f"its input {source.shape} is an image; a linear law needs a vector.")
    known = all(isinstance(size, int) for size in rest)
    row_shape = (
        rest if known else [size if isinstance(size, int) else 1 for size in rest[:-1]] + [-1]
    )
    fixed = source.shape[0] if batched and isinstance(source.shape[0], int) else None
    width = math.prod(rest) if known else None

    def run(rows: np.ndarray, names: list[str] | None) -> list[np.ndarray]:
        """Outputs as [len(rows), ·]. A fixed batch is padded where the rows do not fill it."""
        padded = np.resize(rows, (fixed or len(rows), rows.shape[1])).astype(_TYPES[source.type])
        shaped = padded.reshape(len(padded), *row_shape)
        results = session.run(names, {source.name: shaped if batched else shaped[0]})
        sizes = (np.size(result) // len(padded) for result in results)
        pairs = zip(results, sizes, strict=True)
        return [np.resize(result, (len(padded), size))[: len(rows)] for result, size in pairs]

    names = [item.name for item in session.get_outputs()]
    name = names[0]
    if len(names) > 1:
        name = _action_output(
            names, run(np.zeros((1, width or (env.states if env else 1))), None), env
        )

    def network(x: Tensor) -> Tensor:
        rows, size = x.cpu().numpy(), fixed or (len(x) if batched else 1)
        parts = [run(rows[at : at + size], [name])[0] for at in range(0, len(rows), size)]
        return torch.from_numpy(np.concatenate(parts).astype(float))

    chosen = [f"that its output {name!r} is the action"] * (len(names) > 1)
    return Stored(network, width, "clip", assumed=(*chosen, "squash"))


def _action_output(names: list[str], results: list[Any], env: Interface | None) -> str:
    """The output of the right size, going by names where several have it, then by order."""

    def rank(index: int) -> tuple[bool, bool, bool]:
        name, result = names[index].lower(), results[index]
        choice = env is not None and env.actions.discrete and result.dtype.kind == "i"
        fits = env is None or choice or result.shape[1] == env.actions.size
        other = bool(re.search(r"val|prob|std|entropy|^q\d?$|^vf?$", name))
        return not fits, other, not re.search(r"act|mean|mu|logit", name)

    return names[min(range(len(names)), key=rank)]
