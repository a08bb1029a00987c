"""State dicts and training checkpoints: by a library's layout, by `--layers`, or as a plain MLP."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from distill.core.errors import DistillError, warn
from distill.core.progress import note
from distill.core.settings import TeacherOptions
from distill.core.spaces import Actions, Interface
from distill.teachers.layers import (
    Tensors,
    first_guess,
    in_order,
    refuse_leftovers,
    spelt_out,
    take_layers,
)
from distill.teachers.libraries import RECOGNISERS, Layout, Leaves
from distill.teachers.network import Layer, Network, is_chain, linear
from distill.teachers.normalization import (
    find_normalizer,
    stored_statistics,
    warn_of_unused_statistics,
)
from distill.teachers.surroundings import configured
from distill.teachers.teacher import Stored, concatenating
from distill.teachers.torch_files import flatten, leaves, load_weights

_ACTOR = re.compile(
    r"(actor|policy|pi|model|agent|net|online|eval|q)"
    r"(_?(net|network|mean|state|dict|local|model|weights))*|state_dict"
)
_BESIDE_ACTOR = re.compile(r"critic|target|optim|value|sched|rng|log_?std|alpha|^(qf?|vf?)\d*(_|$)")
_DEVIATION = r"(.*[._])?(log_?(std|sigma)|std|sigma)(_?(layer|linear|head|net|fc))?(\.|$)"


def read_state_dict(
    content: Any, path: Path, env: Interface | None, options: TeacherOptions, ordered: bool
) -> Stored:
    """`ordered` says that the file kept the order in which its layers were defined."""
    if isinstance(content, tuple | list):  # CleanRL saves (actor, critic, ...)
        content = dict(zip(("actor", "critic"), content, strict=False))
    everything, tensors = leaves(content), flatten(content)
    if not tensors:
        raise DistillError(
            "it holds no tensors. Save a state dict: torch.save(actor.state_dict())."
        )
    layout = next(filter(None, (recognise(everything) for recognise in RECOGNISERS)), None)
    normalizer, statistics = layout.normalizer if layout else None, list[str]()
    if normalizer is None:
        normalizer, statistics = _statistics(everything, options)
    plain = {key: tensor for key, tensor in tensors.items() if key not in statistics}
    root, beside = _find_actor(plain)
    layout = layout or Layout("", None, _DEVIATION, "relu", "tanh", ("activation", "squash"))
    root = root if layout.root is None else layout.root

    if options.layers:
        steps, used = spelt_out(options.layers, tensors, root)
        if options.activation:
            warn("--activation has no effect with --layers, which names each activation.")
        if used and f"{used[0]}.weight" not in tensors:
            normalizer, statistics = None, used[:1]  # they are named as the first step already
        network = Network(steps)
        stored = Stored(network, network.inputs, "clip", assumed=("squash",) * network.ends_in_tanh)
    else:
        refuse_leftovers({key: tensor for key, tensor in plain.items() if "weight_hh" in key})
        stored = _by_layout(layout, _under(plain, root), path, env, options, ordered)
        stored = _with_critic(stored, _critics(beside, plain, path), ordered)
    if normalizer and options.normalize is None:
        note(f"{path.name}: normalising observations with the statistics stored in it.")
    elif options.normalize is None and not statistics:
        warn_of_unused_statistics(everything, path.name, stored.inputs)
    if "actor_logstd" in beside and normalizer is None:
        why = "CleanRL's PPO normalises observations but does not save the statistics"
        normalizer = find_normalizer([], options, why)
    _check_separate_statistics(path, options)
    return replace(stored, normalizer=normalizer)


def _statistics(everything: Leaves, options: TeacherOptions) -> tuple[Any, list[str]]:
    """A fault in them does not matter where the user has overridden them."""
    try:
        return stored_statistics(everything)
    except DistillError:
        if options.normalize is None:
            raise
        return None, []


def _check_separate_statistics(path: Path, options: TeacherOptions) -> None:
    """skrl can save each module in a file of its own."""
    for name in ("state_preprocessor", "observation_preprocessor"):
        sibling = path.with_name(path.name.replace("policy", name))
        if sibling != path and sibling.is_file() and options.normalize is None:
            raise DistillError(
                f"its statistics are in {sibling.name}. Give the checkpoint of the whole agent, "
                "or pass --no-normalize."
            )


def _under(tensors: Tensors, root: str) -> Tensors:
    return {key[len(root) :]: tensor for key, tensor in tensors.items() if key.startswith(root)}


def _find_actor(tensors: Tensors) -> tuple[str, dict[str, Tensors]]:
    """Go down through a training checkpoint to the actor's prefix. Also gives what is beside it."""
    root, beside = "", dict[str, Tensors]()
    while True:
        shared, dot, _ = os.path.commonprefix(list(tensors)).rpartition(".")  # noqa: RUF071
        root += shared + dot
        groups: dict[str, Tensors] = {}
        for key, tensor in _under(tensors, shared + dot).items():
            head, _, tail = key.partition(".")
            groups.setdefault(head, {})[tail] = tensor
        main = [name for name in groups if not _BESIDE_ACTOR.search(name)]
        # A lone scalar, such as the best return so far, is no part of a network.
        main = [name for name in main if set(groups[name]) != {""} or groups[name][""].ndim]
        main = main or [
            name for name in groups if re.fullmatch(r"q_net(work)?(_state_dict)?", name)
        ]
        if len(main) != 1 or len(groups) == 1 or not _ACTOR.fullmatch(main[0]):
            return root, beside
        root, tensors = f"{root}{main[0]}.", groups.pop(main[0])
        beside |= {name: group for name, group in groups.items() if "target" not in name}


