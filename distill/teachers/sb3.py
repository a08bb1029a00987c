"""Stable-Baselines3 and sb3-contrib zips, from any release.

The network comes from `policy.pth`, and from the plain JSON that `data` keeps beside its pickles.
"""

import io
import json
import re
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from distill.core.errors import DistillError
from distill.core.settings import TeacherOptions
from distill.core.spaces import Actions
from distill.readers.containers import check_unpacked
from distill.teachers.checkpoints import MAX_BYTES, leaves, load_checkpoint, tensors_of
from distill.teachers.layers import refuse_leftovers, take_chain
from distill.teachers.network import RECURRENT, Layer, Network, clamp, find_activation
from distill.teachers.normalization import find_normalizer
from distill.teachers.sb3_traces import holding_idle_inputs, training_returns, was_normalised
from distill.teachers.surroundings import evaluated_returns, read_surroundings
from distill.teachers.teacher import SavedReturns, Stored, concatenating

# For each family, the prefixes of its actor's layers, and those of tensors that no action needs.
_FAMILIES = {
    "td3": (("actor.mu.",), ("actor_target.", "critic_target.", "critic.")),
    "sac": (("actor.latent_pi.", "actor.mu."), ("actor.log_std", "critic_target.", "critic.")),
    "dqn": (("q_net.q_net.",), ("q_net_target.",)),
    "qrdqn": (("quantile_net.quantile_net.",), ("quantile_net_target.",)),
    "ars": (("action_net.",), ()),
    "on-policy": (
        ("mlp_extractor.shared_net.", "mlp_extractor.policy_net.", "action_net."),
        ("log_std", "mlp_extractor.value_net.", "value_net."),
    ),
}
_MODULES = {
    "stable_baselines3.td3": "td3",
    "stable_baselines3.sac": "sac",
    "sb3_contrib.tqc": "sac",
    "stable_baselines3.dqn": "dqn",
    "sb3_contrib.qrdqn": "qrdqn",
    "sb3_contrib.ars": "ars",
    "stable_baselines3.common": "on-policy",
    "stable_baselines3.ppo": "on-policy",
}


def read_sb3(path: Path, options: TeacherOptions) -> Stored:
    with zipfile.ZipFile(path) as archive:
        size = sum(archive.getinfo(name).file_size for name in ("data", "policy.pth"))
        check_unpacked(size, MAX_BYTES, "it")
        data = json.loads(archive.read("data"))
        tensors = tensors_of(leaves(load_checkpoint(io.BytesIO(archive.read("policy.pth")))))
    kwargs = data.get("policy_kwargs") or {}
    _check_observations(data["observation_space"], kwargs, tensors)
    actions = _actions(data["action_space"])
    family = _family(data["policy_class"], tensors)
    activation = _activation(kwargs, family, options)
    actor_prefixes, unneeded = _FAMILIES[family]
    layers = take_chain(tensors, *actor_prefixes)
    actor = _actor(layers, activation, family, data, actions)
    critic = _critic(tensors, activation, actions)
    refuse_leftovers({key: value for key, value in tensors.items() if not key.startswith(unneeded)})

    around, why = read_surroundings(path), None
    if around.normalized:
        why = "its config.yml says that observations were normalised"
    elif was_normalised(data, on_policy=family in ("on-policy", "ars")):
        why = "it was trained behind VecNormalize"
    normalizer = find_normalizer(around.statistics, options, why)
    if normalizer is None and options.normalize is None:
        with zipfile.ZipFile(path) as archive, suppress(Exception):  # no action needs that part
            normalizer = holding_idle_inputs(archive, layers[0][0].shape)
    saved = evaluated_returns(path, data.get("num_timesteps"))
    if saved is None and (returns := training_returns(data)) is not None:
        # Those were with exploration, which some agents lean on.
        saved = SavedReturns(returns, "its last episodes of training", far_below=0.9)
    return Stored(
        actor,
        actor.inputs,
        _squash(family, data),
        actions,
        critic,
        normalizer,
        around.view,
        around.trained_on,
        saved_returns=saved,
        other_wrappers=tuple(around.other_wrappers),
    )


