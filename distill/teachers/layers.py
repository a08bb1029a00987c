"""From a state dict's named tensors to the steps of a network."""

import itertools
import re
from collections.abc import Mapping

from torch import Tensor

from distill.core.errors import DistillError, suggest
from distill.readers.containers import natural
from distill.teachers.checkpoints import Tensors
from distill.teachers.network import (
    RECURRENT,
    Layer,
    Step,
    affine,
    find_activation,
    is_chain,
    linear,
    standardising,
)

_TORCH_EPSILON = 1e-5  # of its batch norm and layer norm, which a state dict does not keep
_NOT_THE_ACTOR = re.compile(r"critic|target|_old|optim|value|^(v|vf|V)[._]")


def take_layers(tensors: Tensors, prefix: str = "") -> dict[str, Layer]:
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


def take_chain(tensors: Tensors, *prefixes: str) -> list[Layer]:
    """The layers under each prefix in turn, each run of them in natural order."""
    groups = (take_layers(tensors, prefix) for prefix in prefixes)
    return [group[name] for group in groups for name in sorted(group, key=natural)]


def in_order(layers: dict[str, Layer], ordered: bool) -> list[str]:
    """Numbered layers go by their numbers, and differently named ones by how their shapes chain.

    `ordered` says that the file kept the order in which its layers were defined.
    """
    families: dict[str, list[str]] = {}
    for name in layers:
        families.setdefault(re.sub(r"\d+", "#", name), []).append(name)
    runs = [sorted(names, key=natural) for names in families.values()]
    orders = itertools.permutations(runs) if len(runs) <= 6 else [runs]
    options = ([name for run in order for name in run] for order in orders)
    fitting = [names for names in options if is_chain([linear(*layers[name]) for name in names])]
    if len(fitting) > 1 and not ordered:
        raise DistillError(
            f"the order of its layers ({' '.join(layers)}) follows from neither names nor shapes. "
            "Give it with --layers."
        )
    return fitting[0] if fitting else list(layers)


def refuse_leftovers(tensors: Mapping[str, Tensor], advice: str = "") -> None:
    """A tensor that no layer accounts for means that the network would be run wrongly."""
    if any(tensor.ndim > 2 for tensor in tensors.values()):
        raise DistillError("it has convolutions, so it reads images; a linear law needs a vector.")
    if any(re.search(r"lstm|gru|rnn|weight_hh", key) for key in tensors):
        raise DistillError(RECURRENT)
    if tensors:
        names = ", ".join(list(tensors)[:4]) + (", ..." if len(tensors) > 4 else "")
        raise DistillError(
            f"it has tensors that a plain stack of linear layers does not explain ({names}). "
            + (advice or "Export the policy to ONNX, or pass the module itself from Python.")
        )


def groups_of(tensors: Tensors) -> dict[str, Tensors]:
    """The layers and norms, each with its own tensors, in stored order."""
    groups: dict[str, Tensors] = {}
    for key, tensor in tensors.items():
        name, _, part = key.rpartition(".")
        groups.setdefault(name, {})[part] = tensor
    return {name: own for name, own in groups.items() if own.keys() & {"weight", "running_var"}}


def steps_of(name: str, group: Tensors) -> list[Step]:
    """A linear layer, a batch norm or a layer norm, by what it stores."""
    weight, epsilon = group.get("weight"), float(group.get("epsilon", _TORCH_EPSILON))
    if weight is not None and weight.ndim == 2:
        return [linear(weight, group.get("bias", weight.new_zeros(len(weight))))]
    if weight is not None and weight.ndim != 1:
        raise DistillError(f"--layers: {name} is no linear layer, batch norm or layer norm.")
    if weight is not None and group.keys() == {"weight"}:
        if len(weight) == 1:  # a PReLU
            return [Step("leaky_relu", (weight.item(),))]
        raise DistillError(
            f"--layers: {name} has only a vector of weights, as a PReLU, an RMS norm and a layer "
            "norm with no bias all do. Export the policy to ONNX."
        )
    norm = Step("layer_norm", (epsilon,))
    if "running_var" in group:
        norm = standardising(group["running_mean"], group["running_var"], epsilon)
    return [norm, affine(group.get("weight", 1.0), group.get("bias", 0.0))]


def spelt_out(text: str, tensors: Tensors, root: str) -> tuple[list[Step], list[str]]:
    """The steps that `--layers` names, and the groups used. Names may leave out their start."""
    groups, steps, used = groups_of(tensors), [], []
    for word in text.replace(",", " ").split():
        if name := _group_called(word, groups, root):
            steps += steps_of(word, groups[name])
            used.append(name)
        elif operation := find_activation(word) or (word.lower() == "softmax" and "softmax"):
            steps.append(Step(operation))
        else:
            names = [name.removeprefix(root) for name in groups if name.startswith(root)]
            hint = suggest(word, names) or f" Its layers are {' '.join(names[:20])}."
            raise DistillError(
                f"--layers: {word!r:.40} is no activation, and no layer of it.{hint}"
            )
    return steps, used


def _group_called(word: str, groups: dict[str, Tensors], root: str) -> str | None:
    for name in (root + word, word):
        if name in groups:
            return name
    found = [name for name in groups if name.endswith(f".{word}")]
    own = [n for n in found if n.startswith(root) and not _NOT_THE_ACTOR.search(n)] or found
    if len(own) > 1:
        raise DistillError(f"--layers: {word} could be {' or '.join(own[:4])}. Give its full name.")
    return own[0] if own else None


def _number_of(name: str) -> int:
    """Its place in a Sequential, or -1."""
    last = name.rpartition(".")[2]
    return int(last) if last.isdigit() else -1


def first_guess(tensors: Tensors, activation: str, outputs: int | None) -> str:
    """A `--layers` to start from: a chain of the linear layers, with each norm where it fits."""
    tensors = {key: tensor for key, tensor in tensors.items() if not _NOT_THE_ACTOR.search(key)}
    groups, layers = groups_of(tensors), take_layers(dict(tensors))
    shapes = {name[:-1]: layers[name][0].shape for name in in_order(layers, ordered=True)}
    norms = {
        name: len(own.get("running_var", own.get("weight", ())))
        for name, own in groups.items()
        if name not in shapes
    }

    def norm_of(size: int) -> list[str]:
        name = next((name for name in norms if norms[name] == size), None)
        return [] if name is None or not norms.pop(name) else [name]

    chain: list[str] = []
    for name, (rows, columns) in shapes.items():
        if not chain or columns == shapes[chain[-1]][0]:
            chain.append(name)
        elif columns == shapes[chain[-1]][1] and rows == outputs != shapes[chain[-1]][0]:
            chain[-1] = name  # the other of two heads
    sizes = [shapes[name][0] for name in chain]
    words = norm_of(shapes[chain[0]][1]) if chain and shapes[chain[0]][1] not in sizes else []
    for name, size in zip(chain[:-1], sizes, strict=False):
        norm = norm_of(size)
        # In a Sequential, a gap in the numbers shows an activation between the two.
        late = norm and 0 <= _number_of(name) == _number_of(norm[0]) - 2
        words += [name, activation, *norm] if late else [name, *norm, activation]
    return " ".join(words + chain[-1:])
