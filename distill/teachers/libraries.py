"""Where each training library keeps its actor in a checkpoint, and how it runs it.

A recogniser takes the checkpoint's leaves, by dotted key. It gives a `Layout` if they are its own.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from distill.core.spaces import Actions
from distill.teachers.normalization import normalizer_of
from distill.teachers.teacher import Normalizer

Leaves = dict[str, Any]


@dataclass(frozen=True)
class Layout:
    """The actor is the chain of linear layers under `root`, less the keys that match `ignored`."""

    library: str
    root: str | None  # None to look for the actor by its name
    ignored: str
    activation: str  # the usual one
    squash: str
    doubts: tuple[str, ...] = ("activation",)  # what differs from one user to the next
    normalizer: Normalizer | None = None
    actions: Actions | None = None
    means_first: bool = False  # the last layer gives the means, and then the deviations
    activation_keys: tuple[str, ...] = ()  # in the params/agent.yaml that Isaac Lab saves


def _before(leaves: Leaves, pattern: str) -> str | None:
    """What precedes `pattern` in the first key that ends with it."""
    matches = (re.fullmatch(rf"((?:.*\.)?){pattern}", key) for key in leaves)
    return next((match[1] for match in matches if match), None)


def _has(leaves: Leaves, pattern: str) -> bool:
    return _before(leaves, pattern) is not None


def cleanrl(leaves: Leaves) -> Layout | None:
    if (root := _before(leaves, "action_scale")) is not None and f"{root}action_bias" in leaves:
        scale, bias = (
            np.asarray(leaves[f"{root}action_{key}"], float) for key in ("scale", "bias")
        )
        limits = Actions.box(bias - scale, bias + scale)
        ignored = r"action_(scale|bias)|fc_logstd|log_?std"
        # Many hand-written actors have these two buffers too, but not these names for their layers.
        theirs = f"{root}fc_mu.weight" in leaves or f"{root}fc_mean.weight" in leaves
        doubts = () if theirs else ("activation",)
        return Layout("CleanRL" * theirs, root, ignored, "relu", "tanh", doubts, actions=limits)
    if (root := _before(leaves, "actor_logstd")) is not None:
        actor = f"{root}actor_mean." if _has(leaves, r"actor_mean\.0\.weight") else None
        return Layout("CleanRL's PPO", actor, "$^", "tanh", "clip", ("activation", "squash"))
    return None


def rsl_rl(leaves: Leaves) -> Layout | None:
    """Before version 4 one module holds actor and critic. A distilled run acts by its student."""
    from_runner, at = {"iter", "infos"} <= leaves.keys(), _before(leaves, r"mlp\.0\.weight")
    if at in ("actor_state_dict.", "student_state_dict.") and (
        from_runner or _has(leaves, r"distribution\..*|obs_normalizer\._mean")
    ):
        root, owner, statistics = at, at, f"{at}obs_normalizer."
    elif (at := _before(leaves, r"(?:actor|student)\.0\.weight")) is not None and (
        f"{at}std" in leaves or from_runner
    ):
        role = "actor" if f"{at}actor.0.weight" in leaves else "student"
        root, owner, statistics = f"{at}{role}.", at, f"{at}{role}_obs_normalizer."
    else:
        return None
    normalizer = None
    for prefix in (statistics, "obs_norm_state_dict."):
        if f"{prefix}_std" in leaves:
            spread = np.asarray(leaves[f"{prefix}_std"], float) + 0.01
            normalizer = normalizer_of(leaves[f"{prefix}_mean"], spread**2, 0)
    limits = None
    if f"{root}distribution.range_scale" in leaves:  # its SAC
        keys = (f"{root}distribution.range_{key}" for key in ("scale", "offset"))
        scale, offset = (np.asarray(leaves[key], float) for key in keys)
        limits = Actions.box(offset - scale, offset + scale)
    deviation = re.compile(re.escape(owner) + r"(distribution\.)?(log_)?std(_param)?")
    return Layout(
        "rsl_rl",
        root,
        r"obs_normalizer|distribution|(log_)?std",
        "elu",
        "tanh" if limits else "clip",
        doubts=("activation",) if from_runner else ("activation", "squash"),
        normalizer=normalizer,
        actions=limits,
        means_first=from_runner and not any(map(deviation.fullmatch, leaves)),
        activation_keys=("policy.activation", "actor.activation", "student.activation"),
    )


def rl_games(leaves: Leaves) -> Layout | None:
    sac = _has(leaves, r"actor\.trunk\.0\.weight") and {"frame", "epoch"} <= leaves.keys()
    root = "actor." if sac else _before(leaves, r"a2c_network\..*")
    if root is None:
        return None
    normalizer = None
    if (at := _before(leaves, r"running_mean_std\.running_var")) is not None:
        mean, variance = (leaves[f"{at}running_mean_std.running_{k}"] for k in ("mean", "var"))
        normalizer = normalizer_of(mean, variance, 1e-5, clip=5)
    return Layout(
        "rl_games",
        root if sac else f"{root}a2c_network.",
        r"value|critic|sigma",
        "relu" if sac else "elu",
        "tanh" if sac else "rescale",
        ("activation", "squash"),
        normalizer,
        means_first=sac,
        activation_keys=("params.network.mlp.activation",),
    )


def skrl(leaves: Leaves) -> Layout | None:
    """It adds nothing to a model's output. Only its off-policy examples squash."""
    own = (
        r"\w+_container\..*|log_std_parameter|\w+_preprocessor\.current_count|target_q_network\..*"
    )
    if not _has(leaves, f"(?:{own})"):
        return None
    roots = (root for root in ("policy.", "q_network.") if any(k.startswith(root) for k in leaves))
    off_policy = _has(leaves, r"(?:critic(?:_1)?|q_network)\..*")
    normalizer = None
    for name in ("state_preprocessor", "observation_preprocessor"):  # version 2 has both
        if f"{name}.running_mean" in leaves:
            spread = np.sqrt(np.asarray(leaves[f"{name}.running_variance"], float)) + 1e-8
            normalizer = normalizer_of(leaves[f"{name}.running_mean"], spread**2, 0, clip=5)
    return Layout(
        "skrl",
        next(roots, ""),
        r"value_layer|log_std",
        "relu" if off_policy else "elu",
        "tanh" if off_policy else "clip",
        ("activation", "squash"),
        normalizer,
        activation_keys=("models.policy.network.0.activations",),
    )


