"""Teachers from bare weights, programs and Python objects."""

import os
import pickle
import warnings
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from safetensors.torch import save_file
from torch import nn

import distill
from distill import DistillError, load_teacher
from distill.task.setup import Setup
from distill.task.sources import interface_of, resolve_env
from distill.task.teachers import open_teacher
from distill.teachers.tensor_bundle import masked_crc
from tests.helpers import FIXTURES, QUICK, THIRD_PARTY, mlp, observations
from tests.tf_checkpoint import write_ddpg_checkpoint

ENV, X = "tests.toy_envs:point", observations(3)
LOW, HIGH = torch.tensor([0.0, -1]), torch.tensor([5.0, 3])
NET = mlp(3, 8, 8, 2)
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


def to_limits(unit):
    return LOW + (unit + 1) / 2 * (HIGH - LOW)


def gives(teacher, expected):
    np.testing.assert_allclose(teacher(X.numpy()), expected, atol=1e-5)


def renamed(net, *names):
    layers = [layer for layer in net if isinstance(layer, nn.Linear)]
    pairs = zip(names, layers, strict=True)
    return {
        f"{name}.{key}": value for name, layer in pairs for key, value in layer.state_dict().items()
    }


@pytest.mark.parametrize(
    "content",
    [
        NET.state_dict(),
        {f"module.{key}": value for key, value in NET.state_dict().items()},
        {"epoch": 3, "state_dict": NET.state_dict(), "best": torch.tensor(1.0)},
        {"actor": NET.state_dict(), "actor_target": mlp(3, 8, 8, 2, seed=1).state_dict(),
         "actor_optimizer": {"state": {0: {"exp_avg": torch.zeros(8, 3)}}}},
        renamed(NET, "net.input", "net.hidden", "net.a_output"),
    ],
    ids=["bare", "module", "nested", "checkpoint", "named"],
)  # fmt: skip
def test_state_dicts(content):
    torch.save(content, "t.pth")
    gives(load_teacher("t.pth", ENV), to_limits(NET(X).tanh()))


def test_ten_or_more_layers_load_in_order_whatever_the_extension():
    net = mlp(3, *[16] * 12, 2, activation=nn.Tanh)
    save_file(net.state_dict(), "t.pt")
    gives(load_teacher("t.pt", ENV, activation="Tanh"), to_limits(net(X).tanh()))


def test_what_is_assumed_is_stated_and_can_be_overridden(cli):
    torch.save(NET.state_dict(), "t.pt")
    assert "assuming ReLU" in cli("evaluate", ENV, "--teacher", "t.pt").err
    assert (
        "assuming"
        not in cli(
            "evaluate", ENV, "--teacher", "t.pt", "--activation", "relu", "--squash", "clip"
        ).err
    )
    gives(load_teacher("t.pt", ENV, squash="clip"), NET(X).clamp(LOW, HIGH))
    gives(load_teacher("t.pt", ENV, squash="rescale"), to_limits(NET(X).clamp(-1, 1)))
    with pytest.raises(DistillError, match="finite action limits"):
        load_teacher("t.pt")


def test_tensors_saved_on_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
    torch.save(NET.state_dict(), "t.pt")
    assert b"cuda:0" in Path("t.pt").read_bytes()
    gives(load_teacher("t.pt", ENV), to_limits(NET(X).tanh()))


def test_cleanrl_with_its_critic():
    critic = mlp(5, 8, 8, 1)
    actor = {
        "action_scale": (HIGH - LOW) / 2,
        "action_bias": (HIGH + LOW) / 2,
        **renamed(NET, "fc1", "fc2", "fc_mu"),
    }
    torch.save((actor, renamed(critic, "fc1", "fc2", "fc3"), {}), "td3.cleanrl_model")
    teacher = load_teacher("td3.cleanrl_model")
    gives(teacher, to_limits(NET(X).tanh()))
    np.testing.assert_allclose(
        teacher.critic(X, X[:, :2]), critic(torch.cat([X, X[:, :2]], 1))[:, 0], atol=1e-6
    )


