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

MAX_BYTES = 2 << 30


def check_archive(archive: zipfile.ZipFile) -> None:
    """Refuse an archive that is too large unpacked, or fails its checksums."""
    if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
        raise DistillError("it unpacks to more than the limit of 2 GiB.")
    # torch.save may be told to leave checksums out, and then writes zeros.
    if any(member.CRC for member in archive.infolist()) and (bad := archive.testzip()):
        raise DistillError(f"it is corrupt: {bad} fails its checksum.")


def load_weights(source: Path | io.BytesIO) -> Any:
    """`torch.load`, for tensors and plain containers only."""
    if zipfile.is_zipfile(source):
        with zipfile.ZipFile(source) as archive:
            check_archive(archive)
    with source.open("rb") if isinstance(source, Path) else source as file:
        file.seek(0)
        try:
            with warnings.catch_warnings(action="ignore"):
                return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            found = re.search(r"GLOBAL (\S+)", str(error))
            what = f"a pickled object ({found[1]})" if found else "a pickle of more than tensors"
            raise DistillError(
                f"it holds {what}, which could run code and is never unpickled. "
                "Save the weights alone: torch.save(actor.state_dict(), 'actor.pt')."
            ) from None


def flatten(tree: Any, prefix: str = "") -> dict[str, Tensor]:
    """Every tensor in nested dicts under one dotted key, less the prefixes of torch's wrappers."""
    if isinstance(tree, Tensor):
        return {re.sub(r"(?<![^.])(?:(?:module|_orig_mod)\.)+", "", prefix[:-1]): tree}
    if not isinstance(tree, dict):
        return {}
    parts = (flatten(value, f"{prefix}{key}.") for key, value in tree.items())
    return {key: tensor for part in parts for key, tensor in part.items()}
