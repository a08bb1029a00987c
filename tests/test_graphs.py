"""Teachers whose files hold their own forward pass: ONNX, Keras, .nnet and MAT."""

import io
import json
import sys
import warnings
import zipfile
from pathlib import Path

import h5py
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from scipy.io import savemat
from torch import nn

from distill import DistillError, load_teacher
from tests.helpers import QUICK, mlp
from tests.test_checkpoints import MEAN, VAR, clipped, with_statistics
from tests.test_teachers import ENV, NET, X, gives, to_limits

LAYERS = [(layer.weight.numpy(), layer.bias.numpy()) for layer in NET[::2]]
(W1, B1), _, (W3, B3) = LAYERS
node = helper.make_node


def save_graph(nodes, outputs=("y",), shape=("batch", 3), opset=13, **constants):
    def described(name, dims=None):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, dims)

    tensors = [numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items()]
    graph = helper.make_graph(nodes, "g", [described("x", shape)], map(described, outputs), tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=7)
    onnx.save(model, "t.onnx")
    return model


def hidden(source="x", **options):
    return node("Gemm", [source, "w1", "b1"], ["h"], transB=1, **options)


def head(source, target="y", **options):
    return node("Gemm", [source, "w3", "b3"], [target], transB=1, **options)


WEIGHTS = {"w1": W1, "b1": B1, "w3": W3, "b3": B3}


class TestOnnx:
    def test_matlabs_opset_6(self):
        nodes = [
            node("Sub", ["x", "mean"], ["z"], broadcast=1),
            hidden("z", broadcast=1),
            node("Relu", ["h"], ["r"]),
            head("r", broadcast=1),
        ]
        save_graph(nodes, shape=(1, 1, 1, 3), opset=6, mean=MEAN.view(1, 1, 1, 3), **WEIGHTS)
        gives(load_teacher("t.onnx", ENV), clipped(NET[4](NET[0](X - MEAN).relu())))

    def test_ml_agents_deterministic_output(self):
        nodes = [
            hidden(),
            node("Sigmoid", ["h"], ["gate"]),
            node("Mul", ["h", "gate"], ["s"]),
            head("s", "mu"),
            node("RandomNormalLike", ["mu"], ["continuous_actions"]),
            node("Div", ["mu", "three"], ["deterministic_continuous_actions"]),
        ]
        outputs = "continuous_actions", "deterministic_continuous_actions"
        save_graph(nodes, outputs, three=np.float32(3), **WEIGHTS)
        gives(load_teacher("t.onnx", ENV), clipped(NET[4](nn.SiLU()(NET[0](X))) / 3))

    @pytest.mark.filterwarnings("ignore::DeprecationWarning")
    def test_a_chain_runs_in_torch(self, monkeypatch):
        norms = map(with_statistics, (nn.BatchNorm1d(3), nn.LayerNorm(8)))
        net = nn.Sequential(
            next(norms),
            NET[0],
            next(norms),
            nn.LeakyReLU(0.3),
            *mlp(8, 8, 2, activation=nn.ELU),
            nn.Hardtanh(0, 0.3),
        )
        torch.onnx.export(net.eval(), (X[:1],), "t.onnx", dynamo=False, opset_version=17)
        teacher = load_teacher("t.onnx", ENV)
        monkeypatch.delattr(onnxruntime.InferenceSession.__mro__[1], "run")
        gives(teacher, clipped(net(X)))

    def test_a_graph_that_only_looks_like_a_chain_is_run_as_it_is(self):
        nodes = [
            hidden(),
            node("Reshape", ["h", "pairs"], ["p"]),
            node("Softmax", ["p"], ["q"]),
            node("Flatten", ["q"], ["r"]),
            head("r"),
        ]
        save_graph(nodes, pairs=[-1, 4, 2], **WEIGHTS)
        gives(
            load_teacher("t.onnx", ENV),
            clipped(NET[4](NET[0](X).view(-1, 4, 2).softmax(-1).flatten(1))),
        )

    def test_an_output_within_one_names_the_flag(self):
        save_graph([hidden(), head("h", "mu"), node("Tanh", ["mu"], ["y"])], **WEIGHTS)
        with pytest.raises(DistillError, match='squash="clip"`, or `squash="rescale"'):
            load_teacher("t.onnx", ENV)
        with pytest.raises(DistillError, match="would add another"):
            load_teacher("t.onnx", ENV, squash="tanh")
        with warnings.catch_warnings(action="error"):
            gives(
                load_teacher("t.onnx", ENV, squash="rescale"), to_limits(NET[4](NET[0](X)).tanh())
            )

    def test_a_change_to_its_external_weights_is_noticed(self, cli, refused):
        model = save_graph([hidden(), head("h")], **WEIGHTS)
        onnx.save(
            model, "t.onnx", save_as_external_data=True, location="t.onnx.data", size_threshold=0
        )
        cli("fit", ENV, "--teacher", "t.onnx", *QUICK)
        cli("evaluate", "controller.json", "--trust")
        Path("t.onnx.data").write_bytes(bytes(Path("t.onnx.data").stat().st_size))
        refused("evaluate", "controller.json", "--trust", naming=["changed", "--teacher"])


