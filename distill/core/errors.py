"""The error that bad input gets, and helpers that word it."""

import difflib
import importlib
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

from distill.core.wording import for_the_caller


class DistillError(ValueError):
    """Bad input. The message names the cause, and the command line exits with status 2."""

    def __str__(self) -> str:
        return for_the_caller(super().__str__())


class DistillWarning(UserWarning):
    """Something the user should know, which does not stop the work."""


def warn(message: str) -> None:
    warnings.warn(for_the_caller(message), DistillWarning, stacklevel=2)


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return ` Did you mean 'x'?` for the nearest choice, or nothing where none is near."""
    by_lower = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(word[:200].lower(), by_lower, n=1)
    return f" Did you mean {by_lower[near[0]]!r}?" if near else ""


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


@contextmanager
def blame(cause: str) -> Iterator[None]:
    """Turn any failure of a parser, or of the user's own code, into one line led by `cause`."""
    try:
        yield
    except DistillError:
        raise
    except Exception as error:
        raise DistillError(f"{cause}: {first_line(error)}") from error


def missing_extra(extra: str, purpose: str) -> DistillError:
    return DistillError(
        f'{purpose} needs the {extra} extra. In distill\'s folder, run: pip install ".[{extra}]"'
    )


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(extra, purpose) from error
