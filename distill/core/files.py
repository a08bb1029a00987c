"""Reading what users saved, and writing without losing anything."""

import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
import webencodings

from distill.core.errors import DistillError, blame
from distill.core.kinds import NOT_THE_FILE, refuse_kinds

PathLike = str | os.PathLike[str]
MIB = 1 << 20
# The outputs of the work under way, and its inputs so far.
_FILES: ContextVar[tuple[tuple[Path, ...], list[Path] | None]]
_FILES = ContextVar("files", default=((), None))


class WouldOverwrite(DistillError):
    """An input of the work under way is also one of its outputs."""


@contextmanager
def writing(*outputs: PathLike | None) -> Iterator[list[Path]]:
    """Around the reading of a command's inputs: no output is one of them, or cannot be written.

    The list that it gives fills with those inputs.
    """
    paths, inputs = tuple(Path(output) for output in outputs if output is not None), list[Path]()
    for path in paths:
        check_output(path)
    token = _FILES.set((_FILES.get()[0] + paths, inputs))
    try:
        yield inputs
    finally:
        _FILES.reset(token)


def protect(path: Path, digest: str | None = None) -> None:
    """Say that `path` is an input. Every file that is read passes through here.

    Where it is gone, an output with its SHA-256 `digest` is that input, moved.
    """
    outputs, inputs = _FILES.get()
    for output in outputs:
        with suppress(OSError):  # the output does not exist
            if output.samefile(path) if path.exists() else sha256(output) == digest:
                raise WouldOverwrite(f"{output} is an input here. Write to another file.")
    if inputs is not None:
        inputs.append(path)


def require_file(path: Path, limit: int) -> None:
    """Refuse what is missing, is no regular file, or is over `limit` bytes."""
    protect(path)
    with blame(f"Cannot read {path}"):
        if not path.is_file():
            raise DistillError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
        if path.stat().st_size > limit:
            raise DistillError(f"{path} is larger than the limit of {limit // MIB:,} MiB.")
        refuse_kinds(path, NOT_THE_FILE)


def read_text(path: Path, limit: int = 64 * MIB) -> str:
    """Return the text of a UTF-8 or UTF-16 file, with no byte-order mark and LF line ends."""
    require_file(path, limit)
    with blame(f"Cannot read {path}"):
        refuse_kinds(path)
        content = path.read_bytes()
    with blame(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8"):
        text, _ = webencodings.decode(content, "utf-8", errors="strict")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if key in result:
                raise DistillError(f"{path}: the key {key!r} stands twice in one object.")
            result[key] = value
        return result

    with blame(f"{path} is not valid JSON"):
        return json.loads(read_text(path), object_pairs_hook=without_repeats)


def dump_json(document: dict[str, Any]) -> str:
    """Strict JSON with one line per key. Numbers that are not finite become null."""
    lines = (f"  {json.dumps(key)}: {json.dumps(_plain(item))}" for key, item in document.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not np.isfinite(value) else value


def check_output(path: Path) -> None:
    """Fail now if `path` could not be written later."""
    if path.is_dir():
        raise DistillError(f"Cannot write {path}: it is a folder. Give a file name.")
    if not path.parent.is_dir():
        raise DistillError(f"Cannot write {path}: the folder {path.parent} does not exist.")
    if path.exists() and not path.is_file():
        raise DistillError(f"Cannot write {path}: it is not a regular file.")
    if path.exists() and not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222):
        raise DistillError(f"Cannot write {path}: it is write-protected. Write to another file.")
    with blame(f"Cannot write in the folder {path.parent}"):
        tempfile.TemporaryFile(dir=path.parent).close()


def refuse_to_replace(path: Path, what: str) -> None:
    """A slip of the hand must not put one kind of file over another."""
    if path.is_file() and path.stat().st_size:
        raise DistillError(f"{path} is here already, and is not {what}. Write to another file.")


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace `path` whole, keeping its permissions, or leave it as it was."""
    check_output(path)
    target = path.resolve()
    scratch = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with blame(f"Cannot write {path}"):
            if target.exists():  # before the content is there for others to read
                scratch.touch(0o600)
            scratch.write_bytes(content.encode() if isinstance(content, str) else content)
            if target.exists():
                shutil.copymode(target, scratch)
            scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def format_of(path: Path, suffixes: Collection[str]) -> str:
    """Which of those an output is to be, by its name."""
    if path.suffix.lower() not in suffixes:
        raise DistillError(f"Cannot tell the format of {path}. Use one of {', '.join(suffixes)}.")
    return path.suffix.lower()