def test_cleanrl_ppo_lacks_its_statistics(refused):
    net = mlp(3, 8, 8, 2, activation=nn.Tanh)
    agent = nn.ModuleDict({"actor_mean": net, "critic": mlp(3, 8, 1)}).state_dict()
    torch.save({"actor_logstd": torch.zeros(1, 2), **agent}, "ppo.cleanrl_model")
    refused(
        "evaluate",
        ENV,
        "--teacher",
        "ppo.cleanrl_model",
        naming=["vecnormalize.pkl", "--no-normalize"],
    )
    gives(load_teacher("ppo.cleanrl_model", ENV, normalize=False), net(X).clamp(LOW, HIGH))


def test_td3_reference_code(refused):
    critic = mlp(5, 8, 8, 1)
    torch.save(renamed(NET, "l1", "l2", "l3"), "TD3_0_actor", _use_new_zipfile_serialization=False)
    torch.save(
        renamed(critic, "l1", "l2", "l3") | renamed(mlp(5, 8, 8, 1, seed=2), "l4", "l5", "l6"),
        "TD3_0_critic",
    )
    teacher = load_teacher("TD3_0_actor", ENV)
    gives(teacher, to_limits(NET(X).tanh()))
    np.testing.assert_allclose(
        teacher.critic(X, X[:, :2]), critic(torch.cat([X, X[:, :2]], 1))[:, 0], atol=1e-6
    )
    refused("evaluate", ENV, "--teacher", "TD3_0_critic", naming=["5 inputs", "critic"])


@pytest.mark.parametrize(
    ("extra", "naming"),
    [
        (nn.LayerNorm(8), "does not explain"),
        (nn.LSTM(8, 8), "recurrent"),
        (nn.Conv2d(1, 1, 2), "images"),
    ],
)
def test_what_would_be_run_wrongly_is_refused(extra, naming, refused):
    torch.save(nn.Sequential(NET[0], extra, NET[4]).state_dict(), "t.pt")
    refused("evaluate", ENV, "--teacher", "t.pt", naming=naming)


class Bomb:
    def __reduce__(self):
        return os.mkdir, ("exploded",)


@pytest.mark.parametrize(
    "save", [torch.save, lambda x, name: Path(name).write_bytes(pickle.dumps(x))]
)
@pytest.mark.parametrize("content", [NET, Bomb()])
def test_pickled_objects_are_never_opened(save, content, refused):
    save(content, "t.pt")
    refused("evaluate", ENV, "--teacher", "t.pt", "--trust", naming="state_dict()")
    assert not Path("exploded").exists()


def test_pickled_statistics_run_no_code(refused):
    torch.save(NET.state_dict(), "t.pt")
    Path("stats.pkl").write_bytes(pickle.dumps(Bomb()))
    refused(
        "evaluate",
        ENV,
        "--teacher",
        "t.pt",
        "--normalize",
        "stats.pkl",
        naming="not an allowed class",
    )
    assert not Path("exploded").exists()


def save_onnx(path, shape=("batch", 3), dtype=np.float32, extras=(), sample=False):
    weights = NET[0].weight[:2].numpy().T.astype(dtype)
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    nodes = [
        helper.make_node("Reshape", ["x", "rows"], ["flat"]),
        helper.make_node("MatMul", ["flat", "w"], ["y"]),
    ]
    nodes.append(helper.make_node("RandomNormalLike" if sample else "Identity", ["y"], ["out"]))
    nodes += [helper.make_node("Neg", ["y"], [name]) for name in extras]
    outputs = [helper.make_tensor_value_info(name, kind, None) for name in (*extras, "out")]
    constants = [
        numpy_helper.from_array(weights, "w"),
        helper.make_tensor("rows", TensorProto.INT64, [2], [-1, 3]),
    ]
    graph = helper.make_graph(
        nodes, "g", [helper.make_tensor_value_info("x", kind, shape)], outputs, constants
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7), path
    )
    return X @ NET[0].weight[:2].T


