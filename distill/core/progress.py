"""How the library says what it is doing: records on the `distill` logger, never prints."""

import logging
from typing import NamedTuple

from distill.core.wording import for_the_caller

LOGGER = logging.getLogger("distill")


def note(message: str) -> None:
    """Something to read once, such as an assumption made."""
    LOGGER.info(for_the_caller(message))


class Progress(NamedTuple):
    """Where a long job stands. It is the `progress` attribute of a log record."""

    stage: str
    done: int
    total: int  # 0 where the stage has no count
    detail: str

    def __str__(self) -> str:
        count = f" {self.done:,}/{self.total:,}" if self.total else ""
        return self.stage + count + (f", {self.detail}" if self.detail else "")


def progress(stage: str, done: int = 0, total: int = 0, detail: str = "") -> None:
    """Each report replaces the last one of the same stage."""
    report = Progress(stage, done, total, detail)
    LOGGER.info("%s", report, extra={"stage": stage, "progress": report})
