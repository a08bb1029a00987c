"""Reading torch files and pickles of arrays without running anything in them."""

import io
import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distill.core.errors import DistillError
from distill.readers.containers import check_zip
from distill.teachers.pickles import ALLOWED, NUMERIC_DTYPES, Inert, NotAllowed, Unpickler

MAX_BYTES = 2 << 30
Leaves = dict[str, Any]  # all that nested dicts hold, each under one dotted key
Tensors = dict[str, Tensor]
_WRAPPERS = re.compile(r"(?<![^.])(?:(?:module|_orig_mod)\.)+")  # of DataParallel and compile


def check_archive(archive: zipfile.ZipFile) -> None:
    """Refuse an archive that is too large unpacked, or fails its checksums."""
    check_zip(archive, MAX_BYTES, "it")
    # torch.save may be told to leave checksums out, and then writes zeros.
    if any(member.CRC for member in archive.infolist()) and (bad := archive.testzip()):
        raise DistillError(f"it is corrupt: {bad} fails its checksum.")


def load_checkpoint(source: Path | io.BytesIO) -> Any:
    """What `torch.save` or `pickle.dump` wrote, if that is arrays and plain records."""
    try:
        with source.open("rb") if isinstance(source, Path) else source as file:
            file.seek(0)
            if file.read(2) == b"PK":  # a pickle may have a zip inside it
                with zipfile.ZipFile(file) as archive:
                    check_archive(archive)
            else:
                file.seek(0)
                content = Unpickler(file).load()
                if not isinstance(content, int):  # torch's old format starts with a magic number
                    return content
            file.seek(0)
            allowed: list[Any] = [(found, name) for name, found in ALLOWED.items()]
            with (
                warnings.catch_warnings(action="ignore"),
                torch.serialization.safe_globals(allowed + NUMERIC_DTYPES),
            ):
                return torch.load(file, map_location="cpu", weights_only=True)
    except NotAllowed as error:
        what = f"a pickled object ({error})"
    except pickle.UnpicklingError as error:
        if "truncated" in str(error):
            raise
        found = re.search(r"GLOBAL (\S+)", str(error))
        what = f"a pickled object ({found[1]})" if found else "a pickle of more than tensors"
    raise DistillError(
        f"it holds {what}, which is not an allowed class and could run code. "
        "Save the weights alone: torch.save(actor.state_dict(), 'actor.pt')."
    )


def walk(tree: Any, prefix: str = "") -> Iterator[tuple[str, str, Any]]:
    """Each leaf, after the dotted key of the dict that holds it and its own key there."""
    for key, value in _branches(tree).items():
        if _branches(value):
            yield from walk(value, f"{prefix}{key}.")
        else:
            yield prefix, str(key), value.detach() if isinstance(value, Tensor) else value


def _branches(node: Any) -> dict[Any, Any]:
    """A list counts only where it holds records; one of numbers or names is a leaf."""
    if isinstance(node, list | tuple) and any(isinstance(item, dict | Inert) for item in node):
        return dict(enumerate(node))
    return vars(node) if isinstance(node, Inert) else node if isinstance(node, dict) else {}


def unwrapped(key: str) -> str:
    return _WRAPPERS.sub("", key)


def leaves(tree: Any) -> Leaves:
    return {unwrapped(prefix + key): leaf for prefix, key, leaf in walk(tree)}


def tensors_of(found: Leaves) -> Tensors:
    """With arrays as tensors, and each of Flax's kernels as torch's weight."""
    tensors = {}
    for key, leaf in found.items():
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
            leaf = torch.tensor(leaf, device="cpu")
        if isinstance(leaf, Tensor):
            flax = key.endswith(".kernel") and leaf.ndim == 2
            tensors[key.removesuffix("kernel") + "weight" if flax else key] = (
                leaf.T.contiguous() if flax else leaf
            )
    return tensors