@pytest.mark.parametrize(
    "options",
    [{}, {"shape": (1, 3)}, {"shape": (8, 3)}, {"shape": (1, 1, 1, 3)}, {"shape": (3,)},
     {"shape": ("batch", "n")}, {"dtype": np.float64}, {"extras": ("value", "log_prob")}],
    ids=str,
)  # fmt: skip
def test_onnx(options):
    y = save_onnx("model", **options)
    gives(load_teacher("model", ENV), y.clamp(LOW, HIGH))
    gives(load_teacher("model", ENV, squash="rescale"), to_limits(y.clamp(-1, 1)))


def test_a_teacher_that_samples_is_refused(refused):
    save_onnx("t.onnx", sample=True)
    refused("evaluate", ENV, "--teacher", "t.onnx", naming="two calls on one input differ")
    with pytest.raises(DistillError, match="samples"):
        distill.fit("pendulum", lambda x: torch.rand(len(x), 1))


def save_exported(path):
    with Path(path).open("wb") as file:
        torch.export.save(torch.export.export(NET, (X[:1],)), file)


def save_script(path):
    with warnings.catch_warnings(action="ignore"):
        torch.jit.script(NET).save(path)


@pytest.mark.parametrize("save", [save_exported, save_script])
@pytest.mark.slow
def test_programs_need_trust_every_time(save, cli, refused):
    save("t.bin")
    refused("fit", ENV, "--teacher", "t.bin", naming="--trust")
    gives(load_teacher("t.bin", ENV, trust=True), NET(X).clamp(LOW, HIGH))
    cli("fit", ENV, "--teacher", "t.bin", "--trust", *QUICK)
    assert "trust" not in Path("controller.json").read_text().replace(Path.cwd().name, "")
    refused("evaluate", "controller.json", "--env", ENV, naming="--trust")
    cli("evaluate", "controller.json", "--trust", "--episodes", 2)


@pytest.mark.parametrize("critic_widths", [(6, 5), (7, 6, 5)])
def test_tensorflow_checkpoints(critic_widths):
    actor, critic = write_ddpg_checkpoint("model.chkp", 3, (8, 8), 2, critic_widths)
    for name in ("model.chkp", "model.chkp.index", "model.chkp.data-00000-of-00001", "."):
        teacher = load_teacher(name, ENV)
        gives(teacher, to_limits(torch.tensor(actor(X.numpy()))))
    x = X.numpy()
    np.testing.assert_allclose(
        teacher.critic(x, x[:, :2]), critic(x, x[:, :2]), rtol=1e-4, atol=1e-4
    )
    crc = 0xE3069283  # the published check value of CRC-32C
    assert masked_crc(b"123456789") == ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


@pytest.mark.parametrize(
    "name",
    [
        *(f"ddpg/{n}.safetensors" for n in THIRD_PARTY),
        "tensorflow/cartpole",
        "tensorflow/quadcopter",
    ],
)
def test_third_party_controllers_give_their_authors_actions(name, data):
    plant, expected = Path(name).stem, np.load(data / "ddpg" / "expected.npz")
    teacher, seen = load_teacher(data / name, plant), expected[f"{plant}/observations"]
    np.testing.assert_allclose(teacher(seen), expected[f"{plant}/actions"], atol=1e-4)
    assert teacher.has_critic == name.startswith("tensorflow")


SAVERS = {
    "safetensors": lambda path: save_file(NET.state_dict(), path),
    "torch": lambda path: torch.save(NET.state_dict(), path),
    "old torch": lambda path: torch.save(
        NET.state_dict(), path, _use_new_zipfile_serialization=False
    ),
    "onnx": save_onnx,
    "script": save_script,
    "export": save_exported,
}


