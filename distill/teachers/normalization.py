"""Observation statistics: in a file of their own, or stored in a checkpoint."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from distill.core.errors import DistillError, blame, warn
from distill.core.files import MIB, require_file
from distill.core.progress import note
from distill.core.settings import TeacherOptions
from distill.teachers.pickles import Unpickler
from distill.teachers.teacher import Normalizer
from distill.teachers.torch_files import leaves

FILE_NAMES = ("vecnormalize.pkl", "vec_normalize.pkl")
_USUAL_EPSILON = 1e-8
_MEAN = re.compile(r"(?<![a-z])(means?|mu)(?=_?$|_[a-z]+$)", re.I)
_PARTS = {
    "variance": ("var", "vars", "variance"),
    "deviation": ("std", "stds", "stddev", "sigma", "scale"),
    "epsilon": ("eps", "epsilon"),
    "clip": ("clip", "clip_max", "clip_obs", "clip_range"),
    "count": ("count",),
}
_OF_OBSERVATIONS = re.compile(r"obs|state(?!_dict)|input|norm|rms|scaler|(^|\.)(ob|s|x)_", re.I)
_OF_OTHERS = re.compile(
    r"ret(urn)?s?[._]|rew|val|critic|privileged|adv|target|optim|noise|init|goal|grad|loss|reset"
)


def normalizer_of(mean: Any, variance: Any, epsilon: float, clip: float = np.inf) -> Normalizer:
    mean, variance = (np.asarray(values, float).ravel() for values in (mean, variance))
    usable = mean.shape == variance.shape and (variance + epsilon > 0).all()
    if not (usable and np.isfinite([mean, variance]).all()):
        raise DistillError("its observation statistics are not finite, or not of one size.")
    return Normalizer(mean, variance, float(epsilon), float(clip))


def stored_statistics(content: dict[str, Any]) -> tuple[Normalizer | None, list[str]]:
    """A mean with a variance or a deviation, named as those of observations are; and their keys."""
    found = [
        (key, parts)
        for key in _vectors_of_statistics(content)
        if _OF_OBSERVATIONS.search(key) and "action" not in key
        if (parts := _parts_beside(content, key)).keys() & {"variance", "deviation"}
    ]
    if len(found) > 1:
        raise DistillError(
            f"it holds several statistics of observations ({', '.join(key for key, _ in found)}). "
            "Name the right ones with --normalize, or pass --no-normalize."
        )
    switches = (on for key, on in content.items() if re.search(r"norm\w*_obs|obs_norm", key))
    if not found or any(on is False for on in switches):
        return None, []
    ((key, parts),) = found
    values = {part: np.asarray(content[name], float) for part, name in parts.items()}
    epsilon = float(values.get("epsilon", _USUAL_EPSILON))
    clip = float(values.get("clip", 0)) or np.inf
    variance = (
        values["variance"] + epsilon
        if "variance" in values
        else (values["deviation"] + epsilon) ** 2
    )
    return normalizer_of(content[key], variance, 0, clip), [key, *parts.values()]


def warn_of_unused_statistics(content: dict[str, Any], name: str, inputs: int | None) -> None:
    """For a teacher with no normaliser: what looks like one, or like a scaling of its actions."""
    sizes = _vectors_of_statistics(content)
    if unused := [key for key, size in sizes.items() if size == inputs or "action" in key]:
        warn(
            f"{name} holds {', '.join(unused[:4])}, which is not applied. If it normalises "
            "observations, give a mean and a variance with --normalize, and else pass "
            "--no-normalize. If it scales actions, give --action-scale and --action-offset."
        )


def _vectors_of_statistics(content: dict[str, Any]) -> dict[str, int]:
    """The size of each mean, or tuple of moments, that is no layer's and no critic's."""
    sizes = {}
    for key, value in content.items():
        group = "".join(key.rpartition(".")[:2])
        a_layer = f"{group}num_batches_tracked" in content or (
            f"{group}running_mean" == key and f"{group}weight" in content
        )
        if not a_layer and not _OF_OTHERS.search(key):
            if isinstance(value, tuple) and value and re.search(r"rms|norm|stats", key):
                value = value[0]
            elif not _MEAN.search(key):
                continue
            with suppress(TypeError, ValueError, RuntimeError):
                if (vector := np.asarray(value, float)).ndim:
                    sizes[key] = vector.size
    return sizes


def _parts_beside(content: dict[str, Any], key: str) -> dict[str, str]:
    """The keys that are this mean's with another word in its place."""
    if (match := _MEAN.search(key)) is None:
        return {}
    before, after = key[: match.start()], key[match.end() :]
    names = (
        (part, name)
        for part, words in _PARTS.items()
        for word in words
        for name in (before + word + after, before.removesuffix("running_") + word)
    )
    return {part: name for part, name in names if content.get(name) is not None}


def find_normalizer(
    files: Sequence[Path], options: TeacherOptions, why_expected: str | None
) -> Normalizer | None:
    """Read the statistics that `options` names, or else the first of `files` that exists."""
    if options.normalize is False:
        return None
    if isinstance(options.normalize, str):
        return read_normalizer(Path(options.normalize))
    for path in files:
        if path.is_file():
            if normalizer := read_normalizer(path):
                note(f"Normalising the teacher's observations with {path}.")
            return normalizer
    if why_expected:
        raise DistillError(
            f"{why_expected}, and there is no {FILE_NAMES[0]}. Name that file with --normalize, "
            "or go on without it with --no-normalize."
        )
    return None


def read_normalizer(path: Path) -> Normalizer | None:
    """From a pickled VecNormalize or RunningMeanStd. None where only rewards were normalised."""
    require_file(path, 64 * MIB)
    with blame(f"{path} is not a readable file of statistics"), path.open("rb") as file:
        saved = Unpickler(file).load()
        if hasattr(saved, "norm_obs"):
            normalizer = from_vec_normalize(saved)
        elif (normalizer := stored_statistics(leaves({"obs": saved}))[0]) is None:
            raise ValueError("it holds no mean and variance")
    return normalizer and normalizer._replace(path=path)


def from_vec_normalize(wrapper: Any) -> Normalizer | None:
    if not wrapper.norm_obs:
        return None
    if isinstance(wrapper.obs_rms, dict):
        raise DistillError("its VecNormalize is for Dict observations.")
    moments = wrapper.obs_rms
    return normalizer_of(moments.mean, moments.var, wrapper.epsilon, wrapper.clip_obs)
