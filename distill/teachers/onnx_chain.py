"""The path from an ONNX graph's input to one of its outputs, where that is a chain of layers."""

from typing import Any

import numpy as np

from distill.core.errors import DistillError
from distill.teachers.network import Network, Step, affine, clamp, linear, standardising

# On one row of numbers, these change nothing.
_PASSING = ("Identity", "Dropout", "Flatten", "Reshape", "Squeeze", "Unsqueeze")
_FLOATS = (1, 11)  # ONNX's numbers for float and double
_PLAIN = ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "Selu", "Mish", "Softmax")
_DEFAULT_ALPHA = {"Elu": ("elu", 1.0), "Celu": ("celu", 1.0), "LeakyRelu": ("leaky_relu", 0.01)}


class _NoChain(Exception):
    pass


def read_chain(onnx: Any, graph: Any, source: str, output: str) -> Network | None:
    constants = {item.name: onnx.numpy_helper.to_array(item) for item in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            constants[node.output[0]] = onnx.numpy_helper.to_array(node.attribute[0].t)
        elif node.op_type == "Identity" and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]]
    makers = {node.output[0]: node for node in graph.node if node.domain in ("", "ai.onnx")}
    steps: list[Step] = []
    try:
        while output != source:
            node = makers.pop(output)  # so that a cycle ends too
            options = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
            moving = [name for name in node.input if name and name not in constants]
            if node.op_type in _PASSING:
                output = node.input[0]
            elif gated := _swish_of(node, makers):
                output, steps = gated, [Step("silu"), *steps]
            elif len(moving) == 1:
                given = [np.array(constants[n]) if n in constants else None for n in node.input]
                first = node.input[0] == moving[0]
                output, steps = moving[0], [*_steps(node.op_type, first, given, options), *steps]
            else:
                return None
        return Network(steps)
    except (_NoChain, KeyError, DistillError):
        return None


def _swish_of(node: Any, makers: dict[str, Any]) -> str | None:
    """x, where the node is x · sigmoid(x)."""
    for x, gate in (node.input, node.input[::-1]) if node.op_type == "Mul" else ():
        if gate in makers and makers[gate].op_type == "Sigmoid" and makers[gate].input[0] == x:
            return str(x)
    return None


def _steps(kind: str, first: bool, given: list[Any], options: dict[str, Any]) -> list[Step]:
    """`given` holds the node's constant inputs. `first` says that the data is its first input."""
    a, b, c, d = list[Any]([*given, None, None, None, None])[1:5]
    if kind in ("Add", "Sub", "Mul") or (kind == "Div" and first):
        k = a if first else given[0]
        by_kind = {"Add": (1.0, k), "Sub": (1.0, -k) if first else (-1.0, k), "Mul": (k, 0.0)}
        return [affine(*by_kind[kind]) if kind in by_kind else affine(1 / k.astype(float))]
    if not first:
        raise _NoChain
    if kind in ("Gemm", "MatMul") and a.ndim == 2 and not options.get("transA"):
        weight = options.get("alpha", 1.0) * (a if options.get("transB") else a.T)
        bias = np.zeros(len(weight), a.dtype) + (0 if b is None else options.get("beta", 1.0) * b)
        return [linear(np.ascontiguousarray(weight), bias)]
    # MATLAB writes a linear layer as a convolution whose kernel covers the whole input.
    if kind == "Conv" and options.get("group", 1) == 1 and not any(options.get("pads", ())):
        return [linear(a.reshape(len(a), -1), np.zeros(len(a), a.dtype) if b is None else b)]
    if kind == "BatchNormalization":
        return [standardising(c, d, options.get("epsilon", 1e-5)), affine(a, b)]
    if kind == "LayerNormalization":
        norm = Step("layer_norm", (options.get("epsilon", 1e-5),))
        return [norm, affine(a, 0.0 if b is None else b)]
    if kind == "Clip":
        low, high = options.get("min", -np.inf), options.get("max", np.inf)
        return [clamp(low if a is None else a, high if b is None else b)]
    if kind in _DEFAULT_ALPHA:
        operation, alpha = _DEFAULT_ALPHA[kind]
        return [Step(operation, (options.get("alpha", alpha),))]
    if kind in _PLAIN:
        return [Step(kind.lower())]
    if (kind == "Concat" and len(given) == 1) or (kind == "Cast" and options["to"] in _FLOATS):
        return []
    raise _NoChain
