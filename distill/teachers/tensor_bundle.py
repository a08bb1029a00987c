"""TensorFlow's checkpoint container, read without TensorFlow.

`PREFIX.index` is a LevelDB table from tensor names to protobuf entries, which point into
`PREFIX.data-*`. Both carry CRC-32C checksums.
"""

import math
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from distill.core.errors import DistillError
from distill.core.files import require_file
from distill.teachers.checkpoints import MAX_BYTES

MAGIC = bytes.fromhex("57fb808b247547db")
_FOOTER = 48
_DTYPES = {1: "<f4", 2: "<f8"}


class Bundle:
    def __init__(self, index: Path) -> None:
        table = index.read_bytes()
        if not table.endswith(MAGIC):
            raise DistillError(f"{index.name} is truncated, or is no TensorFlow checkpoint index.")
        _, after_metaindex = _handle(table, len(table) - _FOOTER)
        top, _ = _handle(table, after_metaindex)
        blocks = (_handle(handle, 0)[0] for _, handle in _records(table, top))
        entries = {key.decode(): _fields(v) for at in blocks for key, v in _records(table, at)}
        self._shards = entries.pop("").get(1, [1])[0]
        self._entries, self._index = entries, index

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def shape(self, name: str) -> tuple[int, ...]:
        dimensions = _fields(self._entries[name].get(2, [b""])[0]).get(2, [])
        return tuple(_fields(dimension).get(1, [0])[0] for dimension in dimensions)

    def read(self, name: str) -> np.ndarray:
        dtype, shard, offset, size, checksum = (
            self._entries[name].get(number, [0])[0] for number in (1, 3, 4, 5, 6)
        )
        path = self._index.with_suffix(f".data-{shard:05}-of-{self._shards:05}")
        require_file(path, MAX_BYTES)
        if offset + size > path.stat().st_size:
            raise DistillError(f"{path.name} is truncated.")
        with path.open("rb") as file:
            file.seek(offset)
            content = file.read(size)
        if masked_crc(content) != checksum:
            raise DistillError(f"{path.name} is corrupt: {name} fails its checksum.")
        shape = self.shape(name)
        return np.frombuffer(content, _DTYPES[dtype], math.prod(shape)).reshape(shape).copy()


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for place, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << (7 * place)
        if byte < 0x80:
            return value, at + place + 1
    raise DistillError("its index is corrupt.")


def _handle(data: bytes, at: int) -> tuple[slice, int]:
    offset, at = _varint(data, at)
    size, at = _varint(data, at)
    return slice(offset, offset + size), at


def _records(table: bytes, where: slice) -> Iterator[tuple[bytes, bytes]]:
    """A block's keys and values. Each key shares a prefix with the one before."""
    block, trailer = table[where], table[where.stop : where.stop + 5]
    if masked_crc(block + trailer[:1]) != int.from_bytes(trailer[1:], "little"):
        raise DistillError("its index is corrupt: a block fails its checksum.")
    if trailer[0]:
        raise DistillError("its index is compressed, which TensorFlow 1 does not do.")
    end = len(block) - 4 * (int.from_bytes(block[-4:], "little") + 1)
    at, key = 0, b""
    while at < end:
        shared, at = _varint(block, at)
        fresh, at = _varint(block, at)
        size, at = _varint(block, at)
        key = key[:shared] + block[at : at + fresh]
        at += fresh + size
        yield key, block[at - size : at]


def _fields(message: bytes) -> dict[int, list[Any]]:
    """A protobuf message's values by field number."""
    fields: dict[int, list[Any]] = {}
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        value: Any
        if tag & 7 == 5:
            value, at = int.from_bytes(message[at : at + 4], "little"), at + 4
        else:
            value, at = _varint(message, at)
            if tag & 7 == 2:
                value, at = message[at : at + value], at + value
        fields.setdefault(tag >> 3, []).append(value)
    return fields


@cache
def _crc_table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [(value >> 1) ^ (0x82F63B78 * (value & 1)) for value in table]
    return table


def masked_crc(data: bytes) -> int:
    table, crc = _crc_table(), 0xFFFFFFFF
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
