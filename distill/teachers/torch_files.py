"""Reading tensors from torch and safetensors files without running anything in them."""

import io
import pickle
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from distill.core.errors import DistillError
from distill.readers.containers import check_zip
from distill.teachers.pickles import ALLOWED, NUMERIC_DTYPES, Inert

MAX_BYTES = 2 << 30


def check_archive(archive: zipfile.ZipFile) -> None:
    """Refuse an archive that is too large unpacked, or fails its checksums."""
    check_zip(archive, MAX_BYTES, "it")
    # torch.save may be told to leave checksums out, and then writes zeros.
    if any(member.CRC for member in archive.infolist()) and (bad := archive.testzip()):
        raise DistillError(f"it is corrupt: {bad} fails its checksum.")


def load_weights(source: Path | io.BytesIO) -> Any:
    """`torch.load`, for tensors, plain containers and the allowed classes only."""
    allowed: list[Any] = [*((found, name) for name, found in ALLOWED.items()), *NUMERIC_DTYPES]
    if zipfile.is_zipfile(source):
        with zipfile.ZipFile(source) as archive:
            check_archive(archive)
    with source.open("rb") if isinstance(source, Path) else source as file:
        file.seek(0)
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                torch.serialization.safe_globals(allowed),
            ):
                return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            found = re.search(r"GLOBAL (\S+)", str(error))
            what = f"a pickled object ({found[1]})" if found else "a pickle of more than tensors"
            raise DistillError(
                f"it holds {what}, which could run code and is never unpickled. "
                "Save the weights alone: torch.save(actor.state_dict(), 'actor.pt')."
            ) from None


def leaves(tree: Any, prefix: str = "") -> dict[str, Any]:
    """Everything in nested dicts under one dotted key, less the prefixes of torch's wrappers."""
    tree = vars(tree) if isinstance(tree, Inert) else tree
    tree = tree.detach() if isinstance(tree, Tensor) else tree
    if not isinstance(tree, dict):
        return {re.sub(r"(?<![^.])(?:(?:module|_orig_mod)\.)+", "", prefix[:-1]): tree}
    parts = (leaves(value, f"{prefix}{key}.") for key, value in tree.items())
    return {key: leaf for part in parts for key, leaf in part.items()}


def flatten(tree: Any) -> dict[str, Tensor]:
    return {key: leaf for key, leaf in leaves(tree).items() if isinstance(leaf, Tensor)}
