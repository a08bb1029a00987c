"""Writing C. Its code is written for a controller called `pole`, which is then renamed."""

import re
import textwrap
from collections.abc import Iterable
from typing import Any

import numpy as np


def identifier(stem: str) -> str:
    name = re.sub(r"[^a-z0-9]+", "_", stem.lower()).strip("_")
    return name if name[:1].isalpha() else f"controller_{name}".rstrip("_")


def renamed(code: str, name: str) -> str:
    """Code that holds none of the user's text yet."""
    return re.sub(r"\b(pole|POLE)_", lambda m: f"{name if m[1] == 'pole' else name.upper()}_", code)


def literal(value: Any) -> str:
    """Of a numpy scalar's own type: an integer, a float or a double."""
    if isinstance(value, np.integer):
        return str(value) if value != -(2**31) else "(-2147483647 - 1)"
    if isinstance(value, np.float32):  # `str` would follow numpy's print options
        return repr(float(np.format_float_scientific(value, unique=True))) + "f"
    return repr(float(value))


def braces(items: Iterable[str]) -> str:
    return "{" + ", ".join(items) + "}"


def array(values: np.ndarray) -> str:
    if values.ndim == 1:
        return braces(map(literal, values))
    rows = ",\n".join(map(array, values))
    return "{\n" + textwrap.indent(rows, "    ") + "\n}"


def table(kind: str, name: str, values: np.ndarray) -> str:
    shape = "".join(f"[{length}]" for length in values.shape)
    return f"static const {kind} pole_{name}{shape} = {array(values)};\n"


def string(text: str) -> str:
    encoded = text.encode("utf-8", "replace")
    return '"' + re.sub(rb"[^\w .-]", lambda m: b"\\%03o" % m[0][0], encoded).decode() + '"'
