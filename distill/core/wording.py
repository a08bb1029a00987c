"""How messages and tables spell numbers, names and options.

The source names an option by its flag. Outside the command line it is shown as its keyword.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from distill.core.flags import flags_of

_WHOLE_BELOW = 1e9  # larger numbers keep their exponent
# A flag, and what may be its value: a word, a JSON object in quotes, N, a number or a quotation.
_FLAG = re.compile(
    r"(?<![^\s(])(?P<name>--[a-z][\w-]*)(?![\w-]|\.\w)"
    r"(?: (?:(?P<word>[a-z][a-z_\d]*)(?P<index>:\d+)?\b|'(?P<table>{[^']*})'"
    r"""|(?P<value>N\b|-?\d+(?:\.\d+)?(?:e[-+]\d+)?|"[^"]*"|'[^']*')))?"""
)
_on_command_line = False


@contextmanager
def with_flags() -> Iterator[None]:
    """While the command line runs, in every thread."""
    global _on_command_line
    before, _on_command_line = _on_command_line, True
    try:
        yield
    finally:
        _on_command_line = before


def for_the_caller(message: str) -> str:
    return message if _on_command_line else with_keywords(message)


def with_keywords(message: str) -> str:
    """`--goal safe` reads `goal="safe"`. A flag that no schema declares stays as it is."""
    return _FLAG.sub(_as_keyword, message)


def _as_keyword(found: re.Match[str]) -> str:
    from distill.core.options import SCHEMAS  # schemas raise errors, which are worded here

    declared = flags_of(schema for schemas in SCHEMAS.values() for schema in schemas)
    flag = next((flag for flag in declared if found["name"] in flag.names), None)
    if flag is None:
        return found[0]
    value = found["value"]
    if found["table"]:
        value = found["table"].replace("true", "True").replace("false", "False")
    elif found["word"] in (*flag.choices, *flag.option.examples):
        value = f'"{found["word"]}{found["index"] or ""}"'
    if value and flag.sets is None:
        return f"`{flag.keyword}={value}`"
    return f"`{flag.as_keyword}`{found[0].removeprefix(found['name'])}"


def number(value: float | None, digits: int = 4) -> str:
    """To so many significant digits, but never rounded to tens: 171, and not 1.7e+02."""
    if value is None:
        return "n/a"
    text = f"{value + 0.0:.{digits}g}"
    return f"{value:.0f}" if "e+" in text and abs(value) < _WHOLE_BELOW else text


def spreadsheet_text(name: str) -> str:
    """A leading apostrophe stops a spreadsheet from running a name as a formula."""
    name = " ".join(name.replace(";", " ").split())
    return "'" + name if name.startswith(("=", "+", "-", "@", "'")) else name
