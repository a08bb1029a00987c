"""Ctrl-C while the command is still loading its libraries."""

import os
import signal
import sys
import traceback
from types import FrameType

INTERRUPTED = 130  # the exit status
_IMPORTING = ("importlib._bootstrap", "_frozen_importlib")


def quit_if_loading(_number: int, frame: FrameType | None) -> None:
    """An interrupted import has nothing to save, and may fail in ways of its own."""
    if any(each.f_globals.get("__name__") in _IMPORTING for each, _ in traceback.walk_stack(frame)):
        os.write(2, b"Interrupted.\n")
        os._exit(INTERRUPTED)
    raise KeyboardInterrupt


def guard_the_command() -> None:
    """Only where this process is `distill` or `python -m distill`: a script keeps its handler."""
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":
        program = sys.orig_argv[-len(sys.argv)].removeprefix("-m")
    ours = os.path.basename(program) in ("distill", "distill.exe")  # noqa: PTH119
    if ours and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, quit_if_loading)
