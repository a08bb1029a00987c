"""From a Keras model's config and weights to a network. No code in the config is run."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from distill.core.errors import DistillError
from distill.teachers.network import (
    RECURRENT,
    Network,
    Step,
    affine,
    clamp,
    find_activation,
    linear,
    standardising,
)

Layer = dict[str, Any]
_PASSING = ("InputLayer", "Dropout", "GaussianNoise", "GaussianDropout", "Flatten", "Identity")
_ADVICE = "Spell out its forward pass with --layers, or export it to ONNX."


def layers_of(config: dict[str, Any]) -> list[Layer]:
    inner = config["config"]
    layers = inner if isinstance(inner, list) else inner.get("layers")
    if layers is None:
        raise DistillError(f"it is a model of its own class, {config['class_name']}. {_ADVICE}")
    return list(layers)


def network_of(config: dict[str, Any], weights: dict[str, list[np.ndarray]]) -> Network:
    layers = layers_of(config) if config["class_name"] == "Sequential" else _path(config)
    steps = []
    for layer in layers:
        name = layer["config"].get("name")
        unused = iter(weights.get(name, []))
        steps += _steps(layer, unused)
        if layer["class_name"] not in _PASSING and next(unused, None) is not None:
            raise DistillError(f"its layer {name} leaves weights over. Export it to ONNX.")
    return Network(steps)


def _path(config: dict[str, Any]) -> list[Layer]:
    """A functional model's layers, from its input to its one output."""
    by_name = {layer["name"]: layer for layer in layers_of(config)}
    path: list[Layer] = []
    sources = list(_references(config["config"]["output_layers"]))
    while sources:
        if len(sources) > 1 or sources[0] not in by_name:
            raise DistillError(f"it branches at {', '.join(sources)}, so it is no chain. {_ADVICE}")
        path.append(by_name.pop(sources[0]))
        sources = list(_references(path[-1]["inbound_nodes"]))
    return path[::-1]


def _references(node: Any) -> Iterator[str]:
    """Every version refers to a layer's output as [name, call, index, ...]."""
    items = (
        list(node.values()) if isinstance(node, dict) else node if isinstance(node, list) else []
    )
    if isinstance(node, list) and [type(item) for item in items[:3]] == [str, int, int]:
        yield items[0]
    for item in items:
        yield from _references(item)


def _activation(name: Any) -> Step:
    if name == "leaky_relu":
        return Step("leaky_relu", (0.2,))  # the function's slope; the layer's is 0.3
    operation = name if name == "softmax" else isinstance(name, str) and find_activation(name)
    if not operation:
        raise DistillError(f"its activation {name!r:.60} is not known here. {_ADVICE}")
    return Step(operation)


def _steps(layer: Layer, weights: Iterator[np.ndarray]) -> list[Step]:
    kind, options = layer["class_name"], layer["config"]
    slope = options.get("negative_slope", options.get("alpha"))
    if kind in _PASSING:
        return []
    if kind == "Dense":
        kernel, biased = next(weights), options.get("use_bias", True)
        dense = linear(kernel.T.copy(), next(weights) if biased else np.zeros_like(kernel[0]))
        return [dense, _activation(options["activation"])]
    if kind in ("Activation", "Softmax"):
        return [_activation(options.get("activation", "softmax"))]
    if kind in ("LeakyReLU", "ELU"):
        return [Step("elu" if kind == "ELU" else "leaky_relu", (float(slope),))]
    if kind == "ReLU" and not options.get("threshold"):
        most = np.inf if options.get("max_value") is None else options["max_value"]
        return [Step("leaky_relu", (float(slope or 0),)), clamp(-np.inf, most)]
    if kind in ("BatchNormalization", "LayerNormalization") and not options.get("rms_scaling"):
        scale = next(weights) if options.get("scale", True) else 1.0
        shift = next(weights) if options.get("center", True) else 0.0
        norm = Step("layer_norm", (options["epsilon"],))
        if kind == "BatchNormalization":
            norm = standardising(next(weights), next(weights), options["epsilon"])
        return [norm, affine(scale, shift)]
    if kind == "Normalization" and not options.get("invert"):
        mean, variance = list(weights)[:2] or (
            _numbers(options[key]) for key in ("mean", "variance")
        )
        return [standardising(mean, np.maximum(variance, 1e-14), 0)]
    if kind == "Rescaling":
        return [affine(_numbers(options["scale"]), _numbers(options["offset"]))]
    if (factor := _factor(layer)) is not None:
        return [affine(factor)]
    if kind in ("LSTM", "GRU", "SimpleRNN"):
        raise DistillError(RECURRENT)
    raise DistillError(f"its layer {options.get('name')} ({kind}) is not known here. {_ADVICE}")


def _factor(layer: Layer) -> np.ndarray | None:
    """The constant of `outputs * constant`, as Keras 2 and Keras 3 each save it."""
    if layer["config"].get("function") == "math.multiply":
        (call,) = layer["inbound_nodes"]
        return _numbers(call[2] if call[0] == "_CONSTANT_VALUE" else call[3]["y"])
    if layer["class_name"] == "Multiply":
        (call,) = layer["inbound_nodes"]
        return next(_numbers(item) for item in call["args"] if not list(_references(item)))
    return None


def _numbers(value: Any) -> np.ndarray:
    return np.array(value["config"]["value"] if isinstance(value, dict) else value, float)