NORM = [np.full(8, value, "f4") for value in (1.5, 0.1, -0.2, 0.003)]
KERAS = [
    ("Dense", {"activation": "relu"}, [W1.T, B1]),
    ("BatchNormalization", {"epsilon": 0.001}, NORM),
    ("LeakyReLU", {"negative_slope": 0.3}, []),
    ("Dense", {"activation": "linear"}, [W3.T, B3]),
    ("Rescaling", {"scale": 0.1, "offset": 1}, []),
]
NORMED = 1.5 * (NET[0](X).relu() + 0.2) / 0.004**0.5 + 0.1
BY_KERAS = clipped(0.1 * NET[4](nn.LeakyReLU(0.3)(NORMED)) + 1)


def keras_config(layers):
    """A functional model, with its layers listed in another order than they run."""
    listed = [
        {"class_name": "InputLayer", "name": "l0", "config": {"name": "l0"}, "inbound_nodes": []}
    ]
    for i, (kind, options, _) in enumerate(layers, 1):
        inbound = [[[f"l{i - 1}", 0, 0, {}]]]
        listed += [
            {
                "class_name": kind,
                "name": f"l{i}",
                "config": {"name": f"l{i}", **options},
                "inbound_nodes": inbound,
            }
        ]
    inner = {"layers": listed[1:] + listed[:1], "output_layers": [[f"l{len(layers)}", 0, 0]]}
    return json.dumps({"class_name": "Functional", "config": inner})


def save_h5(path, layers=KERAS, whole=True):
    with h5py.File(path, "w") as file:
        group = file.create_group("model_weights") if whole else file
        file.attrs.update({"model_config": keras_config(layers)} if whole else {})
        group.attrs["layer_names"] = [f"l{i + 1}" for i in range(len(layers))]
        for i, (_, _, weights) in enumerate(layers, 1):
            own = group.create_group(f"l{i}")
            own.attrs["weight_names"] = names = [f"l{i}/w{9 - k}:0" for k in range(len(weights))]
            own.update(zip(names, weights, strict=True))


def save_keras(path):
    folders = {"dense": [W1.T, B1], "batch_normalization": NORM, "dense_1": [W3.T, B3]}
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        for name, weights in folders.items():
            file.update({f"layers/{name}/vars/{k}": values for k, values in enumerate(weights)})
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("config.json", keras_config(KERAS))
        archive.writestr("model.weights.h5", buffer.getvalue())


class TestKeras:
    @pytest.mark.parametrize("save", [save_h5, save_keras])
    def test_a_whole_model(self, save):
        save("t")
        gives(load_teacher("t", ENV), BY_KERAS)

    def test_weights_alone_are_a_state_dict(self, refused):
        save_h5("t.h5", [("Dense", {}, [weight.T, bias]) for weight, bias in LAYERS], whole=False)
        gives(load_teacher("t.h5", ENV), to_limits(NET(X).tanh()))
        save_h5("t.h5", whole=False)
        refused("evaluate", ENV, "--teacher", "t.h5", naming='--layers "l1 l2 relu l4"')
        gives(load_teacher("t.h5", ENV, layers="l1 relu l2 l4"), clipped(NET[4](NORMED)))

    def test_code_in_a_layer_is_never_run(self, refused):
        save_h5("t.h5", [*KERAS, ("Lambda", {"function": ["4wEAAAA=", None, None]}, [])])
        refused("evaluate", ENV, "--teacher", "t.h5", "--trust", naming=["Lambda", "--layers"])

    def test_without_h5py(self, monkeypatch, refused):
        save_h5("t.h5")
        monkeypatch.setitem(sys.modules, "h5py", None)
        refused("evaluate", ENV, "--teacher", "t.h5", naming='pip install ".[files]"')


def save_nnet(path):
    header = [
        [3, 3, 2, 8],
        [3, 8, 8, 2],
        [0],
        [-1] * 3,
        [1] * 3,
        [*MEAN.tolist(), 1],
        [*VAR.tolist(), 4],
    ]
    rows = [row for weight, bias in LAYERS for row in (*weight.tolist(), *bias[:, None].tolist())]
    lines = ["".join(f"{value!r}," for value in row) for row in header + rows]
    Path(path).write_text("\n".join(["// a network", *lines, ""]))


