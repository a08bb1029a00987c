"""Observation statistics: in a file of their own, or stored in a checkpoint."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from distill.core.errors import DistillError, blame
from distill.core.files import MIB, require_file
from distill.core.progress import note
from distill.teachers.pickles import Unpickler
from distill.teachers.teacher import Normalizer, Options
from distill.teachers.torch_files import leaves

FILE_NAMES = ("vecnormalize.pkl", "vec_normalize.pkl")
_USUAL_EPSILON = 1e-8
_MEAN = re.compile(r"(.*?)(running_|_)?(mean|mu)")
_OF_OBSERVATIONS = re.compile(r"obs|state(?!_dict)|input|norm|rms|scaler|running_mean_std|^(x_)?$")
_OF_OTHERS = re.compile(r"ret(urn)?s?[._]|rew|val|critic|privileged|adv|target|action|optim")


def normalizer_of(mean: Any, variance: Any, epsilon: float, clip: float = np.inf) -> Normalizer:
    mean, variance = (np.asarray(values, float).ravel() for values in (mean, variance))
    usable = mean.shape == variance.shape and (variance + epsilon > 0).all()
    if not (usable and np.isfinite([mean, variance]).all()):
        raise DistillError("its observation statistics are not finite, or not of one size.")
    return Normalizer(mean, variance, float(epsilon), float(clip))


def stored_statistics(content: dict[str, Any]) -> tuple[Normalizer | None, list[str]]:
    """A mean with a variance or a deviation, named as those of observations are; and their keys."""
    found = []
    for key in content:
        match = _MEAN.fullmatch(key)
        stem = match[1] if match else "reward"
        own = ".".join(stem.split(".")[-2:]) if stem.endswith(".") else stem.rpartition(".")[2]
        a_layer = f"{stem}num_batches_tracked" in content or f"{stem}weight" in content
        if _OF_OBSERVATIONS.search(own) and not _OF_OTHERS.search(f"{stem}.") and not a_layer:
            parts = _parts_beside(content, stem)
            if parts.keys() & {"var", "std"}:
                found.append((key, parts))
    if not found:
        return None, []
    if len(found) > 1:
        raise DistillError(
            f"it holds several statistics of observations ({', '.join(key for key, _ in found)}). "
            "Name the right ones with --normalize, or pass --no-normalize."
        )
    ((key, parts),) = found
    values = {part: content[name] for part, name in parts.items() if content[name] is not None}
    epsilon = float(values.get("eps", _USUAL_EPSILON))
    clip = float(values.get("clip", 0)) or np.inf
    if "var" in values:
        normalizer = normalizer_of(content[key], values["var"], epsilon, clip)
    else:
        normalizer = normalizer_of(
            content[key], (np.asarray(values["std"]) + epsilon) ** 2, 0, clip
        )
    return normalizer, [key, *parts.values()]


def _parts_beside(content: dict[str, Any], stem: str) -> dict[str, str]:
    words = r"(?:running_|_)?(?:(var)(?:iance)?|(std)(?:dev)?|(eps)(?:ilon)?|(clip)\w*|(count))"
    matches = (re.fullmatch(re.escape(stem) + words, key) for key in content)
    return {match[match.lastindex or 0]: match[0] for match in matches if match}


def find_normalizer(
    files: Sequence[Path], options: Options, why_expected: str | None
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
        elif (normalizer := stored_statistics(leaves(saved))[0]) is None:
            raise ValueError("it holds no mean and variance")
    return normalizer and normalizer._replace(path=path)


def from_vec_normalize(wrapper: Any) -> Normalizer | None:
    if not wrapper.norm_obs:
        return None
    if isinstance(wrapper.obs_rms, dict):
        raise DistillError("its VecNormalize is for Dict observations.")
    moments = wrapper.obs_rms
    return normalizer_of(moments.mean, moments.var, wrapper.epsilon, wrapper.clip_obs)
