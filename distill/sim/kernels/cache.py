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

from distill.core.errors import DistillError
from distill.core.files import check_output, write_atomically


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
def cache_folder() -> Path:
    for folder in _candidates():
        with suppress(OSError, DistillError):
            folder.mkdir(parents=True, exist_ok=True)
            check_output(folder / "probe")
            return folder
    folder = Path(tempfile.mkdtemp(prefix="distill-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def load_module(source: str) -> ModuleType:
    """Files are named by their content and appear whole, so concurrent runs cannot clash."""
    name = "distill_kernel_" + hashlib.sha256(source.encode()).hexdigest()[:24]
    if name not in sys.modules:
        path = cache_folder() / f"{name}.py"
        if not path.is_file() or path.read_bytes() != source.encode():
            write_atomically(path, source)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        exec(compile(source, path, "exec"), module.__dict__)
    return sys.modules[name]


def forget_compiled(module: ModuleType) -> None:
    """Drop what Numba stored for a module, so that a damaged file is compiled again."""
    for path in cache_folder().glob(f"__pycache__/{module.__name__}.*"):
        path.unlink(missing_ok=True)