@pytest.mark.parametrize("share", [0, 0.02, 0.5, 0.97])
@pytest.mark.parametrize("kind", SAVERS)
@pytest.mark.slow
def test_truncated_files(kind, share, refused):
    SAVERS[kind]("t")
    content = Path("t").read_bytes()
    Path("t").write_bytes(content[: int(share * len(content))])
    refused("evaluate", ENV, "--teacher", "t", "--trust", naming="teacher t")


@pytest.mark.parametrize("kind", ["torch", "script", "export"])
def test_a_flipped_weight_fails_the_archives_checksum(kind, refused):
    SAVERS[kind]("t")
    content = bytearray(Path("t").read_bytes())
    content[content.index(NET[2].weight.numpy().tobytes())] ^= 1
    Path("t").write_bytes(content)
    refused("evaluate", ENV, "--teacher", "t", "--trust", naming="corrupt")


@pytest.mark.parametrize("part", ["index", "data-00000-of-00001"])
@pytest.mark.parametrize(
    "damage", [lambda b: b[:60], lambda b: b[:40] + bytes([b[40] ^ 1]) + b[41:]]
)
def test_damaged_tensorflow_checkpoints(part, damage, refused):
    write_ddpg_checkpoint("m", 3, (8,), 2, (6, 5))
    Path(f"m.{part}").write_bytes(damage(Path(f"m.{part}").read_bytes()))
    line = refused("evaluate", ENV, "--teacher", "m")
    assert "truncated" in line or "corrupt" in line


def test_a_teacher_over_two_gibibytes_is_refused_unread(refused):
    with zipfile.ZipFile("t.zip", "w") as archive:
        archive.writestr("data", "{}")
        archive.writestr("policy.pth", "")
        archive.getinfo("policy.pth").file_size = 3 << 30
    refused("evaluate", ENV, "--teacher", "t.zip", naming="2 GiB")


class Model:
    def predict(self, observation, deterministic=False):
        return observation[..., :2] + (
            0 if deterministic else np.random.default_rng().random()
        ), None


@pytest.mark.parametrize(
    "policy",
    [
        lambda x: x[..., :2],
        lambda x: np.eye(2, 3) @ x,
        lambda x: [x[0], x[1]],
        lambda x: x[:2] / np.linalg.norm(x) * np.linalg.norm(x[::-1]),
        lambda x: (nn.functional.linear(x, torch.eye(2, 3)), "value"),
        Model(),
    ],
    ids=range(6),
)
def test_python_objects(policy):
    gives(
        open_teacher(policy, None, interface_of(resolve_env(ENV)), Setup()),
        X[:, :2].clamp(LOW, HIGH),
    )


def test_a_module_runs_in_eval_mode_and_is_left_as_it_was():
    net = nn.Sequential(nn.Dropout(), mlp(3, 8, 2), nn.BatchNorm1d(2)).double()
    teacher = open_teacher(net, None, interface_of(resolve_env(ENV)), Setup())
    assert net.training
    gives(teacher, net.eval()(X.double()).detach().clamp(LOW, HIGH))


def test_nan_from_a_teacher_names_it():
    def broken(x):
        return np.where(x[:, :1] > 0.34, np.nan, 0.0)

    with pytest.raises(DistillError, match="teacher broken gave NaN"):
        distill.fit("pendulum", broken, output="c.json")
    assert not Path("c.json").exists()


def test_format_1_teachers_stay_readable(refused):
    teacher = load_teacher(FIXTURES / "teacher_format1.safetensors")
    assert teacher([0.1, -0.2]).item() == pytest.approx(15 * np.tanh(-0.1))
    assert teacher.critic([0.1, -0.2], [1.0]) == pytest.approx(0.9)
    newer = (
        (FIXTURES / "teacher_format1.safetensors")
        .read_bytes()
        .replace(b'"format":"1"', b'"format":"2"')
    )
    Path("t").write_bytes(newer)
    refused("evaluate", "pendulum", "--teacher", "t", naming="format 2")
