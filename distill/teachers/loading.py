"""Telling teacher files apart by their content, and handing each to its loader."""

import re
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import safe_open

from distill.core import bundled
from distill.core.errors import DistillError, first_line
from distill.core.files import require_file, sha256
from distill.core.kinds import LOGS, refuse_kinds
from distill.core.settings import TeacherOptions
from distill.core.spaces import Interface
from distill.readers.containers import HDF5_MAGIC
from distill.readers.matrices import SUFFIXES, read_matrix
from distill.teachers import tensor_bundle
from distill.teachers.binding import bind
from distill.teachers.callables import read_callable
from distill.teachers.checkpoints import MAX_BYTES, load_checkpoint
from distill.teachers.keras import read_keras
from distill.teachers.matlab import read_matlab
from distill.teachers.native import read_native
from distill.teachers.network import Network, linear
from distill.teachers.nnet import read_nnet
from distill.teachers.normalization import find_normalizer, refuse_statistics_beside
from distill.teachers.onnx import read_onnx
from distill.teachers.programs import read_program
from distill.teachers.sb3 import read_sb3
from distill.teachers.state_dict import read_state_dict
from distill.teachers.surroundings import evaluated_returns
from distill.teachers.teacher import Confidence, Stored, Teacher, record
from distill.teachers.tflearn import read_tflearn

# How to run it, which a controller stores. Trust is never stored: the user gives it each time.
KEPT_OPTIONS = ("activation", "squash", "layers", "action_scale", "action_offset", "normalize")
_IN_AN_RLLIB_FOLDER = (
    "module_state.pkl",
    "policy_state.pkl",
    "policies/default_policy/policy_state.pkl",
    "learner_group/learner/rl_module/default_policy/module_state.pkl",
)
_LAYERS_MISPLACED = "--layers is for state dicts and Keras weights; this has its own forward pass."


def teacher_from_file(path: Path, env: Interface | None, options: TeacherOptions) -> Teacher:
    require_file(path, MAX_BYTES)
    try:
        stored = _with_named_statistics(_read(path, env, options), options)
        bare = stored.guesses and not stored.reads_raw  # it says nothing of its training
        if bare and stored.normalizer is None and options.normalize is None:
            refuse_statistics_beside(path, stored.inputs)
        if bare:
            stored = replace(stored, saved_returns=evaluated_returns(path))
    except DistillError as error:
        raise DistillError(f"Cannot use the teacher {path}: {error}") from None
    except Exception as error:  # every format's parser fails in its own way
        reason = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        raise DistillError(f"The teacher {path} is truncated or corrupt: {reason}") from error
    ours = path.resolve().parent == bundled.ENVS.resolve() and path.stem in bundled.plant_names()
    place = {"bundled": path.stem} if ours else {"path": str(path.resolve())}
    kept: dict[str, Any] = place | {"sha256": sha256(path)} | _kept_options(options)
    statistics = stored.normalizer.path if stored.normalizer else None
    if others := [file for file in (*stored.companions, statistics) if file]:
        kept["companions_sha256"] = list(map(sha256, others))
    return bind(stored, f"the bundled {path.name}" if ours else path.name, env, options, kept)


def teacher_from_object(policy: Any, env: Interface, options: TeacherOptions) -> Teacher:
    if options.layers:
        raise DistillError(_LAYERS_MISPLACED)
    if isinstance(policy, Teacher):  # loaded earlier, maybe without this environment
        stored = _with_named_statistics(replace(policy._stored, assumed=()), options)
        if options.activation and "activation" in stored.guesses:
            assert isinstance(stored.network, Network)
            stored = replace(stored, network=Network(stored.network.steps, options.activation))
        keys = "action_scale", "action_offset"
        scaling = {key: getattr(options, key) or record(policy).get(key) for key in keys}
        options = options.model_copy(update=scaling)
        return bind(stored, policy.name, env, options, record(policy) | _kept_options(options))
    name = getattr(policy, "__name__", type(policy).__name__)
    stored = _with_named_statistics(read_callable(policy, name, env), options)
    return bind(stored, name, env, options, {"python": name} | _kept_options(options))


def locate(path: Path) -> Path:
    """The one file that stands for a folder of the Zoo or RLlib, or for a TensorFlow prefix."""
    if path.is_dir():
        found = sorted([*path.glob("*.zip"), *path.glob("*.index")])
        found += [path / name for name in _IN_AN_RLLIB_FOLDER if (path / name).is_file()]
        final = [file for file in found if file.with_suffix("").is_dir()]
        if len(final or found) != 1:
            names = ", ".join(file.name for file in found[:5]) or "no agent's zip or checkpoint"
            raise DistillError(f"The folder {path} holds {names}. Name the teacher's file.")
        return (final or found)[0]
    prefix = re.sub(r"\.(meta|data-\d+-of-\d+)$", "", str(path))
    if prefix != str(path) or not path.exists():
        for candidate in (Path(f"{prefix}.index"), Path(f"{path}.zip")):
            if candidate.is_file():
                return candidate
    return path


