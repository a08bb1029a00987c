"""Named arrays from NPZ, HDF5, MAT and Parquet files, within a limit on their unpacked size."""

import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from distill.core.errors import DistillError, import_extra
from distill.core.files import MIB

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_MAT_HEADER, _MAT_COMPRESSED = 128, 15


def check_unpacked(size: int, limit: int, source: object) -> None:
    if size > limit:
        shown = f"{limit >> 30} GiB" if limit >> 30 else f"{limit // MIB} MiB"
        raise DistillError(f"{source} unpacks to more than the limit of {shown}.")


def check_zip(archive: zipfile.ZipFile, limit: int, source: object) -> None:
    check_unpacked(sum(member.file_size for member in archive.infolist()), limit, source)


def read_npz(path: Path, limit: int) -> dict[str, np.ndarray]:
    """Arrays of objects are passed over, since they are pickles."""
    with zipfile.ZipFile(path) as archive:
        check_zip(archive, limit, path)
        pickled = {name for name in archive.namelist() if b"'|O'" in archive.open(name).read(128)}
    with np.load(path, allow_pickle=False) as saved:
        return {key: saved[key] for key in saved if f"{key}.npy" not in pickled}


@contextmanager
def open_hdf5(source: Any) -> Iterator[Any]:
    with import_extra("h5py", "files", "Reading an HDF5 file").File(source, "r") as file:
        yield file


def hdf5_arrays(
    group: Any, limit: int, source: object, wanted: Callable[[str, Any], bool] = lambda *_: True
) -> dict[str, np.ndarray]:
    """The datasets of numbers, by their paths. Links and data in other files are not read."""
    found: dict[str, Any] = {}

    def visit(name: str, item: Any) -> None:
        numeric = hasattr(item, "dtype") and item.dtype.kind in "biuf" and item.shape is not None
        if numeric and wanted(name, item):
            if item.external or item.is_virtual:
                raise DistillError(f"{source}: {name} is kept in another file, which is not read.")
            found[name] = item

    group.visititems(visit)
    check_unpacked(sum(8 * item.size for item in found.values()), limit, source)
    return {name: item[()] for name, item in found.items()}


def read_mat(path: Path, limit: int) -> dict[str, Any]:
    """Its variables, with those of structs under dotted names. Cell arrays hold objects."""
    from scipy.io import loadmat

    check_unpacked(_mat_size(path), limit, path)
    found: dict[str, Any] = {}

    def add(name: str, value: Any) -> None:
        if getattr(value, "dtype", np.dtype(object)).names and value.size == 1:
            for key in value.dtype.names:
                add(f"{name}.{key}", value[key].item())
        elif not name.startswith("__"):
            found[name] = value

    for name, value in loadmat(path).items():
        add(name, value)
    return found


def _mat_size(path: Path) -> int:
    """Each variable starts with its type and length, also inside a compressed one."""
    total = 0
    with path.open("rb") as file:
        order = "<" if file.read(_MAT_HEADER).endswith(b"IM") else ">"
        while len(tag := file.read(8)) == 8:
            kind, length = struct.unpack(f"{order}II", tag)
            end = file.tell() + length
            if kind == _MAT_COMPRESSED:
                tag = zlib.decompressobj().decompress(file.read(min(length, 4096)), 8)
            total += struct.unpack(f"{order}II", tag)[1]
            file.seek(end)
    return total


def read_parquet(path: Path, limit: int) -> dict[str, np.ndarray]:
    """Its columns of numbers, and of equally long lists of those, or of such lists."""
    parquet = import_extra("pyarrow.parquet", "files", "Reading a Parquet file")
    types = import_extra("pyarrow.types", "files", "Reading a Parquet file")

    def is_number(kind: Any) -> bool:
        return bool(types.is_floating(kind) or types.is_integer(kind) or types.is_boolean(kind))

    def innermost(kind: Any) -> Any:
        return innermost(kind.value_type) if hasattr(kind, "value_type") else kind

    with parquet.ParquetFile(path) as file:
        fields = file.schema_arrow
        names = [f.name for f in fields if is_number(innermost(f.type))]
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        chunks = (group.column(index) for group in groups for index in range(group.num_columns))
        sizes = (max(8 * chunk.num_values, chunk.total_uncompressed_size) for chunk in chunks)
        check_unpacked(sum(sizes), limit, path)
        table = file.read(names)
    found = {}
    for name in names:
        column = table.column(name).combine_chunks()
        shape = [len(column)]
        while not (is_number(column.type) or types.is_dictionary(column.type)):
            if column.null_count or np.ptp(lengths := column.value_lengths().to_numpy()):
                raise DistillError(
                    f"{path}: the lists in column {name!r} are not all of one length."
                )
            column, shape = column.flatten(), [*shape, lengths[0]]
        found[name] = column.to_numpy(zero_copy_only=False).astype(float).reshape(shape)
    return found


def natural(name: str) -> list[str | int]:
    """A sort key that puts layer 10 after layer 9."""
    return [int(part) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
