"""Results to stdout; progress, notes, warnings and errors to stderr."""

import logging
import os
import shlex
import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import click
from tqdm import tqdm

from distill.core.errors import DistillWarning
from distill.core.files import dump_json
from distill.core.progress import LOGGER, Progress
from distill.core.wording import with_flags

_BAR = "{desc} {percentage:3.0f}%|{bar:20}| {n:,}/{total:,} [{elapsed}, {remaining} left]{postfix}"
_LOG_SECONDS = 5
_BROKEN_PIPE = 141  # what a shell reports for a program that SIGPIPE ended


class _Stderr(logging.Handler):
    """On a terminal, progress is a bar with the time left. In a log, it is a line now and then."""

    def __init__(self) -> None:
        super().__init__()
        self._bar: tqdm[Any] | None = None
        self._stage, self._logged_at = "", 0.0
        self.said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        context = click.get_current_context(silent=True)
        if context is not None and context.params.get("quiet"):
            return
        report: Progress | None = getattr(record, "progress", None)
        if report is None:
            self.once(record.getMessage())
        elif sys.stderr.isatty():
            self._draw(report)
        elif report.stage != self._stage or time.monotonic() - self._logged_at > _LOG_SECONDS:
            self._stage, self._logged_at = report.stage, time.monotonic()
            self.say(str(report))

    def _draw(self, report: Progress) -> None:
        bar = self._bar
        if bar is None or bar.desc != report.stage or report.done < bar.n:
            self.clear()
            self._bar = bar = tqdm(
                desc=report.stage,
                initial=report.done,
                total=report.total,
                bar_format=_BAR if report.total else "{desc}",
                leave=False,
                dynamic_ncols=True,
                miniters=0,
            )
        bar.set_postfix_str(report.detail, refresh=False)
        bar.update(report.done - bar.n)

    def once(self, text: str) -> None:
        if text not in self.said:
            self.said.add(text)
            self.say(text)

    def clear(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def say(self, text: str) -> None:
        with tqdm.external_write_mode(sys.stderr, nolock=True):
            click.echo(text, err=True)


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
        with warnings.catch_warnings(action="always", category=DistillWarning), with_flags():
            warnings.showwarning = show
            yield
    finally:
        _STDERR.clear()
        LOGGER.removeHandler(_STDERR)
        LOGGER.setLevel(level)


def show(as_json: bool, document: dict[str, Any], lines: Iterable[str]) -> None:
    _STDERR.clear()
    text = dump_json(document) if as_json else "\n".join(lines).replace("\n\n\n", "\n\n")
    encoding = sys.stdout.encoding or "utf-8"
    try:
        click.echo(text.strip("\n").encode(encoding, "replace").decode(encoding))
    except BrokenPipeError:  # the reader has gone, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(_BROKEN_PIPE)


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