def test_nnet():
    save_nnet("t.txt")
    gives(load_teacher("t.txt", ENV), clipped(4 * NET((X.clamp(-1, 1) - MEAN) / VAR) + 1))


def save_mat(path, names=("tansig", "relu  ", "linear")):
    weights, biases = np.empty((2, 3), object)
    for i, (weight, bias) in enumerate(LAYERS):
        weights[i], biases[i] = weight, bias[:, None]
    savemat(
        path, {"W": weights, "b": biases, "act_fcns": names}, appendmat=False, do_compression=True
    )


@pytest.mark.parametrize("kind", [str, object], ids=["characters", "cells"])
def test_mat(kind):
    save_mat("t.mat", np.array(["tansig", "relu", "linear"], kind))
    gives(load_teacher("t.mat", ENV), clipped(NET[2:](NET[0](X).tanh())))
    save_mat("t.mat", np.array(["tansig", "radbas", "linear"], kind))
    with pytest.raises(DistillError, match="'radbas'"):
        load_teacher("t.mat", ENV)


@pytest.mark.parametrize("share", [0.01, 0.3, 0.6, 0.999])
@pytest.mark.parametrize("save", [save_h5, save_keras, save_nnet, save_mat])
def test_files_cut_short(save, share, refused):
    save("t")
    content = Path("t").read_bytes()
    Path("t").write_bytes(content[: int(share * len(content))])
    refused("evaluate", ENV, "--teacher", "t", naming="teacher t")


class TestWhatTheFileShows:
    LINEAR = NET[4](NET[0](X))

    def test_a_state_that_is_only_passed_through_is_no_memory(self):
        model = save_graph([hidden(), head("h"), node("Identity", ["state"], ["after"])], **WEIGHTS)
        model.graph.input.append(helper.make_tensor_value_info("state", TensorProto.DOUBLE, ["b"]))
        model.graph.output.append(helper.make_tensor_value_info("after", TensorProto.DOUBLE, None))
        onnx.save(model, "t.onnx")
        gives(load_teacher("t.onnx", ENV), clipped(self.LINEAR))

    def test_rllibs_means_and_deviations(self):
        nodes = [hidden("obs"), head("h", "z"), node("Concat", ["z", "z"], ["output"], axis=1)]
        model = save_graph(nodes, ["output"], **WEIGHTS)
        model.graph.input[0].name = "obs"
        onnx.save(model, "t.onnx")
        gives(load_teacher("t.onnx", ENV), to_limits(self.LINEAR.clamp(-1, 1)))

    def test_the_mean_of_a_gaussian_is_no_action_yet(self):
        nodes = [hidden(), head("h", "mu"), node("Neg", ["mu"], ["log_std"])]
        save_graph([*nodes, node("Abs", ["mu"], ["value"])], ["mu", "log_std", "value"], **WEIGHTS)
        gives(
            load_teacher("t.onnx", ENV), to_limits(self.LINEAR.clamp(-1, 1))
        )  # as rl_games has it
        save_graph(nodes, ["mu", "log_std"], **WEIGHTS)
        with pytest.raises(DistillError, match="squash="):
            load_teacher("t.onnx", ENV)

    def test_a_scaling_in_the_metadata_is_a_question(self, refused):
        model = save_graph([hidden(), head("h")], **WEIGHTS)
        helper.set_model_props(model, {"action_scale": "0.25", "default_joint_pos": "0.4,1"})
        onnx.save(model, "t.onnx")
        flags = '--action-scale "0.25" --action-offset "0.4,1"'
        refused("evaluate", ENV, "--teacher", "t.onnx", naming=flags)

    def test_an_action_that_depends_on_its_batch_is_refused(self):
        rounding = [
            node("DynamicQuantizeLinear", ["x"], ["q", "scale", "zero"]),
            node("DequantizeLinear", ["q", "scale", "zero"], ["rounded"]),
        ]
        save_graph([*rounding, hidden("rounded"), head("h")], **WEIGHTS)
        with pytest.raises(DistillError, match="depends on the rest of the batch"):
            load_teacher("t.onnx", ENV)

    @pytest.mark.parametrize("kind", [np.int8, np.float32])
    def test_a_keras_layer_with_weights_left_over_is_refused(self, kind):
        options = {"activation": "linear"}
        save_h5("t.h5", [("Dense", options, [np.ones((3, 2), kind), B3, B3])])
        with pytest.raises(DistillError, match="leaves weights over"):
            load_teacher("t.h5", ENV)

    def test_an_nnet_header_of_lone_zeros_scales_nothing(self):
        numbers = [value for layer in LAYERS for part in layer for value in part.ravel()]
        Path("t.nnet").write_text("\n".join(["3,3,2,8,", "3,8,8,2,", *"00000", *map(str, numbers)]))
        gives(load_teacher("t.nnet", ENV), clipped(NET(X)))
