"""How the library says what it is doing: records on the `distill` logger, never prints."""

import logging

LOGGER = logging.getLogger("distill")


def note(message: str) -> None:
    """Something to read once, such as an assumption made."""
    LOGGER.info(message)


def progress(stage: str, done: int = 0, total: int = 0, detail: str = "") -> None:
    """Where a long job stands. Each report replaces the last one of the same stage."""
    count = f" {done:,}/{total:,}" if total else ""
    LOGGER.info("%s%s%s", stage, count, f", {detail}" if detail else "", extra={"stage": stage})