def _by_layout(
    layout: Layout,
    actor: Tensors,
    path: Path,
    env: Interface | None,
    options: TeacherOptions,
    ordered: bool,
) -> Stored:
    actor = {key: tensor for key, tensor in actor.items() if not re.match(layout.ignored, key)}
    if env and {key.partition(".")[0] for key in actor} >= {"l1", "l2", "l3"}:
        _refuse_td3_critic(actor, env)
    known = options.activation or configured(path, layout.activation_keys)
    activation = known or layout.activation
    words = first_guess(actor, activation, env.actions.size if env else None)
    squash = f" --squash {layout.squash}" * (
        layout.squash != "clip" and not (env and env.actions.discrete)
    )
    advice = (
        f'Spell out its forward pass as your code has it, starting from --layers "{words}"{squash}.'
    )
    named = take_layers(actor)
    refuse_leftovers(actor, advice)
    layers = [named[name] for name in in_order(named, ordered)]
    if layers and not is_chain([linear(*layer) for layer in layers]):
        raise DistillError(f"its layers ({' '.join(named)}) do not form one chain. {advice}")
    if layers and layout.means_first:
        if "Beta" in (configured(path, ["actor.distribution_cfg.class_name"]) or ""):
            raise DistillError("it acts by a Beta distribution's mean. Export the policy to ONNX.")
        layers[-1] = _first_half(layers[-1])
    network = Network.plain(layers, activation)

    settled = {"activation"} if known or len(layers) == 1 else set()
    settled |= {"scale"} if options.action_scale else set()
    doubts = tuple(doubt for doubt in layout.doubts if doubt not in settled)
    usual = f", as is usual with {layout.library}" * bool(layout.library)
    shown = {"relu": "ReLU", "elu": "ELU"}.get(activation, activation)
    assumed = [f"{shown} between layers{usual} (--activation)"] * ("activation" in doubts)
    assumed += ["squash"] * ("squash" in doubts)
    assumed += ["a max_action of 1 (--action-scale)"] * ("scale" in doubts)
    assumed += ["that its last layer starts with a Gaussian's mean"] * layout.means_first
    limits = layout.actions
    if limits and limits.size == 1:
        limits = Actions.box(*limits.limits.repeat(network.outputs, axis=1))
    return Stored(
        network, network.inputs, layout.squash, limits, assumed=tuple(assumed), doubts=doubts
    )


def _first_half(layer: Layer) -> Layer:
    weight, bias = layer
    return weight.chunk(2)[0], bias.chunk(2)[0]


def _refuse_td3_critic(tensors: Tensors, env: Interface) -> None:
    width = tensors["l1.weight"].shape[-1]
    if width == env.states + env.actions.size:
        raise DistillError(
            f"it takes {width} inputs, the {env.states} observations and {env.actions.size} "
            "actions together, so it is a critic. Give the file that ends in _actor."
        )


def _critics(beside: dict[str, Tensors], tensors: Tensors, path: Path) -> list[Tensors]:
    """Those stored beside the actor, and the file that the TD3 reference code saves next to it."""
    critics = [value for key, value in beside.items() if re.fullmatch(r"critic\w*|qf?1?", key)]
    if "l3.weight" in tensors and path.name.endswith("_actor"):
        sibling = path.with_name(path.name.removesuffix("actor") + "critic")
        critics += [flatten(load_weights(sibling))] if sibling.is_file() else []
    return critics


def _with_critic(stored: Stored, candidates: list[Tensors], ordered: bool) -> Stored:
    """Attach the first candidate that is a plain network on (observation, action)."""
    actor = stored.network
    assert isinstance(actor, Network)
    for tensors in candidates:
        layers = take_layers(tensors)
        if set(layers) == {f"l{i}." for i in range(1, 7)}:  # TD3's twin critics: take the first
            layers = {name: layers[name] for name in ("l1.", "l2.", "l3.")}
        try:
            network = Network.plain(
                [layers[n] for n in in_order(layers, ordered)], actor.activation
            )
        except DistillError:
            continue  # the actor is still good, and asking for the critic gets an error
        if not tensors and (network.inputs, network.outputs) == (actor.inputs + actor.outputs, 1):
            return replace(stored, critic=concatenating(network))
    return stored
