"""Bare state dicts, and the layouts of CleanRL and the TD3 reference code."""

import itertools
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from distill.core.errors import DistillError
from distill.core.spaces import Actions, Interface
from distill.teachers.network import (
    Layer,
    Network,
    chains,
    natural,
    refuse_leftovers,
    take_chain,
    take_layers,
)
from distill.teachers.normalization import find_normalizer
from distill.teachers.teacher import Options, Stored, concatenating
from distill.teachers.torch_files import flatten, load_weights

_ACTOR = re.compile(
    r"(actor|policy|pi|model|agent|net)(_?(net|network|mean|state|dict))*|state_dict"
)
_BESIDE_ACTOR = re.compile(r"critic|target|optim|value|sched|rng|log_?std|alpha|^(qf?|vf?)\d*(_|$)")


def read_state_dict(
    content: Any, path: Path, env: Interface | None, options: Options, ordered: bool
) -> Stored:
    """`ordered` says that the file kept the order in which its layers were defined."""
    if isinstance(content, tuple | list) and content:  # CleanRL: (actor, critic, ...)
        tensors, beside = flatten(content[0]), {"critic": flatten(next(iter(content[1:]), {}))}
    else:
        tensors, beside = _find_actor(flatten(content))
    if not tensors:
        raise DistillError(
            "it holds no tensors. Save a state dict: torch.save(actor.state_dict())."
        )
    names = {key.partition(".")[0] for key in tensors}
    if env and names in ({"l1", "l2", "l3"}, {f"l{i}" for i in range(1, 7)}):
        _refuse_td3_critic(tensors, env)
    if {"action_scale", "action_bias"} <= names:
        stored = _cleanrl_actor(tensors, options)
    else:
        stored = _plain_actor(tensors, options, ordered, cleanrl_ppo="actor_logstd" in beside)
    why = "CleanRL's PPO normalises observations but does not save the statistics"
    normalizer = find_normalizer([], options, why if "actor_logstd" in beside else None)
    critics = [value for key, value in beside.items() if re.fullmatch(r"critic\w*|qf?1?", key)]
    if names == {"l1", "l2", "l3"} and path.name.endswith("_actor"):
        sibling = path.with_name(path.name.removesuffix("actor") + "critic")
        critics += [flatten(load_weights(sibling))] if sibling.is_file() else []
    return replace(_with_critic(stored, critics, ordered), normalizer=normalizer)


def _find_actor(tensors: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Go down through a training checkpoint to the actor. Return it and what stood beside it."""
    beside: dict[str, Any] = {}
    while True:
        shared = os.path.commonprefix(list(tensors)).rpartition(".")[0]  # noqa: RUF071
        groups: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            head, _, tail = key.removeprefix(shared + "." if shared else "").partition(".")
            groups.setdefault(head, {})[tail] = tensor
        main = [name for name in groups if not _BESIDE_ACTOR.search(name)]
        # A lone scalar, such as the best return so far, is no part of a network.
        main = [name for name in main if set(groups[name]) != {""} or groups[name][""].ndim]
        if len(main) != 1 or len(groups) == 1 or not _ACTOR.fullmatch(main[0]):
            cut = len(shared) + bool(shared)
            return {key[cut:]: tensor for key, tensor in tensors.items()}, beside
        tensors = groups.pop(main[0])
        beside |= {name: group for name, group in groups.items() if "target" not in name}


def _refuse_td3_critic(tensors: dict[str, Tensor], env: Interface) -> None:
    width = tensors["l1.weight"].shape[-1]
    if width == env.states + env.actions.size:
        raise DistillError(
            f"it takes {width} inputs, the {env.states} observations and {env.actions.size} "
            "actions together, so it is a critic. Give the file that ends in _actor."
        )


def _cleanrl_actor(tensors: dict[str, Tensor], options: Options) -> Stored:
    scale, bias = (tensors.pop(key).double().numpy() for key in ("action_scale", "action_bias"))
    take_layers(tensors, "fc_logstd.")
    layers = take_chain(tensors, "fc1.", "fc2.", "fc_mu.", "fc_mean.")
    refuse_leftovers(tensors)
    network = Network(layers, options.activation or "relu")
    return Stored(network, network.inputs, "tanh", Actions.box(bias - scale, bias + scale))


def _plain_actor(
    tensors: dict[str, Tensor], options: Options, ordered: bool, cleanrl_ppo: bool
) -> Stored:
    layers = take_layers(tensors)
    refuse_leftovers(tensors)
    activation, squash = ("tanh", "clip") if cleanrl_ppo else ("relu", "tanh")
    network = Network(_in_order(layers, ordered), options.activation or activation)
    guessed = len(layers) > 1 and not options.activation
    assumed = [f"{'ReLU' if activation == 'relu' else 'tanh'} between layers (--activation)"]
    return Stored(network, network.inputs, squash, assumed=(*assumed[:guessed], "squash"))


def _in_order(layers: dict[str, Layer], ordered: bool) -> list[Layer]:
    """Numbered layers go by their numbers, and differently named ones by how their shapes chain."""
    families: dict[str, list[str]] = {}
    for name in layers:
        families.setdefault(re.sub(r"\d+", "#", name), []).append(name)
    runs = [sorted(names, key=natural) for names in families.values()]
    orders = itertools.permutations(runs) if len(runs) <= 6 else [runs]
    options = ([layers[name] for run in order for name in run] for order in orders)
    fitting = [option for option in options if chains(option)]
    if len(fitting) > 1 and not ordered:
        raise DistillError(
            f"the order of its layers ({' '.join(layers)}) follows from neither names nor shapes. "
            "Save it with torch.save, which keeps the order."
        )
    return fitting[0] if fitting else list(layers.values())


def _with_critic(stored: Stored, candidates: list[dict[str, Tensor]], ordered: bool) -> Stored:
    """Attach the first candidate that is a plain network on (observation, action)."""
    actor = stored.network
    assert isinstance(actor, Network)
    for tensors in candidates:
        layers = take_layers(tensors)
        if set(layers) == {f"l{i}." for i in range(1, 7)}:  # TD3's twin critics: take the first
            layers = {name: layers[name] for name in ("l1.", "l2.", "l3.")}
        try:
            network = Network(_in_order(layers, ordered), actor.activation)
        except DistillError:
            continue  # the actor is still good, and asking for the critic gets an error
        if not tensors and (network.inputs, network.outputs) == (actor.inputs + actor.outputs, 1):
            return replace(stored, critic=concatenating(network))
    return stored
