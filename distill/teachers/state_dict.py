"""State dicts and training checkpoints: by a library's layout, by `--layers`, or as a plain MLP."""

import io
import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from distill.core.errors import DistillError
from distill.core.progress import note
from distill.core.settings import TeacherOptions
from distill.core.spaces import Interface
from distill.teachers.action_bounds import action_bounds, check_action_bounds
from distill.teachers.actors import critics, find_actor, has_free_deviation, rival_networks, under
from distill.teachers.checkpoints import (
    Leaves,
    Tensors,
    leaves,
    load_checkpoint,
    tensors_of,
    unwrapped,
    walk,
)
from distill.teachers.layers import first_guess, in_order, refuse_leftovers, spelt_out, take_layers
from distill.teachers.layouts import Checkpoint, Layout, Settings, open_to_question, usual
from distill.teachers.libraries import RECOGNISERS
from distill.teachers.network import HIDDEN, Network, is_chain, linear
from distill.teachers.normalization import (
    find_normalizer,
    refuse_unused_statistics,
    stored_statistics,
)
from distill.teachers.teacher import Confidence, Normalizer, Stored, concatenating

_OF_A_LAYER = re.compile(r"(^|\.)(weight|bias|running_var)")
_ACTIVATION_KEY = "(actor_|hidden_)?(activation(_fn)?|nonlinearity)"
# The libraries whose critics read actions in the environment's units. Others give them ±1.
_CRITIC_IN_ITS_UNITS = ("", "CleanRL", "skrl")


def read_state_dict(
    content: Any, path: Path, env: Interface | None, options: TeacherOptions, ordered: bool
) -> Stored:
    """`ordered` says that the file kept the order in which its layers were defined."""
    content, file = _opened(content, path)
    tensors = tensors_of(file.leaves)
    if not tensors:
        raise DistillError(
            "it holds no tensors. Save a state dict: torch.save(actor.state_dict())."
        )
    layout = next(filter(None, (recognise(file) for recognise in RECOGNISERS)), None)
    normalizer, statistics = layout.normalizer if layout else None, list[str]()
    if normalizer is None:
        normalizer, statistics = _statistics(file.leaves, options)
    bounds = {} if layout and layout.actions else action_bounds(file.leaves)
    accounted = {*statistics, *bounds}
    plain = _of_networks({k: t for k, t in tensors.items() if k not in accounted}, content)
    layout = layout or _plain_layout(plain).with_activation(Settings(file.leaves), _ACTIVATION_KEY)
    own = {k: t for k, t in under(plain, layout.root).items() if not re.match(layout.ignored, k)}
    actor = find_actor(own, env)
    shared = "".join(os.path.commonprefix(list(actor)).rpartition(".")[:2])  # noqa: RUF071

    if options.layers:
        steps, used = spelt_out(options.layers, tensors, layout.root + shared)
        if used and f"{used[0]}.weight" not in tensors:
            normalizer, statistics = None, used[:1]  # they are named as the first step already
        network = Network(steps)
        guesses = {"squash": Confidence.LIKELY}
        stored = Stored(network, network.inputs, "clip", guesses=guesses)
    else:
        refuse_leftovers({key: tensor for key, tensor in plain.items() if "weight_hh" in key})
        stored = _by_layout(layout, under(actor, shared), env, options, ordered)
        stored = _with_critic(stored, plain | _critic_beside(path, plain))
    if not options.action_scale:
        check_action_bounds(bounds, env)
    if normalizer and options.normalize is None:
        note(f"{path.name}: normalising observations with the statistics stored with it.")
    elif not statistics:
        refuse_unused_statistics(file.leaves, stored.inputs, options)
    if normalizer is None:
        normalizer = find_normalizer([], options, layout.lacks)
    return replace(stored, normalizer=normalizer, input_bound=layout.input_bound)


def _opened(content: Any, path: Path) -> tuple[Any, Checkpoint]:
    """With the parts that some libraries leave unnamed, or pack once more."""
    settings: Leaves = {}
    if isinstance(content, dict) and isinstance(content.get("torch"), bytes):  # d3rlpy 2
        settings = leaves(json.loads(content["config"]))
        content = load_checkpoint(io.BytesIO(content["torch"]))
    elif isinstance(content, dict) and {"weights", "policy_spec"} <= content.keys():  # RLlib
        settings, content = leaves(content["policy_spec"]), content["weights"]
    elif isinstance(content, tuple | list) and content and isinstance(content[0], dict):
        content = dict(zip(("actor", "critic"), content, strict=False))  # CleanRL
    keys = [prefix + key for prefix, key, _ in walk(content)]
    return content, Checkpoint(path, leaves(content), keys, Settings(settings))


