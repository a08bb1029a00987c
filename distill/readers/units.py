"""The units that a log's header gives, in a column's title or in a row of their own."""

import math
import re
import unicodedata
from collections.abc import Sequence

DEGREE = math.pi / 180
# What takes each to SI, which plants and Gymnasium's tasks are nearly always in.
_TO_SI = {
    r"(deg(rees?)?|°)([/ _p].*|s|sec)?|dps": DEGREE,
    "rpm|rev/min": math.tau / 60,
    r"(mm|mrad)(/s(\^?2|²)?)?|m(A|V|N|W|N.?m)": 1e-3,
    r"k(m|N|V|W|Pa|N.?m)": 1e3,
    "%": 1e-2,
    r"cm(/s(\^?2|²)?)?": 1e-2,
    "km/h|kph": 1 / 3.6,
    "ft(/s)?": 0.3048,
}
_SYMBOL = (
    r"[kcmuµn]?(m|s|sec|g|N|Nm|V|A|W|Pa|Hz|J|K|rad|bar|l|L)|deg[CF]?|degrees?|radians?|°[CF]?|rps"
    r"|rpm|dps|rev|min|h|ft|in|psi|counts?|ticks?|volts?|seconds?|%|-|1|pu|none"
)
_UNIT = re.compile(rf"[(\[].*[)\]]|({_SYMBOL})([ ./*·-]({_SYMBOL})|\^?-?\d|[²³])*|", re.I)


def are_units(cells: Sequence[str]) -> bool:
    """Whether a line of a header is mostly such as `rad`, `m/s` and `[Nm]`."""
    return 2 * sum(bool(_UNIT.fullmatch(cell)) for cell in cells) > len(cells)


def unit_of(title: str) -> str:
    """Degrees, wherever it says so; else what stands in its brackets, or is its last word."""
    title = unicodedata.normalize("NFKC", title)  # as typed with full-width brackets
    words = re.sub(r"(?<=[a-z])(?=Deg)", " ", title)
    match = (
        re.search(r"(?<![a-z])(deg(?:rees?)?)(?:PerS\w*|(?![a-z]|[ _][CF]\b))", words, re.I)
        or re.search(r"[(\[]\s*(.*?)\s*[)\]]\s*$", title)
        or re.search(r"[_ /]([^_ ]+)$", title)
    )
    return match[1] if match else ""


def to_si(unit: str) -> float:
    """1 for a unit that is SI already, or is not known."""
    unit = unit.strip("()[] ")
    found = (k for pattern, k in _TO_SI.items() if re.fullmatch(pattern, unit, re.I))
    return next(found, 1.0)
