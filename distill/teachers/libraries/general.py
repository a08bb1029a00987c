"""The libraries that train on any Gymnasium task."""

import re
from dataclasses import replace

import numpy as np

from distill.core.errors import DistillError
from distill.core.spaces import Actions
from distill.teachers.layouts import (
    TANH,
    Checkpoint,
    Layout,
    Settings,
    open_to_question,
    span,
    usual,
)
from distill.teachers.normalization import normalizer_of
from distill.teachers.teacher import Normalizer

# They pick among sampled actions, or decode them with a second network.
_D3RLPY_WITHOUT_AN_ACTOR = re.compile(r"(discrete_?)?bcq|bear|crr|plas.*|.*transformer", re.I)
_RLLIB_DEPTH = 5  # folders from a module's state up to its trial's


def cleanrl(file: Checkpoint) -> Layout | None:
    if (root := file.before("action_scale")) is not None and f"{root}action_bias" in file.leaves:
        limits = span(file.numbers(f"{root}action_bias"), file.numbers(f"{root}action_scale"))
        # Many other actors have these two buffers too, but not these names for their layers.
        theirs = file.has(re.escape(root) + r"fc_(mu|mean)\.weight")
        library, guesses = ("CleanRL", usual()) if theirs else ("", usual("activation"))
        return Layout(library, "relu", "tanh", guesses, root, "action_(scale|bias)", actions=limits)
    if (root := file.before("actor_logstd")) is not None:
        lacks = "CleanRL's PPO normalises observations but does not save the statistics"
        guesses = usual("activation", "squash")
        return Layout("CleanRL's PPO", "tanh", "clip", guesses, root, lacks=lacks)
    return None


def tianshou(file: Checkpoint) -> Layout | None:
    """A deterministic actor gives `max_action` · tanh. That is 1 by default, and the action's
    limit in the library's examples, and no file holds it."""
    guesses = usual("activation", "squash")
    at = file.before(r"model\.model\.model\.0\.weight")
    if at is not None and not file.has(r"preprocess\..*"):
        return Layout("Tianshou", "relu", "tanh", guesses, f"{at}model.")
    root = file.before(r"actor\.preprocess\.model\..*")
    root = file.before(r"preprocess\.model\..*") if root is None else f"{root}actor."
    if root is None:
        return None
    if f"{root}sigma_param" in file.leaves:  # on-policy. Only its MuJoCo examples save statistics.
        activation = "tanh" if "obs_rms.mean" in file.leaves else "relu"
        return Layout("Tianshou", activation, "rescale", guesses, root)
    deterministic = file.has(re.escape(root) + r"last\..*")
    scale = (open_to_question if deterministic else usual)("action_scale")
    return Layout("Tianshou", "relu", "tanh", {**guesses, **scale}, root)


def spinning_up(file: Checkpoint) -> Layout | None:
    at = file.before(r"(?:mu|logits)_net\.0\.weight")
    if at is not None and (f"{at}log_std" in file.leaves or file.has(r"v\.v_net\..*")):
        return Layout("Spinning Up", "tanh", "clip", usual("activation", "squash"), at)
    return None


def rllib(file: Checkpoint) -> Layout | None:
    """Its old models and its RLModules. By default it maps ±1 to the environment's limits.

    Without exploration, only the old SAC squashes its means.
    """
    root = file.before(r"_hidden_layers\.0\._model\.0\.weight")
    old, sac = root is not None, bool(root and root.endswith("action_model."))
    if root is None and (root := file.before(r"(?:pi|af)\.net\.mlp\.0\.weight")) is None:
        return None
    settings = file.beside("class_and_ctor_args.pkl", 0) or file.stored
    run = file.beside("params.json", _RLLIB_DEPTH) or settings
    layout = Layout(
        "RLlib",
        "relu" if sac else "tanh",
        "tanh" if sac else "rescale",
        usual("activation", "squash"),
        root,
        means_first=True,
    )
    config = r"policy_model_config\." if sac else r"model\." if old else ""
    layout = layout.with_activation(run if old else settings or run, config + "fcnet_activation")
    if not sac and run.get("normalize_actions") is False:
        layout = replace(layout, squash="clip").knowing("squash")
    if file.has(r"(?:pi|af)\.net\.mlp\.[1-9]\.weight|(?:advantage|value)_module\..*"):
        layout = replace(layout, fault="its head has hidden layers, with their own activation.")
    filtered = "MeanStd" in str(run.get("observation_filter")) or any(
        any(folder.glob("env_runner/*/MeanStdFilter*"))
        for folder in file.path.resolve().parents[:_RLLIB_DEPTH]
    )
    return replace(layout, lacks="it was trained behind MeanStdFilter") if filtered else layout


