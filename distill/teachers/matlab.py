"""MAT files as NNV and the ARCH competition keep networks: cell arrays W, b and act_fcns."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from distill.core.errors import DistillError
from distill.core.settings import TeacherOptions
from distill.readers.containers import read_mat
from distill.teachers.checkpoints import MAX_BYTES
from distill.teachers.network import HIDDEN, Network, Step, clamp, linear, need_activation
from distill.teachers.normalization import refuse_unused_statistics
from distill.teachers.teacher import Confidence, Stored, guess_of_units

_OWN_NAMES = {
    "purelin": Step("identity"),
    "poslin": Step("relu"),
    "tansig": Step("tanh"),
    "logsig": Step("sigmoid"),
    "softmax": Step("softmax"),
    **dict.fromkeys(("satlin", "relu1"), clamp(0.0, 1.0)),
    **dict.fromkeys(("satlins", "relu2"), clamp(-1.0, 1.0)),
}


def read_matlab(path: Path, options: TeacherOptions) -> Stored:
    everything = read_mat(path, MAX_BYTES)
    structs = [key[:-1] for key in everything if key.rpartition(".")[2] == "W"]
    own = [name for name in structs if not re.search("target|critic|value", name)] or structs
    if len(own) > 1:
        raise DistillError(f"it holds several networks ({'W, '.join(own)}W). Save one on its own.")
    prefix = own[0] if own else ""
    variables = {key.removeprefix(prefix): value for key, value in everything.items()}
    if not {"W", "b"} <= variables.keys():
        raise DistillError(
            f"it holds {', '.join(variables) or 'nothing'}; expected cell arrays W and b, "
            "and act_fcns with each layer's activation."
        )
    weights, biases = _cells(variables["W"]), _cells(variables["b"])
    if len(weights) != len(biases):
        raise DistillError(f"it has {len(weights)} matrices in W, and {len(biases)} in b.")
    named = variables.get("act_fcns", variables.get("activation_fcns"))
    after = [HIDDEN] * (len(weights) - 1) + [Step("identity")]
    if named is not None:
        names = [str(np.squeeze(name)).strip().lower() for name in named.ravel()]
        if len(names) != len(weights):
            raise DistillError(f"it has {len(weights)} layers, and {len(names)} activations.")
        after = [_OWN_NAMES.get(name) or Step(need_activation(name)) for name in names]
    steps = []
    for weight, bias, activation in zip(weights, biases, after, strict=True):
        steps += [linear(weight.reshape(len(weight), -1), bias), activation]
    guessed = named is None and len(weights) > 1
    network = Network(steps, (options.activation or "relu") if named is None else "identity")
    refuse_unused_statistics(everything, network.inputs, options)
    guesses = ({"activation": Confidence.USUAL} if guessed else {}) | guess_of_units(network)
    return Stored(network, network.inputs, "clip", guesses=guesses)


def _cells(variable: Any) -> list[np.ndarray]:
    """A plain matrix is one layer."""
    cells = variable.ravel() if variable.dtype == object else [variable]
    return [np.array(cell, float, order="C") for cell in cells]
