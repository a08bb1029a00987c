"""Results to stdout; progress, notes, warnings and errors to stderr."""

import logging
import shlex
import shutil
import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from distill.controller import dump_json
from distill.core.errors import DistillWarning
from distill.core.progress import LOGGER


class _Stderr(logging.Handler):
    """On a terminal, progress rewrites one line. In a log, it adds a line every few seconds."""

    def __init__(self) -> None:
        super().__init__()
        self._stage, self._shown_at, self._open_line = "", 0.0, False
        self.said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        context = click.get_current_context(silent=True)
        if context is not None and context.params.get("quiet"):
            return
        stage, live = getattr(record, "stage", None), sys.stderr.isatty()
        if stage is None:
            self.once(record.getMessage())
        elif stage != self._stage or time.monotonic() - self._shown_at > (0.1 if live else 5):
            self._stage, self._shown_at = stage, time.monotonic()
            text = record.getMessage()
            self.say(text[: shutil.get_terminal_size().columns - 1] if live else text, not live)

    def once(self, text: str) -> None:
        if text not in self.said:
            self.said.add(text)
            self.say(text)

    def clear(self) -> None:
        if self._open_line:
            click.echo("\r\x1b[K", err=True, nl=False)
            self._open_line = False

    def say(self, text: str, end_line: bool = True) -> None:
        self.clear()
        click.echo(text, err=True, nl=end_line)
        self._open_line = not end_line


_STDERR = _Stderr()
tell = _STDERR.say


@contextmanager
def reporting() -> Iterator[None]:
    """Show the library's progress, and each note and warning once, as one line."""
    _STDERR.said.clear()

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        _STDERR.once(f"Warning: {message}")

    level = LOGGER.level
    LOGGER.addHandler(_STDERR)
    LOGGER.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings(action="always", category=DistillWarning):
            warnings.showwarning = show
            yield
    finally:
        _STDERR.clear()
        LOGGER.removeHandler(_STDERR)
        LOGGER.setLevel(level)


def show(as_json: bool | None, document: dict[str, Any], lines: Iterable[str]) -> None:
    _STDERR.clear()
    text = dump_json(document) if as_json else "\n".join(lines).replace("\n\n\n", "\n\n")
    encoding = sys.stdout.encoding or "utf-8"
    click.echo(text.strip("\n").encode(encoding, "replace").decode(encoding))


def state_flag(state: Iterable[float]) -> str:
    """A state with every digit, ready to paste."""
    return f"--state={','.join(map(repr, state))}"


def repeated_flags(flags: dict[str, Any], *keys: str) -> str:
    """Those of the given flags that a follow-up command needs too."""
    words = []
    for key in keys:
        if value := flags.get(key):
            words += [f"--{key.replace('_', '-')}", *([] if value is True else [str(value)])]
    return "".join(f" {shlex.quote(word)}" for word in words)
