"""The teacher files that `distill train` writes: safetensors, described by their metadata."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from distill.core.files import write_atomically
from distill.core.schema import check_format
from distill.core.spaces import Actions, Interface
from distill.teachers.layers import refuse_leftovers, take_chain
from distill.teachers.network import Layer, Network
from distill.teachers.teacher import Stored, concatenating

FORMAT = 1


def write_native(
    path: Path,
    env: Interface,
    actor: Sequence[Layer],
    critic: Sequence[Layer],
    activation: str,
    details: Mapping[str, object],
) -> None:
    """Both networks read raw observations, and the critic reads actions in the same units."""
    actions = env.actions
    tensors = {
        f"{role}.{index}.{part}": tensor.detach().float().cpu().contiguous()
        for role, layers in (("actor", actor), ("critic", critic))
        for index, layer in enumerate(layers)
        for part, tensor in zip(("weight", "bias"), layer, strict=True)
    }
    metadata = {"producer": "distill", "format": str(FORMAT), "env": env.name}
    metadata |= {"activation": activation, "kind": actions.kind}
    metadata |= {"observations": "raw"} if env.normalisation else {}
    if actions.discrete:
        metadata |= {"squash": "clip", "start": str(actions.start)}
    else:
        limits = {
            "low": json.dumps(actions.low.tolist()),
            "high": json.dumps(actions.high.tolist()),
        }
        metadata |= {"squash": "tanh", **limits}
    metadata |= {key: json.dumps(value) for key, value in details.items()}
    write_atomically(path, _sorted_header(save(tensors, metadata)))


def _sorted_header(content: bytes) -> bytes:
    """safetensors writes its metadata in a random order, and the same run must give one file."""
    size = int.from_bytes(content[:8], "little")
    header = json.dumps(json.loads(content[8 : 8 + size]), sort_keys=True, separators=(",", ":"))
    padded = (header + " " * (-len(header) % 8)).encode()
    return len(padded).to_bytes(8, "little") + padded + content[8 + size :]


def trained_on(path: Path) -> str | None:
    """The environment's name, if it is such a file."""
    with suppress(SafetensorError, OSError), safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        return metadata.get("env") if metadata.get("producer") == "distill" else None
    return None


def read_native(tensors: dict[str, Tensor], metadata: dict[str, str]) -> Stored:
    check_format(json.loads(metadata["format"]), FORMAT, "the file")
    actor = Network.plain(take_chain(tensors, "actor."), metadata["activation"])
    layers = take_chain(tensors, "critic.")
    refuse_leftovers(tensors)
    if metadata["kind"] == "discrete":
        actions = Actions.choices(actor.outputs, int(metadata["start"]))
    else:
        actions = Actions.box(json.loads(metadata["low"]), json.loads(metadata["high"]))
    critic = concatenating(Network.plain(layers, actor.activation)) if layers else None
    return Stored(
        actor,
        actor.inputs,
        metadata["squash"],
        actions,
        critic,
        trained_on=metadata["env"],
        reads_raw=metadata.get("observations") == "raw",
    )
