"""ONNX files. A chain of layers is read into torch, and any other graph runs in onnxruntime."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distill.core.errors import DistillError, import_extra
from distill.core.files import require_file
from distill.core.settings import TeacherOptions
from distill.core.spaces import Interface
from distill.readers.containers import check_unpacked
from distill.teachers.checkpoints import MAX_BYTES
from distill.teachers.onnx_chain import read_chain
from distill.teachers.teacher import Confidence, Stored, guess_of_units, probe_inputs

_TYPES = {1: np.float32, 10: np.float16, 11: np.float64}  # by ONNX's numbers
_MASKS = "action_masks"  # ML-Agents' input that rules choices out; ones allow them all
# These two export a Gaussian, and map its mean from ±1 to the limits outside the graph.
_RLLIB_NAMES = {("obs", "output"), ("obs", "action_dist_inputs")}
_RL_GAMES_NAMES = {"mu", "log_std", "value"}


def read_onnx(path: Path, env: Interface | None, options: TeacherOptions) -> Stored:
    onnx = import_extra("onnx", "onnx", "Reading an ONNX file")
    model = onnx.load(path, "protobuf", load_external_data=False)
    if not model.opset_import or not model.graph.output:
        raise ValueError("it has no outputs, or no version")
    companions = _external_files(model.graph, path)
    onnx.load_external_data_for_model(model, str(path.parent))
    _check_metadata({entry.key: entry.value for entry in model.metadata_props}, options)
    graph, idle = model.graph, _passed_through(model.graph)
    names = [item.name for item in graph.output if item.name not in idle]
    source = _observation_input(graph, idle)
    try:
        session, refusal = _Session(path, graph, source), None
        sample = session.run(np.zeros((1, session.width or (env.states if env else 1))), names)
    except DistillError:
        raise
    except Exception as error:  # it refuses old versions that are easy to read as a chain
        session, sample, refusal = None, None, error
    name = _action_output(names, sample, env)
    chain = read_chain(onnx, graph, source.name, name)
    network: Callable[[Tensor], Tensor]
    if chain and (session is None or _agree(chain, _Output(session, name), chain.inputs)):
        network, width = chain, chain.inputs
    elif session is not None:
        last = next((node.op_type for node in graph.node if name in node.output), "")
        network, width = _Output(session, name, last == "Tanh"), session.width
        _refuse_if_rows_interact(network, width or (env.states if env else 1))
    else:
        raise ValueError(refusal)
    chosen = (f"that its output {name!r} is the action",) if len(names) > 1 else ()
    stored = Stored(
        network,
        width,
        "clip",
        guesses=guess_of_units(network),
        assumed=chosen,
        companions=companions,
    )
    outputs = sample[names.index(name)].shape[1] if sample else 0
    doubled = bool(env and not env.actions.discrete and outputs == 2 * env.actions.size)
    from_rllib = doubled and (source.name, name) in _RLLIB_NAMES
    if from_rllib or set(names) == _RL_GAMES_NAMES:
        guesses = {"squash": Confidence.USUAL}
        return replace(stored, squash="rescale", guesses=guesses, means_first=from_rllib)
    if any(re.search("std|sigma", other) for other in names) and re.search("mean|mu", name):
        return replace(stored, guesses={"squash": Confidence.OPEN})  # a mean is no action yet
    return stored


def _check_metadata(metadata: dict[str, str], options: TeacherOptions) -> None:
    """Some environments apply such a scaling themselves, and a robot needs it applied."""
    scale = metadata.get("action_scale")
    offset = metadata.get("action_offset", metadata.get("default_joint_pos"))
    if (scale or offset) and not (options.action_scale or options.action_offset):
        given = {"--action-scale": scale, "--action-offset": offset}
        flags = " ".join(f'{flag} "{value[:400]}"' for flag, value in given.items() if value)
        raise DistillError(
            f"its metadata scale its output. To apply that, pass {flags}. "
            "If the environment applies it, pass --action-scale 1."
        )


def _passed_through(graph: Any) -> set[str]:
    """The inputs that no computation reads, and the outputs that only hand one of them back."""
    copies = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Identity"}

    def original(name: str) -> str:
        for _ in copies:
            name = copies.get(name, name)
        return name

    read = {
        original(name) for node in graph.node if node.op_type != "Identity" for name in node.input
    }
    idle = {item.name for item in graph.input} - read
    return idle | {item.name for item in graph.output if original(item.name) in idle}


def _external_files(graph: Any, path: Path) -> tuple[Path, ...]:
    entries = [entry for item in graph.initializer for entry in item.external_data]
    files = sorted({path.parent / entry.value for entry in entries if entry.key == "location"})
    for file in files:
        require_file(file, MAX_BYTES)
    check_unpacked(sum(file.stat().st_size for file in files), MAX_BYTES, "it")
    return tuple(files)


def _shape(item: Any) -> list[int | None]:
    return [
        size.dim_value if size.dim_value > 0 else None for size in item.type.tensor_type.shape.dim
    ]


def _observation_input(graph: Any, idle: set[str]) -> Any:
    constants = {item.name for item in graph.initializer}
    inputs = [item for item in graph.input if item.name not in constants | idle | {_MASKS}]
    if len(inputs) != 1:
        raise DistillError(
            f"it has several inputs ({', '.join(item.name for item in inputs)}), as a recurrent "
            "policy or one on Dict observations does; a teacher takes one vector."
        )
    (source,) = inputs
    if source.type.tensor_type.elem_type not in _TYPES:
        raise DistillError("its input is not of floating-point numbers, as a teacher's must be.")
    if sum((size or 1) > 1 for size in _shape(source)[1:]) > 2:
        raise DistillError(f"its input {_shape(source)} is an image; a linear law needs a vector.")
    return source


class _Session:
    def __init__(self, path: Path, graph: Any, source: Any) -> None:
        runtime = import_extra("onnxruntime", "onnx", "Reading an ONNX file")
        runtime.disable_telemetry_events()
        settings = runtime.SessionOptions()
        settings.log_severity_level, settings.intra_op_num_threads = 4, 1
        self._session = runtime.InferenceSession(str(path), settings, ["CPUExecutionProvider"])
        self._name, self._type = source.name, _TYPES[source.type.tensor_type.elem_type]
        constants = {item.name for item in graph.initializer}
        self._others = [item for item in graph.input if item.name not in constants | {source.name}]
        shape = _shape(source)
        self._batched = len(shape) > 1
        self.batch = shape[0] if self._batched else 1  # None where it takes any number of rows
        rest = shape[self._batched :]
        self.width = None if None in rest else math.prod(size or 1 for size in rest)
        self._row = rest if self.width else [size or 1 for size in rest[:-1]] + [-1]

    def run(self, rows: np.ndarray, names: list[str]) -> list[np.ndarray]:
        """Outputs as [len(rows), ·]. A fixed batch is padded where the rows do not fill it."""
        count = self.batch or len(rows)
        shaped = (
            np.resize(rows, (count, rows.shape[1])).astype(self._type).reshape(count, *self._row)
        )
        feed = {self._name: shaped if self._batched else shaped[0]}
        for item in self._others:
            kind = _TYPES.get(item.type.tensor_type.elem_type, np.int64)
            feed[item.name] = np.ones([size or count for size in _shape(item)], kind)
        results = self._session.run(names, feed)
        return [np.resize(out, (count, np.size(out) // count))[: len(rows)] for out in results]


@dataclass(frozen=True)
class _Output:
    """One output of a graph, as a network."""

    session: _Session
    name: str
    ends_in_tanh: bool = False
    batch: int | None = None

    def __call__(self, x: Tensor) -> Tensor:
        rows, size = x.cpu().numpy(), self.batch or self.session.batch or len(x)
        starts = range(0, len(rows), size)
        parts = [self.session.run(rows[at : at + size], [self.name])[0] for at in starts]
        return torch.from_numpy(np.concatenate(parts).astype(float))


def _refuse_if_rows_interact(network: _Output, width: int) -> None:
    if _agree(network, network, width) and not _agree(network, replace(network, batch=1), width):
        raise DistillError(
            "its action for one observation depends on the rest of the batch, as after dynamic "
            "quantisation. Give --teacher the model as it was before that."
        )


def _agree(
    ours: Callable[[Tensor], Tensor], theirs: Callable[[Tensor], Tensor], width: int
) -> bool:
    """A graph may reshape or broadcast in a way that its chain does not show."""
    probe = probe_inputs(width)
    probe = torch.cat([probe, 30 * probe])
    try:
        mine, reference = ours(probe).double(), theirs(probe)
    except Exception:  # the graph does not even take that width
        return False
    near = 1e-4 * reference.abs().max().item()
    return mine.shape == reference.shape and torch.allclose(mine, reference, 1e-4, near)


def _action_output(names: list[str], results: list[Any] | None, env: Interface | None) -> str:
    """The output of the right size, going by names where several have it, then by order."""

    def rank(index: int) -> tuple[bool, ...]:
        name, fits = names[index].lower(), True
        if results is not None and env is not None and env.actions.size:
            choice = env.actions.discrete and results[index].dtype.kind == "i"
            fits = choice or results[index].shape[1] == env.actions.size
        other = bool(
            re.search(r"val|prob|std|sigma|entropy|^q\d?$|^vf?$|shape|version|memory", name)
        )
        return (
            not fits,
            other,
            "deterministic" not in name,
            not re.search(r"act|mean|mu|logit", name),
        )

    return names[min(range(len(names)), key=rank)]
