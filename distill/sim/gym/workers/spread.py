"""A bank of environments, shared out between this process and workers where that saves time.

Only the stepping moves. The policy still sees the whole batch at once, so its rounding, and with it
every result, is the same for any number of workers.
"""

from contextlib import closing
from typing import Any

import numpy as np

from distill.core.errors import DistillError, warn
from distill.sim.gym.source import GymSource, describe
from distill.sim.gym.workers.agreement import check_agreement
from distill.sim.gym.workers.bank import Bank, Reply, Request, Reset
from distill.sim.gym.workers.pools import Processes
from distill.sim.gym.workers.process import Worker

# Seconds of stepping that must be saved to repay a message to a worker, and its start. The second
# is generous, as the saving is reckoned on episodes that run to their horizon.
_WORTH_SENDING, _WORTH_STARTING = 0.001, 2.5


class SpreadBank:
    """`most` counts this process. Episode i goes to share i mod the number of shares."""

    def __init__(self, source: GymSource, most: int) -> None:
        self.local, self._source, self._most = Bank(source), source, most
        self._shares: list[Worker] = []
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
                self._shares.append(Worker(Bank, self._source))
            if (source := self._source).scripted:
                with closing(Processes(source, 1)) as pool:
                    check_agreement(pool, source, describe(self.local.envs[0], source))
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
            share.send(_rows_of(request, own), continues=not isinstance(request, Reset))
        replies = [self.local.run(_rows_of(request, rows[0]))] if len(rows[0]) else []
        replies += [share.receive() for share, _ in busy]
        order = np.concatenate(rows).argsort()
        return tuple(np.concatenate(column)[order] for column in zip(*replies, strict=True))


def _rows_of(request: Request, rows: np.ndarray) -> Request:
    parts: list[Any] = [part[rows] if isinstance(part, np.ndarray) else part for part in request]
    return type(request)(*parts)
