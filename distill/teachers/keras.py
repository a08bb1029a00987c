"""Keras files, read with h5py alone: .h5 with or without the model, .weights.h5, and .keras."""

import io
import json
import re
import zipfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from distill.core.errors import DistillError
from distill.core.settings import TeacherOptions
from distill.core.spaces import Interface
from distill.readers.containers import hdf5_arrays, natural, open_hdf5
from distill.teachers.checkpoints import MAX_BYTES, Tensors, check_archive
from distill.teachers.keras_config import layers_of, network_of
from distill.teachers.network import tensor
from distill.teachers.state_dict import read_state_dict
from distill.teachers.teacher import Stored, guess_of_units

Weights = dict[str, list[np.ndarray]]  # by layer
_NORM_EPSILON = 1e-3  # Keras's default


def read_keras(path: Path, env: Interface | None, options: TeacherOptions) -> Stored:
    config, source = None, None
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            check_archive(archive)
            config = json.loads(archive.read("config.json"))
            source = io.BytesIO(archive.read("model.weights.h5"))
    with open_hdf5(source or path) as file:
        if "model_config" in file.attrs:
            config = json.loads(file.attrs["model_config"])
        group = file.get("model_weights", file)
        arrays = hdf5_arrays(group, MAX_BYTES, "it", lambda name, _: "optimizer" not in name)
        weights = (
            _by_name(group, arrays) if "layer_names" in group.attrs else _by_class(arrays, config)
        )
    if not weights:
        raise DistillError("it is an HDF5 file with no Keras weights. Give a log with --data.")
    for name, arrays_of_layer in weights.items():
        if any(array.ndim > 1 and array.dtype.kind != "f" for array in arrays_of_layer):
            raise DistillError(
                f"its layer {name} is quantised, and leaves weights over: the scales of its "
                "integers. Save the model as it was before quantising."
            )
    if config is None or options.layers:
        return read_state_dict(_as_state_dict(weights), path, env, options, ordered=True)
    network = network_of(config, weights)
    return Stored(network, network.inputs, "clip", guesses=guess_of_units(network))


def _by_name(group: Any, arrays: dict[str, np.ndarray]) -> Weights:
    """The older layout, which lists its layers and their weights in order."""

    def names(item: Any, key: str) -> list[str]:
        return [name.decode() if isinstance(name, bytes) else name for name in item.attrs[key]]

    layers = names(group, "layer_names")
    found = {n: [arrays[f"{n}/{w}"] for w in names(group[n], "weight_names")] for n in layers}
    return {name: own for name, own in found.items() if own}


def _by_class(arrays: dict[str, np.ndarray], config: dict[str, Any] | None) -> Weights:
    """Keras 3 files each layer under its class and a count, as in layers/dense_1/vars/0."""
    found: Weights = {}
    for key in sorted(arrays, key=natural):
        if match := re.fullmatch(r"(.+)/vars/\d+", key):
            name = re.sub(r"(^|/)(layers|_layer_checkpoint_dependencies)/", r"\1", match[1])
            found.setdefault(name.replace("/", "."), []).append(arrays[key])
    if config is None:
        return dict(sorted(found.items(), key=lambda item: natural(item[0])))
    counts, named = Counter[str](), {}
    for layer in layers_of(config):
        kind = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", layer["class_name"]).lower()
        key = f"{kind}_{counts[kind]}" if counts[kind] else kind
        counts[kind] += 1
        if key in found:
            named[layer["config"]["name"]] = found.pop(key)
    return named | found


def _as_state_dict(weights: Weights) -> Tensors:
    """Without a config, a layer is told by the shapes of its weights."""
    tensors: Tensors = {}
    for name, own in weights.items():
        shapes = [array.ndim for array in own]
        named: dict[Any, Any] = dict(enumerate(own))
        if shapes in ([2], [2, 1]):
            named = dict(zip(("weight", "bias"), [own[0].T.copy(), *own[1:]], strict=False))
        elif shapes in ([1, 1], [1, 1, 1, 1]):
            keys = "weight", "bias", "running_mean", "running_var"
            named = dict(zip(keys, own, strict=False)) | {"epsilon": _NORM_EPSILON}
        elif shapes == [1, 1, 0]:
            named = {"running_mean": own[0], "running_var": own[1], "epsilon": 1e-14}
            named |= {"num_batches_tracked": own[2]}
        tensors |= {f"{name}.{key}": tensor(values) for key, values in named.items()}
    return tensors
