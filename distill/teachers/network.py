"""The one description of a stored network: a chain of steps, built from tensors."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from distill.core.errors import DistillError, suggest
from distill.core.settings import ACTIVATION_NAMES

RECURRENT = "it is a recurrent policy; a linear law has no memory to match it."

Layer = tuple[Tensor, Tensor]  # weight [out, in] and bias [out]
ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(functional, name) for name in ACTIVATION_NAMES},
    "relu": torch.relu_,
    "tanh": torch.tanh_,
    "identity": lambda x: x,
}
_OPERATIONS: dict[str, Callable[..., Tensor]] = ACTIVATIONS | {
    "linear": functional.linear,
    "affine": lambda x, scale, shift: x * scale + shift,
    "layer_norm": lambda x, epsilon: functional.layer_norm(x, x.shape[-1:], eps=epsilon),
    "clamp": torch.clamp,
    "softmax": lambda x: x.softmax(-1),
    "first": lambda x, count: x[..., :count],
}
_ALIASES = {"swish": "silu", "lrelu": "leaky_relu", "linear": "identity"}


def find_activation(name: str) -> str | None:
    """The key in `ACTIVATIONS` for a spelling such as `LeakyReLU`."""
    plain = re.sub(r"[-_]", "", name).lower()
    if plain in _ALIASES:
        return _ALIASES[plain]
    return next((key for key in ACTIVATIONS if key.replace("_", "") == plain), None)


def need_activation(name: str) -> str:
    key = find_activation(name)
    if key is None:
        hint = suggest(name, ACTIVATIONS) or f" Known: {', '.join(ACTIVATIONS)}."
        raise DistillError(f"unknown activation {name!r:.40}.{hint}")
    return key


class Step(NamedTuple):
    """An operation with its constants: a linear layer's tensors, say, or a leaky ReLU's slope."""

    operation: str
    constants: tuple[Any, ...] = ()


HIDDEN = Step("hidden")  # stands for the network's own `activation`


def tensor(values: Any) -> Tensor:
    return torch.as_tensor(values, device="cpu")


def linear(weight: Any, bias: Any) -> Step:
    return Step("linear", (tensor(weight), tensor(bias).flatten()))


def affine(scale: Any = 1.0, shift: Any = 0.0) -> Step:
    """x · scale + shift, each a number or one per entry."""
    return Step("affine", (tensor(scale).flatten(), tensor(shift).flatten()))


def clamp(low: Any, high: Any) -> Step:
    return Step("clamp", (tensor(low).flatten(), tensor(high).flatten()))


def standardising(mean: Any, variance: Any, epsilon: float) -> Step:
    scale = (tensor(variance).double() + epsilon).rsqrt().flatten()
    return affine(scale, -tensor(mean).flatten() * scale)


class Network:
    def __init__(self, steps: Sequence[Step], activation: str = "identity") -> None:
        self.steps, self.activation = tuple(steps), need_activation(activation)
        weights = [step.constants[0] for step in steps if step.operation == "linear"]
        if not weights or not is_chain(steps):
            shapes = ", ".join(str(tuple(weight.shape)) for weight in weights) or "none"
            raise DistillError(f"its layers do not form one chain; their shapes are {shapes}.")
        stored = (c for step in steps if step.operation != "clamp" for c in step.constants)
        if not all(tensor(constant).isfinite().all() for constant in stored):
            raise DistillError("its weights hold NaN or inf.")
        self.inputs, self.outputs = weights[0].shape[1], weights[-1].shape[0]
        self._dtype = torch.promote_types(weights[0].dtype, torch.float32)
        self._on_device: dict[torch.device, list[list[Any]]] = {}

    @classmethod
    def plain(cls, layers: Sequence[Layer], activation: str) -> "Network":
        """Linear layers with one activation between them and none after the last."""
        return cls([step for layer in layers for step in (linear(*layer), HIDDEN)][:-1], activation)

    @property
    def ends_in_tanh(self) -> bool:
        return [step.operation for step in self.steps if step.operation != "first"][-1] == "tanh"

    @property
    def activations(self) -> set[str]:
        """Those that it was given, or has as steps."""
        named = {self.activation, *(step.operation for step in self.steps)}
        return (named & ACTIVATIONS.keys()) - {"identity"} or {"identity"}

    def __call__(self, x: Tensor) -> Tensor:
        if x.device not in self._on_device:
            self._on_device[x.device] = [
                [c.detach().to(x.device, self._dtype) if torch.is_tensor(c) else c for c in own]
                for _, own in self.steps
            ]
        # Some activations work in place, and must not be handed the caller's own tensor.
        x = x.to(self._dtype, copy=self.steps[0].operation != "linear")
        for (operation, _), constants in zip(self.steps, self._on_device[x.device], strict=True):
            x = _OPERATIONS[self.activation if operation == "hidden" else operation](x, *constants)
        return x


def is_chain(steps: Sequence[Step]) -> bool:
    """Whether each step takes as many numbers as the one before it gives."""
    sizes: set[int] = set()  # that the present vector is said to have
    for operation, constants in steps:
        if operation == "linear":
            weight, bias = constants
            if weight.ndim != 2 or len(bias) != len(weight) or sizes - {weight.shape[1]}:
                return False
            sizes = {len(weight)}
        else:
            sizes |= {len(c) for c in constants if torch.is_tensor(c) and len(c) != 1}
    return len(sizes) <= 1
