"""How messages and tables spell numbers, names and options.

The source names an option by its flag. Outside the command line it is shown as its keyword.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

_WHOLE_BELOW = 1e9  # larger numbers keep their exponent
_SWITCHES = {
    "no-normalize": "normalize=False",
    "resume": "resume=True",
    "trust": "trust=True",
}
_WITH_VALUES = (
    "action-noise action-offset action-scale actions activation algo budget data device "
    "disturbance env env-kwargs features gain goal horizon labels layers margin max-features names "
    "noise normalize population precision radius ray regions reset-seed seed sigma squash state "
    "teacher weight"
)
_CHOICES = r"safe|return|critic|nes|cpu|cuda(?::\d+)?|tanh|clip|rescale|relu|elu"
_OPTION = re.compile(
    rf"(?<![^\s(])--(?P<name>{'|'.join([*_SWITCHES, *_WITH_VALUES.split()])})(?![\w-]|\.\w)"
    rf"(?: (?:(?P<choice>{_CHOICES})\b|'(?P<table>{{[^']*}})'"
    r"""|(?P<value>N\b|\d+(?:\.\d+)?|"[^"]*"|'[^']*')))?"""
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
    """In Python, `--goal safe` reads `goal="safe"`."""
    return message if _on_command_line else _OPTION.sub(_as_keyword, message)


def _as_keyword(option: re.Match[str]) -> str:
    name, keyword = option["name"], option["name"].replace("-", "_")
    if name in _SWITCHES:
        return f"`{_SWITCHES[name]}`{option.string[option.end('name') : option.end()]}"
    if option["table"]:
        return f"`{keyword}={option['table'].replace('true', 'True').replace('false', 'False')}`"
    value = f'"{option["choice"]}"' if option["choice"] else option["value"]
    return f"`{keyword}={value}`" if value else f"`{keyword}`"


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
