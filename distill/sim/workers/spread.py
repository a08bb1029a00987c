"""A bank of environments, shared out between this process and workers where that saves time.

Only the stepping moves. The policy still sees the whole batch at once, so its rounding, and with it
every result, is the same for any number of workers.
"""

from contextlib import closing
from typing import Any

import numpy as np

from distill.core.errors import DistillError, warn
from distill.core.progress import note
from distill.sim.gym_source import GymSource, describe
from distill.sim.workers.agreement import check_agreement
from distill.sim.workers.bank import Bank, Reply, Request, Reset
from distill.sim.workers.pools import Processes
from distill.sim.workers.process import ATTEMPTS, Died, Worker, recipe

# Seconds of stepping that must be saved to repay a message to a worker, and its start. The second
# is generous, as the saving is reckoned on episodes that run to their horizon.
_WORTH_SENDING, _WORTH_STARTING = 0.001, 2.5


class _Share:
    """A bank on a worker. Its requests since the reset are kept, to replay if the worker dies."""

    def __init__(self, source: GymSource) -> None:
        self._recipe, self._name = recipe(Bank, source), source.name
        self._worker = Worker(self._recipe)
        self._requests: list[Request] = []

    def send(self, request: Request) -> None:
        if isinstance(request, Reset):
            self._requests.clear()
        self._requests.append(request)
        self._worker.send(request)

    def receive(self) -> Reply:
        for attempt in range(ATTEMPTS):
            try:
                return self._replay() if attempt else self._worker.receive()
            except Died:
                continue
        raise DistillError(f"{self._name} killed {ATTEMPTS} workers in a row.")

    def _replay(self) -> Reply:
        note("A worker died. Its episodes are run again on a new one.")
        self._worker.close()
        self._worker = Worker(self._recipe)
        for request in self._requests:
            self._worker.send(request)
            reply = self._worker.receive()
        return reply

    def close(self) -> None:
        self._worker.close()


class SpreadBank:
    """`most` counts this process. Episode i goes to share i mod the number of shares."""

    def __init__(self, source: GymSource, most: int) -> None:
        self.local, self._source, self._most = Bank(source), source, most
        self._shares: list[_Share] = []
        self._count = 1

    def run(self, request: Request) -> Reply:
        if isinstance(request, Reset):
            self._count = self._worthwhile(len(request.slots), request.horizon)
            if self._count > len(self._shares) + 1:
                return self._on_new_workers(request)
        return self.local.run(request) if self._count == 1 else self._shared(request)

    def close(self) -> None:
        """Stop the workers. A later reset starts others if it needs them."""
        while self._shares:
            self._shares.pop().close()

    def _worthwhile(self, episodes: int, horizon: int) -> int:
        if min(self._most, episodes) == 1:
            return 1
        seconds = episodes * self.local.step_seconds()
        count = max(min(self._most, episodes, int(seconds / _WORTH_SENDING)), 1)
        # After many short batches, as in training, more are likely to follow.
        saving = max(seconds * horizon, self.local.seconds / 2) * (1 - 1 / count)
        return count if self._shares or saving >= _WORTH_STARTING else 1

    def _on_new_workers(self, request: Reset) -> Reply:
        try:
            while len(self._shares) + 1 < self._count:
                self._shares.append(_Share(self._source))
            if (source := self._source).scripted:
                with closing(Processes(source, 1)) as pool:
                    check_agreement(pool, source, describe(self.local.envs[0], source.name))
            return self._shared(request)
        except (DistillError, OSError) as error:
            self.close()
            self._most = self._count = 1
            reply = self.local.run(request)  # raises again where the workers were not the cause
            warn(f"Episodes run in one process. {error}")
            return reply

    def _shared(self, request: Request) -> Reply:
        slots, owners = np.divmod(request.slots, self._count)
        request = request._replace(slots=slots)
        rows = [np.flatnonzero(owners == index) for index in range(self._count)]
        busy = [(s, own) for s, own in zip(self._shares, rows[1:], strict=False) if len(own)]
        for share, own in busy:
            share.send(_rows_of(request, own))
        replies = [self.local.run(_rows_of(request, rows[0]))] if len(rows[0]) else []
        replies += [share.receive() for share, _ in busy]
        order = np.concatenate(rows).argsort()
        return tuple(np.concatenate(column)[order] for column in zip(*replies, strict=True))


def _rows_of(request: Request, rows: np.ndarray) -> Request:
    parts: list[Any] = [part[rows] if isinstance(part, np.ndarray) else part for part in request]
    return type(request)(*parts)
