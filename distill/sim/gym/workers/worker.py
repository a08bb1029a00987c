"""A worker process: pickled requests on stdin, and replies on stdout. It ends when stdin does."""

import os
import pickle
import queue
import sys
import threading
from typing import Any, BinaryIO

from distill.core.errors import DistillError, blame


def _listen(requests: BinaryIO, jobs: "queue.SimpleQueue[Any]") -> None:
    """Exit at once when the parent is gone, even in the middle of an episode."""
    try:
        while True:
            jobs.put(pickle.load(requests))
    finally:
        os._exit(0)


class Host:
    """Answers requests on another process or machine. Errors go back as replies."""

    def __init__(self, recipe: bytes) -> None:
        self._recipe = recipe
        self._made: Any = None

    def answer(self, request: Any) -> Any:
        try:
            if self._made is None:
                with blame("Cannot load the environment"):
                    make, source = pickle.loads(self._recipe)
                self._made = make(source)
            return self._made.run(request)
        except DistillError as error:
            started = self._made is not None
            return DistillError(str(error) if started else f"On a worker: {error}. Try one worker.")


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever an environment prints must not land among the replies
    jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(sys.stdin.buffer, jobs), daemon=True).start()
    sys.path[:], recipe = jobs.get()
    host = Host(recipe)
    while True:
        reply = host.answer(jobs.get())
        try:
            pickle.dump(reply, replies)
            replies.flush()
        except OSError:
            os._exit(0)