def _statistics(everything: Leaves, options: TeacherOptions) -> tuple[Normalizer | None, list[str]]:
    """A fault in them does not matter where the user has overridden them."""
    try:
        return stored_statistics(everything)
    except DistillError:
        if options.normalize is None:
            raise
        return None, []


def _of_networks(tensors: Tensors, content: Any) -> Tensors:
    """Less those that lie beside the state dicts, such as the best return or the last states."""
    homes = {unwrapped(prefix + key): prefix for prefix, key, _ in walk(content)}
    modules = {home for key, home in homes.items() if _OF_A_LAYER.search(key)}
    return {key: t for key, t in tensors.items() if key not in homes or homes[key] in modules}


def _plain_layout(tensors: Tensors) -> Layout:
    """A DDPG actor. One with a free deviation is no such thing, and has no usual form."""
    if has_free_deviation(tensors):
        return Layout("", "tanh", "clip", open_to_question("activation", "squash"))
    return Layout("", "relu", "tanh", usual("activation", "squash"))


def _by_layout(
    layout: Layout, actor: Tensors, env: Interface | None, options: TeacherOptions, ordered: bool
) -> Stored:
    if env and {key.partition(".")[0] for key in actor} >= {"l1", "l2", "l3"}:
        _refuse_td3_critic(actor, env)
    activation = options.activation or layout.activation
    words = first_guess(actor, activation, env.actions.size if env else None)
    words += "".join(f" {step.operation}" for step in layout.ending if not step.constants)
    scaled = layout.squash != "clip" and not (env and env.actions.discrete)
    flags = f'--layers "{words}"' + (f" --squash {layout.squash}" if scaled else "")
    advice = f"Spell out its forward pass as your code has it, starting from {flags}."
    if layout.fault:
        raise DistillError(f"{layout.fault} Export the policy to ONNX. Or: {advice}")
    if len(networks := rival_networks(actor)) > 1:
        each = " or ".join(f'--layers "{first_guess(part, activation, None)}"' for part in networks)
        squash = f", with --squash {layout.squash}" if scaled else ""
        raise DistillError(f"it holds several networks. Name the actor: {each}{squash}.")
    named = take_layers(actor)
    refuse_leftovers(actor, advice)
    steps = [step for name in in_order(named, ordered) for step in (linear(*named[name]), HIDDEN)]
    if not is_chain(steps):
        raise DistillError(f"its layers ({' '.join(named)}) do not form one chain. {advice}")
    ending = () if env and env.actions.discrete else layout.ending
    network = Network([*steps[:-1], *ending], activation)
    return Stored(
        network,
        network.inputs,
        layout.squash,
        layout.actions,
        library=layout.library,
        guesses=layout.guesses,
        means_first=layout.means_first,
    )


def _refuse_td3_critic(tensors: Tensors, env: Interface) -> None:
    width = tensors["l1.weight"].shape[-1]
    if width == env.states + env.actions.size:
        raise DistillError(
            f"it takes {width} inputs, the {env.states} observations and {env.actions.size} "
            "actions together, so it is a critic. Give the file that ends in _actor."
        )


def _critic_beside(path: Path, tensors: Tensors) -> Tensors:
    """The file that the TD3 reference code saves next to its actor."""
    sibling = path.with_name(path.name.removesuffix("actor") + "critic")
    if "l3.weight" in tensors and path.name.endswith("_actor") and sibling.is_file():
        return tensors_of(leaves({"critic": load_checkpoint(sibling)}))
    return {}


def _with_critic(stored: Stored, tensors: Tensors) -> Stored:
    """Attach the first that is a plain network on (observation, action)."""
    actor = stored.network
    assert isinstance(actor, Network)
    for layers in critics(tensors) if stored.library in _CRITIC_IN_ITS_UNITS else ():
        with suppress(DistillError):  # the actor is still good, and asking for the critic fails
            network = Network.plain(layers, actor.activation)
            if (network.inputs, network.outputs) == (actor.inputs + actor.outputs, 1):
                return replace(stored, critic=concatenating(network))
    return stored