def _read(path: Path, env: Interface | None, options: TeacherOptions) -> Stored:
    with path.open("rb") as file:
        head = file.read(64)
        file.seek(max(path.stat().st_size - 8, 0))
        tail = file.read()
    if head[8:9] == b"{" and head[4:8] == bytes(4):
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        if metadata.get("producer") == "distill" and not options.layers:
            return read_native(tensors, metadata)
        return read_state_dict(tensors, path, env, options, ordered=False)
    if head.startswith(b"PK"):
        return _read_archive(path, env, options)
    if head.startswith(b"\x80"):
        return read_state_dict(load_checkpoint(path), path, env, options, ordered=True)
    if head.startswith(HDF5_MAGIC):
        return read_keras(path, env, options)
    if options.layers:
        raise DistillError(_LAYERS_MISPLACED)
    if head.startswith(b"MATLAB 7.3"):
        raise DistillError("it is a MAT file of version 7.3. In MATLAB, save it with -v7.")
    if head.startswith(b"MATLAB"):
        return read_matlab(path, options)
    if head.startswith(b"//") or path.suffix.lower() == ".nnet":
        return read_nnet(path, options)
    if tail == tensor_bundle.MAGIC or head.startswith(b"\x00\x00\x06\x08"):
        return read_tflearn(path, options)
    if head.startswith(b"\x08"):
        return read_onnx(path, env, options)
    if b'"format"' in head or b'"weights"' in head:
        raise DistillError("it is a linear controller. Give it as CONTROLLER, not with --teacher.")
    refuse_kinds(path, LOGS)
    if env is not None and path.suffix.lower() in SUFFIXES:
        matrix, may_be_a_gain, memory, _ = read_matrix(path, env)
        if memory:
            raise DistillError("it is a law with memory, which cannot be a teacher.")
        network = Network([linear(matrix[:, :-1], matrix[:, -1])])
        sign = {"action_scale": Confidence.USUAL} if may_be_a_gain else {}
        return Stored(network, env.states, "clip", guesses=sign, other_scale=-1, reads_raw=True)
    raise DistillError(
        "it is empty, corrupt or in no known format (safetensors, torch, Stable-Baselines3, ONNX, "
        "TorchScript, torch.export, TensorFlow 1, Keras, .nnet, MAT)."
    )


def _read_archive(path: Path, env: Interface | None, options: TeacherOptions) -> Stored:
    with zipfile.ZipFile(path) as archive:
        members = archive.namelist()
    names = {member.rpartition("/")[2] for member in members}
    if {"config.json", "model.weights.h5"} <= set(members):
        return read_keras(path, env, options)
    if options.layers and ("data.pkl" not in names or "constants.pkl" in names):
        raise DistillError(_LAYERS_MISPLACED)
    if {"data", "policy.pth"} <= set(members):
        return read_sb3(path, options)
    if names & {"archive_format", "serialized_exported_program.json"}:
        return read_program(path, "torch.export", env, options)
    if "constants.pkl" in names:
        return read_program(path, "TorchScript", env, options)
    if "data.pkl" in names:
        return read_state_dict(load_checkpoint(path), path, env, options, ordered=True)
    raise DistillError(
        f"it is a zip of {', '.join(members[:4]) or 'nothing'}, where a Stable-Baselines3 agent "
        "has data and policy.pth at the top."
    )


def _with_named_statistics(stored: Stored, options: TeacherOptions) -> Stored:
    """`--normalize` serves every format."""
    normalizer = stored.normalizer
    if options.normalize not in (None, True):
        normalizer = find_normalizer([], options, None)
    if normalizer and stored.inputs and not normalizer.is_constant_from(stored.inputs):
        size = len(normalizer.mean)
        if stored.inputs not in (size, size * stored.view.frames):
            raise DistillError(
                f"it takes {stored.inputs} inputs, and its normalisation statistics have {size}. "
                "Name the right file with --normalize, or pass --no-normalize."
            )
    return replace(stored, normalizer=normalizer)


def _kept_options(options: TeacherOptions) -> dict[str, Any]:
    """Trust is never saved."""
    normalize = options.normalize
    kept = {key: getattr(options, key) for key in KEPT_OPTIONS}
    path = str(Path(normalize).resolve()) if isinstance(normalize, str) else normalize
    return {key: value for key, value in (kept | {"normalize": path}).items() if value is not None}
