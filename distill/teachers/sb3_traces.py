"""What training left in a Stable-Baselines3 zip, that shows how the agent saw and scored."""

import base64
import io
import itertools
import zipfile
from contextlib import suppress
from typing import Any

import numpy as np

from distill.readers.containers import check_unpacked
from distill.teachers.checkpoints import MAX_BYTES, load_checkpoint
from distill.teachers.normalization import normalizer_of
from distill.teachers.pickles import Unpickler
from distill.teachers.teacher import Normalizer

_OPTIMISERS = ("actor.optimizer.pth", "policy.optimizer.pth")
_ENOUGH_EPISODES, _ENOUGH_UPDATES = 20, 1000


def _field(data: dict[str, Any], name: str) -> Any:
    """One that is pickled. It is None where that holds more than plain records."""
    with suppress(Exception):
        return Unpickler(io.BytesIO(base64.b64decode(data[name][":serialized:"]))).load()
    return None


def was_normalised(data: dict[str, Any], on_policy: bool) -> bool:
    """Behind VecNormalize, an agent keeps its last observation both raw and as it saw it.

    An off-policy agent keeps two in any case. There it shows where the one that it saw could not
    have come from the environment, as the raw one did.
    """
    if on_policy:
        return data.get("_last_original_obs") is not None
    raw, seen = _field(data, "_last_original_obs"), _field(data, "_last_obs")
    if not (isinstance(raw, np.ndarray) and isinstance(seen, np.ndarray)):
        return False
    space = _field(data, "observation_space")
    low, high = getattr(space, "low", -np.inf), getattr(space, "high", np.inf)

    def outside(values: np.ndarray) -> bool:
        return bool(((values < low) | (values > high)).any())

    return (
        raw.dtype != seen.dtype
        or (outside(seen) and not outside(raw))
        or bool(_on_the_unit_circle(raw, exactly=True) - _on_the_unit_circle(seen))
    )


def _on_the_unit_circle(rows: np.ndarray, exactly: bool = False) -> set[tuple[int, int]]:
    """The nearby pairs of entries that are an angle's cosine and sine."""
    squares, tolerance = rows.reshape(len(rows), -1).astype(float) ** 2, 3e-7 if exactly else 1e-5
    pairs = itertools.combinations(range(squares.shape[1]), 2)
    return {
        (i, j)
        for i, j in pairs
        if j - i <= 2
        and np.allclose(squares[:, i] + squares[:, j], 1, rtol=0, atol=tolerance)
        and not (exactly and np.isin(squares[:, [i, j]], (0, 1)).any())  # as two switches are
    }


def training_returns(data: dict[str, Any]) -> np.ndarray | None:
    """Of its last episodes, with their exploration."""
    episodes = _field(data, "ep_info_buffer") or ()
    enough = len(episodes) >= _ENOUGH_EPISODES
    return np.array([episode["r"] for episode in episodes], float) if enough else None


def holding_idle_inputs(archive: zipfile.ZipFile, shape: tuple[int, ...]) -> Normalizer | None:
    """One that only keeps at zero the inputs that were always zero, if there are any.

    The optimiser saw no gradient in their columns of the first layer, which has that `shape`.
    """
    for name in set(_OPTIMISERS) & set(archive.namelist()):
        check_unpacked(archive.getinfo(name).file_size, MAX_BYTES, "it")
        for state in load_checkpoint(io.BytesIO(archive.read(name))).get("state", {}).values():
            squares = state.get("exp_avg_sq", state.get("square_avg"))
            if squares is not None and squares.shape == shape:
                idle = ~squares.numpy().any(0)
                if not idle.any() or idle.all() or state["step"] < _ENOUGH_UPDATES:
                    return None
                return normalizer_of(np.zeros(len(idle)), ~idle, 0)
    return None
