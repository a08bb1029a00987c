"""A plain multi-layer perceptron, built from stored tensors."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from distill.core.errors import DistillError, suggest

Layer = tuple[Tensor, Tensor]  # weight [out, in] and bias [out]
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu_,
    "tanh": torch.tanh_,
    "elu": functional.elu,
    "leaky_relu": functional.leaky_relu,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "selu": functional.selu,
    "celu": functional.celu,
    "mish": functional.mish,
    "relu6": functional.relu6,
    "sigmoid": torch.sigmoid,
    "softplus": functional.softplus,
    "softsign": functional.softsign,
    "hardtanh": functional.hardtanh,
    "hardswish": functional.hardswish,
    "identity": lambda x: x,
}


def find_activation(name: str) -> str | None:
    """The key in `ACTIVATIONS` for a spelling such as `LeakyReLU`."""
    plain = re.sub(r"[-_]", "", name).lower()
    return next((key for key in ACTIVATIONS if key.replace("_", "") == plain), None)


class Network:
    """Linear layers with one activation between them and none after the last."""

    def __init__(self, layers: Sequence[Layer], activation: str) -> None:
        key = find_activation(activation)
        if key is None:
            hint = suggest(activation, ACTIVATIONS) or f" Known: {', '.join(ACTIVATIONS)}."
            raise DistillError(f"unknown activation {activation!r}.{hint}")
        if not layers or not chains(layers):
            shapes = ", ".join(str(tuple(weight.shape)) for weight, _ in layers) or "none"
            raise DistillError(f"its layers do not form one chain; their shapes are {shapes}.")
        if not all(tensor.isfinite().all() for layer in layers for tensor in layer):
            raise DistillError("its weights hold NaN or inf.")
        self.activation = key
        self.inputs, self.outputs = layers[0][0].shape[1], layers[-1][0].shape[0]
        self._dtype = torch.promote_types(layers[0][0].dtype, torch.float32)
        self._layers = layers
        self._on_device: dict[torch.device, list[Layer]] = {}

    def __call__(self, x: Tensor) -> Tensor:
        if x.device not in self._on_device:
            self._on_device[x.device] = [
                (weight.detach().to(x.device, self._dtype), bias.detach().to(x.device, self._dtype))
                for weight, bias in self._layers
            ]
        *hidden, last = self._on_device[x.device]
        x = x.to(self._dtype)
        for weight, bias in hidden:
            x = ACTIVATIONS[self.activation](functional.linear(x, weight, bias))
        return functional.linear(x, *last)


def chains(layers: Sequence[Layer]) -> bool:
    return all(a[0].shape[0] == b[0].shape[1] for a, b in itertools.pairwise(layers))


def natural(name: str) -> list[str | int]:
    """A sort key that puts layer 10 after layer 9."""
    return [int(part) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def take_layers(tensors: dict[str, Tensor], prefix: str = "") -> dict[str, Layer]:
    """Remove the linear layers under `prefix` from `tensors`, and return them in stored order."""
    layers = {}
    for key in [key for key in tensors if key.startswith(prefix)]:
        name = key.removesuffix("weight")
        if key.rpartition(".")[2] == "weight" and tensors[key].ndim == 2:
            weight = tensors.pop(key)
            bias = tensors.pop(name + "bias", weight.new_zeros(len(weight)))
            if bias.shape != weight.shape[:1]:
                raise DistillError(f"{name}bias does not have the size of {key}.")
            layers[name] = weight, bias
    return layers


def take_chain(tensors: dict[str, Tensor], *prefixes: str) -> list[Layer]:
    """The layers under each prefix in turn, each run of them in natural order."""
    groups = (take_layers(tensors, prefix) for prefix in prefixes)
    return [group[name] for group in groups for name in sorted(group, key=natural)]


def refuse_leftovers(tensors: Mapping[str, Tensor]) -> None:
    """A tensor that no layer accounts for means that the network would be run wrongly."""
    if any(tensor.ndim > 2 for tensor in tensors.values()):
        raise DistillError("it has convolutions, so it reads images; a linear law needs a vector.")
    if any(re.search(r"lstm|gru|rnn|weight_hh", key) for key in tensors):
        raise DistillError("it is a recurrent policy; a linear law has no memory to match it.")
    if tensors:
        names = ", ".join(list(tensors)[:4]) + (", ..." if len(tensors) > 4 else "")
        raise DistillError(
            f"it has tensors that a plain stack of linear layers does not explain ({names}). "
            "Export the policy to ONNX, or pass the module itself from Python."
        )
