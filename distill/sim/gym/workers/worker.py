"""A worker process: pickled requests on stdin, and replies on stdout. It ends when stdin does."""

import os
import pickle
import queue
import sys
import threading
from contextlib import suppress
from typing import Any, BinaryIO

from distill.core.errors import DistillError, blame
from distill.core.wording import with_flags


def _read(requests: BinaryIO) -> Any:
    try:
        return pickle.load(requests)
    except Exception:  # the parent is gone
        os._exit(0)


def _listen(requests: BinaryIO, jobs: "queue.SimpleQueue[Any]") -> None:
    """So that it exits at once with its parent, even in the middle of an episode."""
    while True:
        jobs.put(_read(requests))


class Host:
    """Answers requests on another process or machine. Errors go back as replies."""

    def __init__(self, recipe: bytes) -> None:
        self._recipe = recipe
        self._made: Any = None

    def start(self) -> None:
        if self._made is None:
            with blame("Cannot load the environment"):
                make, source = pickle.loads(self._recipe)
            self._made = make(source)

    def answer(self, request: Any) -> Any:
        try:
            self.start()
            return self._made.run(request)
        except DistillError as error:
            started = self._made is not None
            with with_flags():  # the parent knows who is asking
                text = str(error)
            return DistillError(text if started else f"On a worker: {text}. Try one worker.")


def main() -> None:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # An environment must neither read the requests, nor print among the replies.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.path[:], recipe = _read(requests)
    host = Host(recipe)
    # On Windows, loading a library can hang while another thread waits on a pipe.
    with suppress(DistillError):  # the first answer reports it
        host.start()
    jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, jobs), daemon=True).start()
    while True:
        reply = host.answer(jobs.get())
        try:
            pickle.dump(reply, replies)
            replies.flush()
        except OSError:
            os._exit(0)