def _check_observations(space: dict[str, Any], kwargs: dict[str, Any], tensors: Any) -> None:
    kind = _class_name(space[":type:"])
    if kind != "Box":
        raise DistillError(f"it takes {kind} observations; a linear law needs a Box of numbers.")
    if len(space.get("_shape") or space.get("shape") or ()) > 2:
        raise DistillError("it takes images; a linear law needs a state vector.")
    extractor = _class_name(kwargs.get("features_extractor_class", "FlattenExtractor"))
    if extractor != "FlattenExtractor" or any("features_extractor" in key for key in tensors):
        raise DistillError("it has a custom feature extractor. Export the policy to ONNX instead.")


def _class_name(text: object) -> str:
    return str(text).rstrip("'>").rpartition(".")[2]


def _actions(space: dict[str, Any]) -> Actions:
    kind = _class_name(space[":type:"])
    if kind == "Discrete":
        return Actions.choices(int(space["n"]), int(space.get("start", 0)))
    if kind != "Box":
        raise DistillError(f"it has {kind} actions; Box or Discrete is needed.")
    low, high = (re.sub(r"[\[\],]", " ", str(space[key])).split() for key in ("low", "high"))
    dtype = np.float64 if space.get("dtype") == "float64" else np.float32
    return Actions.box(np.array(low, dtype), np.array(high, dtype))


def _family(policy: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    module = str(policy.get("__module__"))
    if "recurrent" in module or any("lstm" in key for key in tensors):
        raise DistillError(RECURRENT)
    family = _MODULES.get(module.removesuffix(".policies"))
    if family is None:
        raise DistillError(
            f"its policy class is from {module}, whose forward pass is not known here. "
            "Export the policy to ONNX, or pass the loaded model from Python."
        )
    return family


def _activation(kwargs: dict[str, Any], family: str, options: TeacherOptions) -> str:
    if "activation_fn" not in kwargs:
        return "tanh" if family == "on-policy" else "relu"
    text = str(kwargs["activation_fn"])
    known = text.startswith("<class 'torch.nn.") and find_activation(_class_name(text))
    if name := known or options.activation:
        return name
    raise DistillError(f"its activation_fn is {text[:80]}. Say what that is with --activation.")


def _squash(family: str, data: dict[str, Any]) -> str:
    kwargs = data.get("policy_kwargs") or {}
    if family == "ars":  # the linear policy clips by default, and the other squashes
        linear = "ARSLinearPolicy" in str(data["policy_class"].get("__init__"))
        return "tanh" if kwargs.get("squash_output", not linear) else "clip"
    if family == "on-policy" and kwargs.get("squash_output"):
        # Only gSDE's distribution has the tanh. `predict` rescales either way.
        return "tanh" if kwargs.get("use_sde", data.get("use_sde")) else "rescale"
    return "tanh" if family in ("td3", "sac") else "clip"


def _actor(
    layers: list[Layer], activation: str, family: str, data: dict[str, Any], actions: Actions
) -> Network:
    kwargs = data.get("policy_kwargs") or {}
    if family == "qrdqn":  # the mean over quantiles
        weight, bias = (part.unflatten(0, (-1, actions.size)).mean(0) for part in layers[-1])
        layers = [*layers[:-1], (weight, bias)]
    network, bound = Network.plain(layers, activation), float(kwargs.get("clip_mean", 2.0))
    if family == "sac" and kwargs.get("use_sde", data.get("use_sde")) and bound > 0:
        return Network([*network.steps, clamp(-bound, bound)], activation)
    return network


def _critic(
    tensors: dict[str, Tensor], activation: str, actions: Actions
) -> Callable[[Tensor, Tensor], Tensor] | None:
    """The first critic, on actions scaled to ±1. TQC's quantiles are averaged."""
    layers = take_chain(tensors, "critic.qf0.")
    if not layers:
        return None
    network = Network.plain(layers, activation)
    value = concatenating(lambda both: network(both).mean(-1, keepdim=True))
    return lambda x, u: value(x, actions.to_unit(u))
