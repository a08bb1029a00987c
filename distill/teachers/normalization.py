"""Observation statistics: in a file of their own, or stored in a checkpoint."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from distill.core.errors import DistillError, blame
from distill.core.files import MIB, read_json, require_file, writing
from distill.core.progress import note
from distill.core.settings import TeacherOptions
from distill.readers.containers import read_npz
from distill.teachers.checkpoints import Leaves, leaves, load_checkpoint
from distill.teachers.teacher import Normalizer

FILE_NAMES = ("vecnormalize.pkl", "vec_normalize.pkl")
_MAX_BYTES = 64 * MIB
_USUAL_EPSILON = 1e-8
# Running statistics start from a variance of 1 with this weight. For an input that never varies,
# that start is all that is left. Where the count is not known, that of a short training is taken.
_PRIOR_WEIGHT, _SHORT_TRAINING = 1.1e-4, 1e5
_MEAN = re.compile(r"(?<![a-z])(means?|mu)(?=_?$|_[a-z]+$)", re.I)
_SCALING = re.compile(r"\b_?(obs\w*|state|input)_(scale|shift|offset|min|max|std|range)$", re.I)
_PARTS = {
    "variance": ("var", "vars", "variance"),
    "deviation": ("std", "stds", "stddev", "sigma", "scale"),
    "epsilon": ("eps", "epsilon"),
    "clip": ("clip", "clip_max", "clip_obs", "clip_range"),
    "count": ("count",),
    "squares": ("sumsq",),
}
_OF_OBSERVATIONS = re.compile(r"obs|state(?!_dict)|input|norm|rms|scaler|(^|\.)(ob|s|x)_", re.I)
_OF_OTHERS = re.compile(
    r"ret(urn)?s?[._]|rew|cost|val|critic|privileged|adv|target|optim|noise|init|goal|grad|loss"
    r"|reset"
)
_FILE_OF_STATISTICS = re.compile(r"norm|rms|scaler|stat(s|istics)|mean|preprocessor", re.I)


def normalizer_of(
    mean: Any,
    variance: Any,
    epsilon: float,
    clip: Any = np.inf,
    added: float = 0.0,
    count: float = 0.0,
) -> Normalizer:
    """It divides by √(variance + epsilon) + added. `count` is that of the samples, if known."""
    mean, variance = (np.asarray(values, float).ravel() for values in (mean, variance))
    usable = mean.shape == variance.shape and (variance >= 0).all()
    if not (usable and np.isfinite([mean, variance]).all()):
        raise DistillError("its observation statistics are not finite, or not of one size.")
    left_over = _PRIOR_WEIGHT * (1 + mean**2) / (count if count >= 100 else _SHORT_TRAINING)
    reach = np.where(variance <= left_over, 10 * np.sqrt(variance), np.inf)
    spread = np.sqrt(variance + epsilon) + added
    bound = np.broadcast_to(np.asarray(clip, float).ravel(), mean.shape)
    return Normalizer(mean, np.where(spread > 0, spread, 1), bound, reach)


def stored_statistics(content: Leaves) -> tuple[Normalizer | None, list[str]]:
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
    if not found:
        return None, []
    ((key, parts),) = found
    switches = (on for name, on in content.items() if re.search(r"norm\w*_obs|obs_norm", name))
    switched_off = any(on is False for on in switches)
    return None if switched_off else statistics_at(content, key), [key, *parts.values()]


def statistics_at(content: Leaves, key: str) -> Normalizer:
    """From the key of their mean."""
    values = {
        p: np.asarray(content[name], float) for p, name in _parts_beside(content, key).items()
    }
    epsilon = values.get("epsilon", np.array(_USUAL_EPSILON)).item()
    by_variance = "variance" in values
    if key.rpartition(".")[2] == "_mean":  # PFRL's module, and its descendants
        by_variance = "deviation" not in values  # in rsl_rl and OmniSafe
        epsilon = 0.0 if "squares" in values else 0.01  # OmniSafe's deviation has a floor instead
    clip = values.get("clip", np.zeros(1))
    clip, count = np.where(clip > 0, clip, np.inf), values.get("count", np.zeros(1)).max()
    if by_variance:
        return normalizer_of(content[key], values["variance"], epsilon, clip, count=count)
    return normalizer_of(content[key], values["deviation"] ** 2, 0, clip, epsilon, count)


def refuse_unused_statistics(content: Leaves, inputs: int | None, options: TeacherOptions) -> None:
    """For a teacher with no normaliser: what looks like one, or like a scaling of its actions."""
    if options.normalize is not None:
        return
    scaled = options.action_scale or options.action_offset
    sizes = _vectors_of_statistics(content).items()
    if unused := [k for k, size in sizes if (not scaled if "action" in k else size == inputs)]:
        raise DistillError(
            f"it holds {', '.join(unused[:4])}, and does not say how that is applied. If it "
            "normalises observations, give a mean and a variance with --normalize. If it scales "
            "actions, give --action-scale and --action-offset. Otherwise pass --no-normalize."
        )


def refuse_statistics_beside(path: Path, inputs: int | None) -> None:
    """A file in the same folder may hold this teacher's statistics, or another's."""
    for other in sorted(path.parent.iterdir()):
        if other.name != path.name and _FILE_OF_STATISTICS.search(other.stem):
            normalizer = None
            with suppress(DistillError), writing():  # a look at it does not make it an input
                normalizer = read_normalizer(other)
            if normalizer and inputs in (None, len(normalizer.mean)):
                raise DistillError(
                    f"{other.name} beside it holds statistics of observations. If it was trained "
                    f'with them, pass --normalize "{other}", and otherwise --no-normalize.'
                )


def _vectors_of_statistics(content: Leaves) -> dict[str, int]:
    """The size of each mean, scaling or tuple of moments that is no layer's and no critic's."""
    sizes = {}
    for key, value in content.items():
        group = "".join(key.rpartition(".")[:2])
        a_layer = f"{group}num_batches_tracked" in content or (
            f"{group}running_mean" == key and f"{group}weight" in content
        )
        if not a_layer and not _OF_OTHERS.search(key) and not key.endswith(("weight", "bias")):
            if isinstance(value, tuple) and value and re.search(r"rms|norm|stats", key):
                value = value[0]
            elif not (_MEAN.search(key) or _SCALING.search(key)):
                continue
            with suppress(TypeError, ValueError, RuntimeError):
                if (vector := np.asarray(value, float)).ndim and vector.size:
                    sizes[key] = vector.size
    return sizes


def _parts_beside(content: Leaves, key: str) -> dict[str, str]:
    """The keys that are this mean's with another word in its place."""
    if (match := _MEAN.search(key)) is None:
        return {}
    before, after = key[: match.start()], key[match.end() :]
    names = (
        (part, name)
        for part, words in _PARTS.items()
        for word in words
        for name in (before + word + after, re.sub(r"(running_|(?<=\.)_)$", "", before) + word)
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
            f"{why_expected}, and there is no {FILE_NAMES[0]}. Name a file of statistics with "
            "--normalize, or go on without it with --no-normalize."
        )
    return None


