"""The three libraries that Isaac Lab trains with. It saves their settings as params/agent.yaml."""

import re
from dataclasses import replace

import numpy as np

from distill.core.spaces import Actions
from distill.teachers.layouts import Checkpoint, Layout, Settings, span, usual
from distill.teachers.network import affine
from distill.teachers.normalization import normalizer_of, statistics_at

_SETTINGS = "params/agent.yaml"
_SKRL_OUTPUT = re.compile(r"(?:([\d.]+)\*)?(?:(\w+)\()?(?:Shape\.)?ACTIONS\)?(?:\*([\d.]+))?")


def rsl_rl(file: Checkpoint) -> Layout | None:
    """Before version 4 one module holds actor and critic. A distilled run acts by its student."""
    leaves = file.leaves
    from_runner, at = {"iter", "infos"} <= leaves.keys(), file.before(r"mlp\.0\.weight")
    if at in ("actor_state_dict.", "student_state_dict.") and (
        from_runner or file.has(r"distribution\..*|obs_normalizer\._mean")
    ):
        root, owner, statistics = at, at, f"{at}obs_normalizer._mean"
    elif (at := file.before(r"(?:actor|student)\.0\.weight")) is not None and (
        f"{at}std" in leaves or from_runner
    ):
        role = "actor" if f"{at}actor.0.weight" in leaves else "student"
        root, owner, statistics = f"{at}{role}.", at, f"{at}{role}_obs_normalizer._mean"
    else:
        return None
    means = [key for key in ("obs_norm_state_dict._mean", statistics) if key in leaves]
    limits = None
    if f"{root}distribution.range_scale" in leaves:  # its SAC
        limits = span(*(file.numbers(f"{root}distribution.range_{k}") for k in ("offset", "scale")))
    deviation = re.compile(re.escape(owner) + r"(distribution\.)?(log_)?std(_param)?")
    settings = file.beside(_SETTINGS)
    beta = "Beta" in str(settings.get(r"actor\.distribution_cfg\.class_name"))
    layout = Layout(
        "rsl_rl",
        "elu",
        "tanh" if limits else "clip",
        usual("activation") if from_runner else usual("activation", "squash"),
        root,
        ignored=r"obs_normalizer|distribution",
        normalizer=statistics_at(leaves, means[0]) if means else None,
        actions=limits,
        means_first=from_runner and not any(map(deviation.fullmatch, leaves)),
        fault="it acts by a Beta distribution's mean." if beta else None,
    )
    role = "student" if "student" in root else "actor"
    layout = layout.with_activation(settings, rf"(policy|{role})\.activation")
    bound = settings.get("clip_actions")
    if limits and bound is not None:
        return replace(layout, fault="its settings clip the actions of a squashed actor.")
    return layout.clipped_to(bound)


def rl_games(file: Checkpoint) -> Layout | None:
    """Its player maps ±1 to the environment's limits, which Isaac Lab's wrapper sets itself."""
    sac = file.has(r"actor\.trunk\.0\.weight") and {"frame", "epoch"} <= file.leaves.keys()
    root = "actor." if sac else file.before(r"a2c_network\..*")
    if root is None:
        return None
    settings, normalizer = file.beside(_SETTINGS), None
    if (at := file.before(r"running_mean_std\.running_var")) is not None:
        mean, variance = (
            file.numbers(f"{at}running_mean_std.running_{k}") for k in ("mean", "var")
        )
        normalizer = normalizer_of(mean, variance, 1e-5, clip=5)
    layout = Layout(
        "rl_games",
        "relu" if sac else "elu",
        "tanh" if sac else "rescale",
        usual("activation", "squash"),
        root if sac else f"{root}a2c_network.",
        normalizer=normalizer,
        input_bound=float(settings.get(r"env\.clip_observations", np.inf)),
        means_first=sac,
    ).with_activation(settings, r"network\.mlp\.activation")
    if not settings:
        return layout
    layout = layout.ending_in_function(settings.get(r"continuous\.mu_activation"))
    bound = float(settings.get(r"env\.clip_actions", np.inf))
    if not sac and settings.get(r"config\.clip_actions") is False:
        layout = replace(layout, squash="clip").clipped_to(bound)
    elif bound < np.inf:
        layout = replace(layout, actions=Actions.box(-bound, bound))
    return layout.knowing("squash")


def skrl(file: Checkpoint) -> Layout | None:
    """It adds nothing to a model's output. Only its off-policy examples squash."""
    if not file.has(
        r"\w+_container\..*|log_std_parameter|\w+_preprocessor\.current_count|target_q_network\..*"
    ):
        return None
    roots = (r for r in ("policy.", "q_network.") if any(k.startswith(r) for k in file.leaves))
    off_policy, normalizer = file.has(r"(?:critic(?:_1)?|q_network)\..*"), None
    for name in ("state_preprocessor", "observation_preprocessor"):  # version 2 has both
        if f"{name}.running_mean" in file.leaves:
            mean, variance = (file.numbers(f"{name}.running_{k}") for k in ("mean", "variance"))
            normalizer = normalizer_of(mean, variance, 0, clip=5, added=1e-8)
    settings = file.beside(_SETTINGS)
    layout = Layout(
        "skrl",
        "relu" if off_policy else "elu",
        "tanh" if off_policy else "clip",
        usual("activation", "squash"),
        next(roots, ""),
        normalizer=normalizer,
    ).with_activation(settings, r"models\.policy\.(network\.\d+\.activations|hidden_activation)")
    return _with_skrl_output(layout, settings)


def _with_skrl_output(layout: Layout, settings: Settings) -> Layout:
    """From version 1.3 on, it is an expression such as `2 * tanh(ACTIONS)`."""
    function = settings.get(r"models\.policy\.output_activation")
    scale = settings.get(r"models\.policy\.output_scale")
    if (text := settings.get(r"models\.policy\.output")) is not None:
        if not (match := _SKRL_OUTPUT.fullmatch(str(text).replace(" ", ""))):
            return replace(layout, fault=f"its settings give the output as {text}.")
        function, scale = match[2], float(match[1] or 1) * float(match[3] or 1)
    if function is None and scale is None:
        return layout
    layout = replace(layout, squash="clip").knowing("squash").ending_in_function(function)
    return layout if scale in (None, 1) else layout.ending_in(affine(float(scale)))