def tianshou(leaves: Leaves) -> Layout | None:
    if (at := _before(leaves, r"model\.model\.model\.0\.weight")) is not None and not _has(
        leaves, r"preprocess\..*"
    ):
        return Layout("Tianshou", f"{at}model.", r"V\.", "relu", "tanh", ("activation", "squash"))
    root = _before(leaves, r"actor\.preprocess\.model\..*")
    root = _before(leaves, r"preprocess\.model\..*") if root is None else f"{root}actor."
    if root is None:
        return None
    on_policy = f"{root}sigma_param" in leaves
    mujoco = on_policy and "obs_rms.mean" in leaves  # only those examples save statistics
    return Layout(
        "Tianshou",
        root,
        "sigma",
        "tanh" if mujoco else "relu",
        "rescale" if on_policy else "tanh",
        ("activation", "squash") if on_policy else ("activation", "squash", "scale"),
    )


def spinning_up(leaves: Leaves) -> Layout | None:
    if (at := _before(leaves, r"(?:mu|logits)_net\.0\.weight")) is not None and (
        f"{at}log_std" in leaves or _has(leaves, r"v\.v_net\..*")
    ):
        return Layout("Spinning Up", at, "log_std", "tanh", "clip", ("activation", "squash"))
    return None


RECOGNISERS: tuple[Callable[[Leaves], Layout | None], ...] = (
    cleanrl, rl_games, tianshou, skrl, rsl_rl, spinning_up,
)  # fmt: skip
