"""DDPG checkpoints as TFLearn wrote them on TensorFlow 1 for VRL and Synthify.

Layers are numbered through four networks in turn: actor, target actor, critic, target critic.
"""

import itertools
import re
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from distill.core.errors import DistillError
from distill.core.settings import TeacherOptions
from distill.teachers.network import Layer, Network
from distill.teachers.teacher import Confidence, Stored
from distill.teachers.tensor_bundle import Bundle

_EPSILON = 1e-5


def read_tflearn(index: Path, options: TeacherOptions) -> Stored:
    bundle = Bundle(index)
    names = (f"{_scope('FullyConnected', number)}/W" for number in itertools.count())
    shapes = [bundle.shape(name) for name in itertools.takewhile(bundle.__contains__, names)]
    depth = _actor_depth(shapes)
    critic_depth = max(len(shapes) - 2 * depth, 0) // 2
    norms = sum(bool(re.fullmatch(r"BatchNormalization(_\d+)?/gamma", name)) for name in bundle)
    expected = (depth - 1) * min(len(shapes) // depth, 2) + 2 * max(critic_depth - 3, 0)
    if norms != expected:
        raise DistillError(
            f"it has {norms} BatchNormalization layers where {expected} are expected."
        )
    layers = [_layer(bundle, i, i if i < depth - 1 else None) for i in range(depth)]
    actor = Network.plain(layers, options.activation or "relu")
    critic = _critic(bundle, depth, critic_depth) if critic_depth >= 4 else None
    return Stored(actor, actor.inputs, "tanh", critic=critic, guesses={"squash": Confidence.LIKELY})


def _scope(kind: str, number: int) -> str:
    return f"{kind}_{number}" if number else kind


def _actor_depth(shapes: list[tuple[int, ...]]) -> int:
    """The shortest chain of layers that is followed by its own copy, or by nothing."""
    for depth in range(1, len(shapes) + 1):
        actor, target, critics = shapes[:depth], shapes[depth : 2 * depth], shapes[2 * depth :]
        chained = all(a[1] == b[0] for a, b in itertools.pairwise(actor))
        half = len(critics) // 2
        if chained and target in (actor, []) and critics[:half] == critics[half:]:
            return depth
    raise DistillError(
        "it has no TFLearn actor: layers FullyConnected, FullyConnected_1, and so on."
    )


def _layer(bundle: Bundle, number: int, norm: int | None = None) -> Layer:
    """A dense layer, with the batch normalisation that follows it folded in."""

    def read(kind: str, index: int, *parts: str) -> list[Tensor]:
        arrays = (bundle.read(f"{_scope(kind, index)}/{part}") for part in parts)
        return [torch.from_numpy(array).double() for array in arrays]

    weight, bias = read("FullyConnected", number, "W", "b")
    if norm is not None:
        parts = "gamma", "beta", "moving_mean", "moving_variance"
        gamma, beta, mean, variance = read("BatchNormalization", norm, *parts)
        scale = gamma / (variance + _EPSILON).sqrt()
        weight, bias = weight * scale, (bias - mean) * scale + beta
    return weight.T.float().contiguous(), bias.float()


def _critic(bundle: Bundle, actor_depth: int, depth: int) -> Callable[[Tensor, Tensor], Tensor]:
    """Of the layers before the merge, all read the state and only the last is used."""
    used = depth - 4
    first = 2 * actor_depth + used
    features = Network.plain([_layer(bundle, first, 2 * (actor_depth - 1) + used)], "relu")
    (of_state, _), (of_action, bias), last = (_layer(bundle, first + i) for i in (1, 2, 3))
    head = Network.plain([(torch.cat([of_state, of_action], dim=1), bias), last], "relu")
    return lambda x, u: head(torch.cat([features(x).relu(), u.float()], dim=-1))[..., 0]
