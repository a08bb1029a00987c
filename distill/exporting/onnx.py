"""An ONNX graph from float32 `state` [batch, n] to `action`, with the rest in its metadata.

A law with memory also takes `memory` [batch, k], and gives `next_memory`.
"""

import json

import numpy as np

from distill.core.errors import import_extra
from distill.exporting.describing import facts
from distill.laws.controller import ScheduledController
from distill.verification.deployed import Code
from distill.verification.stored import Checked


def to_onnx(checked: Checked, code: Code) -> bytes:
    onnx = import_extra("onnx", "onnx", "Writing an ONNX file")
    controller = checked.controller
    make, kinds, actions = onnx.helper, onnx.TensorProto, controller.action
    constants = {"W": controller.weights.astype("f4"), "b": controller.bias.astype("f4")}
    memory, x = controller.memory, "inputs" if controller.memory else "state"
    nodes = [make.make_node("Gemm", [x, "W", "b"], ["outputs"], transB=1)]
    if isinstance(controller, ScheduledController):
        constants["gate"] = controller.gate.astype("f4")
        constants["gate_bias"] = controller.gate_bias.astype("f4")
        nodes = [
            make.make_node("Gemm", [x, "gate", "gate_bias"], ["scores"], transB=1),
            make.make_node("ArgMax", ["scores"], ["region"], axis=1, keepdims=0),
            make.make_node("Gather", ["W", "region"], ["own_W"]),
            make.make_node("Gather", ["b", "region"], ["own_b"]),
            make.make_node("Einsum", ["own_W", x], ["products"], equation="bij,bj->bi"),
            make.make_node("Add", ["products", "own_b"], ["outputs"]),
        ]
    if actions.discrete:
        constants["first"] = np.array(actions.start, np.int64)
        nodes.append(make.make_node("ArgMax", ["outputs"], ["index"], axis=1, keepdims=0))
        nodes.append(make.make_node("Add", ["index", "first"], ["action"]))
        result = make.make_tensor_value_info("action", kinds.INT64, ["batch"])
    else:
        constants["u_min"], constants["u_max"] = code.arithmetic.limits.astype("f4")
        nodes.append(make.make_node("Max", ["outputs", "u_min"], ["raised"]))
        nodes.append(make.make_node("Min", ["raised", "u_max"], ["action"]))
        result = make.make_tensor_value_info("action", kinds.FLOAT, ["batch", actions.size])
    state = make.make_tensor_value_info(
        "state", kinds.FLOAT, ["batch", len(controller.state_names)]
    )
    inputs, outputs, metadata = [state], [result], facts(checked)
    if memory:
        constants["update"] = memory.update[:, :-1].astype("f4")
        constants["update_bias"] = memory.update[:, -1].astype("f4")
        nodes = [
            make.make_node("Concat", ["state", "memory"], [x], axis=1),
            *nodes,
            make.make_node("Concat", [x, "action"], ["known"], axis=1),
            make.make_node("Gemm", ["known", "update", "update_bias"], ["next_memory"], transB=1),
        ]
        shape = ["batch", len(memory.names)]
        inputs.append(make.make_tensor_value_info("memory", kinds.FLOAT, shape))
        outputs.append(make.make_tensor_value_info("next_memory", kinds.FLOAT, shape))
        metadata["memory start"] = json.dumps(memory.start.astype("f4").tolist())
    if controller.shield:
        metadata["shield rows"] = json.dumps(controller.shield.rows.astype("f4").tolist())
    tensors = [onnx.numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = make.make_graph(nodes, "linear_controller", inputs, outputs, tensors)
    # Old version numbers, so that old runtimes and verifiers read it.
    model = make.make_model(
        graph, producer_name="distill", opset_imports=[make.make_opsetid("", 13)], ir_version=7
    )
    make.set_model_props(model, metadata)
    return bytes(model.SerializeToString())
