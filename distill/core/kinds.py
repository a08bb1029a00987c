"""Naming a file that was given where another kind belongs."""

import re
from pathlib import Path
from typing import NamedTuple

from distill.core.errors import DistillError

_HEAD = 300  # bytes


class Kind(NamedTuple):
    start: bytes  # a pattern
    name: str
    advice: str


_AS_TEACHER = "Give it with --teacher; `distill fit` makes a controller from it."
NOT_THE_FILE = (
    Kind(b"version https://git-lfs", "a Git LFS pointer, not the file", "Run `git lfs pull`."),
    Kind(b"\x1f\x8b", "compressed with gzip", "Unpack it first."),
)
NETWORKS = (
    Kind(
        rb"PK\x03\x04.{26}([^/]*/data\.pkl|metadata\.json|data\{)",
        "a saved network",
        _AS_TEACHER,
    ),
    Kind(rb".{4}\0{4}\{\"", "a network in safetensors", _AS_TEACHER),
    Kind(rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a]", "a network in ONNX", _AS_TEACHER),
    Kind(b"\x80[\x02-\x05]", "a pickle, as a saved network is", _AS_TEACHER),
)
LOGS = (
    Kind(b"ULog\x01", "a PX4 ULog", "Give --data a CSV file that ulog2csv makes of it."),
    Kind(b"#ROSBAG|\x89MCAP", "a ROS bag", "Give --data a CSV file of its topic."),
    Kind(b"PAR1", "a Parquet table", "Give a log with --data."),
    Kind(b"\x89HDF", "an HDF5 file", "Give a Keras model with --teacher, and a log with --data."),
)


def refuse_kinds(path: Path, kinds: tuple[Kind, ...] = NETWORKS + LOGS) -> None:
    """By default, for a file that should be text or one array."""
    with path.open("rb") as file:
        head = file.read(_HEAD)
    for kind in kinds:
        if re.match(kind.start, head, re.S):
            raise DistillError(f"{path} is {kind.name}. {kind.advice}")