def read_normalizer(path: Path) -> Normalizer | None:
    """A VecNormalize, or any mean with a variance. None where only rewards were normalised."""
    require_file(path, _MAX_BYTES)
    with blame(f"{path} is not a readable file of statistics"):
        if path.suffix.lower() in (".json", ".npz"):
            saved = (
                read_json(path) if path.suffix.lower() == ".json" else read_npz(path, _MAX_BYTES)
            )
        else:
            saved = load_checkpoint(path)
        if hasattr(saved, "norm_obs"):
            normalizer = from_vec_normalize(saved)
        elif (normalizer := stored_statistics(leaves({"obs": saved}))[0]) is None:
            raise ValueError("it holds no mean and variance")
        elif hasattr(saved, "keys") and "current_count" in saved:  # skrl clips them
            normalizer = normalizer._replace(clip=np.full(len(normalizer.mean), 5.0))
    return normalizer and normalizer._replace(path=path)


def from_vec_normalize(wrapper: Any) -> Normalizer | None:
    if not wrapper.norm_obs:
        return None
    if isinstance(moments := wrapper.obs_rms, dict):
        raise DistillError("its VecNormalize is for Dict observations.")
    epsilon, clip = wrapper.epsilon, wrapper.clip_obs
    return normalizer_of(moments.mean, moments.var, epsilon, clip, count=moments.count)
