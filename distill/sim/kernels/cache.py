"""Generated kernels as modules on disk, where Numba and Triton keep their compiled forms too."""

import atexit
import hashlib
import importlib.util
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from distill.core.errors import DistillError
from distill.core.files import check_output, sha256, write_atomically


def _candidates() -> Iterator[Path]:
    if chosen := os.environ.get("DISTILL_CACHE"):
        yield Path(chosen)
    with suppress(RuntimeError):  # there may be no home at all
        yield Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "distill"
    if hasattr(os, "getuid"):
        shared = Path(tempfile.gettempdir()) / f"distill-{os.getuid()}"
        with suppress(OSError):
            shared.mkdir(0o700, exist_ok=True)
            # Code is loaded from here, so it must be nobody else's to write to.
            if shared.lstat().st_uid == os.getuid() and not shared.lstat().st_mode & 0o022:
                yield shared


@cache
def _last_resort() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="distill-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _stored(name: str, content: bytes) -> Path:
    """In the first folder that holds it already, or can be written to and has room."""
    for folder in _candidates():
        with suppress(OSError, DistillError):
            folder.mkdir(parents=True, exist_ok=True)
            check_output(path := folder / name)
            if not path.is_file() or path.read_bytes() != content:
                write_atomically(path, content)
            return path
    write_atomically(path := _last_resort() / name, content)
    return path


def load_module(source: str) -> ModuleType:
    """Files are named by their content and appear whole, so concurrent runs cannot clash."""
    name = "distill_kernel_" + hashlib.sha256(source.encode()).hexdigest()[:24]
    if name not in sys.modules:
        path = _stored(f"{name}.py", source.encode())
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        exec(compile(source, path, "exec"), module.__dict__)
    return sys.modules[name]


def compile_checked(module: ModuleType, *arguments: Any) -> None:
    """Compile a module's Numba `kernel`, or load it where what was stored has not changed.

    Numba would run damaged machine code, so a checksum is kept beside its files.
    """
    if module.kernel.signatures:
        return
    folder, name = Path(module.kernel.stats.cache_path), module.__name__
    checksum = folder / f"{name}.{sys.implementation.cache_tag}.sha256"
    pattern = f"{name}.*.py{sys.version_info.major}{sys.version_info.minor}*.nb[ci]"

    def digest() -> bytes:
        return " ".join(sha256(path) for path in sorted(folder.glob(pattern))).encode()

    with suppress(OSError):  # another run may be replacing them
        if not checksum.is_file() or checksum.read_bytes() != digest():
            for path in folder.glob(pattern):
                path.unlink(missing_ok=True)
    with suppress(OSError, DistillError):  # on a full disk it is compiled, and not kept
        module.kernel(*arguments)
        if module.kernel.stats.cache_misses:
            write_atomically(checksum, digest())