def d3rlpy(file: Checkpoint) -> Layout | None:
    """Versions 1 and 2. Its actor gives tanh, which only an action scaler maps any further."""
    encoder = r"\._encoder\._(?:fcs|layers)\.0\.weight"
    roles = [
        role for role in ("policy", "imitator", "q_funcs?") if file.has(rf"_?{role}.*{encoder}")
    ]
    if not roles:
        return None
    settings = file.stored or file.beside("params.json", 0)
    root = next(key.partition(".")[0] for key in file.leaves if re.match(rf"_?{roles[0]}\.", key))
    scores = (
        roles[0] == "q_funcs?" or "discrete" in str(settings.get("algorithm|config.type")).lower()
    )
    layout = Layout(
        "d3rlpy",
        "relu",
        "clip",
        usual() if settings else usual("activation", "squash"),
        f"{root}.",
        ending=() if scores else (TANH,),
        normalizer=_d3rlpy_scaler(settings),
    ).with_activation(settings, r"(actor_)?encoder_factory\.params\.(last_)?activation")
    if (low := settings.get(r"action_scaler\.params\.minimum")) is not None:
        limits = Actions.box(low, settings.get(r"action_scaler\.params\.maximum"))
        layout = replace(layout, squash="rescale", actions=limits)
    algorithm = str(settings.get(r"algorithm|config\.type"))
    if _D3RLPY_WITHOUT_AN_ACTOR.fullmatch(algorithm) or roles[:2] == ["policy", "imitator"]:
        raise DistillError(
            "its algorithm does not act by one network. Export it with save_policy('policy.onnx')."
        )
    if settings.get(r"(actor_)?encoder_factory\.params\.exclude_last_activation"):
        return replace(layout, fault="its settings leave out the last activation.")
    return layout


def _d3rlpy_scaler(settings: Settings) -> Normalizer | None:
    def numbers(key: str) -> np.ndarray:
        return np.array(settings.get(rf"(observation_)?scaler\.params\.{key}"), float)

    kind = settings.get(r"(observation_)?scaler\.type")
    if kind == "standard":
        return normalizer_of(numbers("mean"), numbers("std") ** 2, 0, added=numbers("eps").item())
    if kind == "min_max":
        low, high = numbers("minimum"), numbers("maximum")
        if settings.get(r"observation_scaler\.type") is None:  # version 1 maps to 0 and 1
            return normalizer_of(low, (high - low) ** 2, 0)
        return normalizer_of((low + high) / 2, ((high - low) / 2) ** 2, 0)
    if kind is not None:
        raise DistillError(f"its observations go through a {kind} scaler, which is not read.")
    return None


def brax(file: Checkpoint) -> Layout | None:
    """A tuple of statistics, policy and perhaps value. It gathers the statistics even where it
    does not use them, and its environments take actions within ±1."""
    if not file.has(r"0\.summed_variance(\..*)?"):
        return None
    part = ".state" if "0.mean.state" in file.leaves else ""  # of a dict of observations
    root = "1.policy." if file.has(r"1\.policy\..*") else "1."
    is_ppo = root != "1." or file.has(r"2\.params\..*")
    squashed = file.has(re.escape(root) + r"params\.hidden_0\.kernel")
    guesses = usual("squash", "normalize") | (usual if is_ppo else open_to_question)("activation")
    return Layout(
        "Brax",
        "silu" if is_ppo else "relu",
        "clip",
        guesses,
        root,
        ending=(TANH,) if squashed else (),
        normalizer=normalizer_of(
            file.leaves[f"0.mean{part}"], file.numbers(f"0.std{part}") ** 2, 0
        ),
        means_first=squashed,
    )


def omnisafe(file: Checkpoint) -> Layout | None:
    """It maps ±1 to the environment's limits. Its off-policy actors are called `net`."""
    on_policy = {"pi.log_std", "pi.mean.0.weight"} <= file.leaves.keys()
    settings = file.beside("config.json")
    theirs = "pi._log2" in file.leaves or settings.get(r"model_cfgs\.actor\.activation")
    if not on_policy and not ("pi.net.0.weight" in file.leaves and theirs):
        return None
    return Layout(
        "OmniSafe",
        "tanh" if on_policy else "relu",
        "rescale" if on_policy else "tanh",
        usual("activation"),
        "pi.",
        ignored="_log2",
        means_first="pi._log2" in file.leaves,
    ).with_activation(settings, r"model_cfgs\.actor\.activation")


def torchrl(file: Checkpoint) -> Layout | None:
    """Its users build their own networks, and its state dicts show nothing of them but layers."""
    if not any(re.search(r"(^|\.)module\.\d+\.module\.", key) for key in file.keys_as_saved):
        return None
    guesses = open_to_question("activation", "squash")
    ignored = r".*(state_independent_scale|scale_lb)"
    return Layout("TorchRL", "tanh", "tanh", guesses, ignored=ignored, means_first=True)
