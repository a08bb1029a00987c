"""Saving a long run as it goes.

A search is a deterministic function of its episodes' results. So the journal keeps only those,
and a resumed run starts again from the top and reads them back until it catches up.
"""

import hashlib
import io
import json
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from distill.core.errors import DistillError, blame
from distill.sim.gym.workers.jobs import Job, Result
from distill.sim.gym.workers.pools import Pool


class Journal:
    """A pool that remembers. `identity` describes the run, so that another cannot resume it."""

    def __init__(self, pool: Pool, path: Path, identity: dict[str, Any]) -> None:
        self._pool, self._path, self._next = pool, path, 0
        self._identity = json.dumps(identity, sort_keys=True, default=str)
        self._unusable = f"Cannot use the saved run {path}; delete it to start again"
        with blame(self._unusable):
            self._db = sqlite3.connect(path, isolation_level=None)
            self._db.execute("PRAGMA synchronous = NORMAL")
            self._db.execute(
                "CREATE TABLE IF NOT EXISTS batches_1 (number INTEGER PRIMARY KEY, key, results)"
            )
            self._db.execute(
                "CREATE TABLE IF NOT EXISTS run AS SELECT ? AS identity", [self._identity]
            )

    def run(self, jobs: Sequence[Job]) -> list[Result]:
        key, number = self._key(jobs), self._next
        self._next += 1
        with blame(self._unusable):
            query = "SELECT key, results FROM batches_1 WHERE number = ?"
            if saved := self._db.execute(query, (number,)).fetchone():
                if saved[0] != key:
                    raise DistillError(self._mismatch())
                return _decode(saved[1])
        results = self._pool.run(jobs)
        with blame(f"Cannot save the run in {self._path}"):
            self._db.execute(
                "INSERT INTO batches_1 VALUES (?, ?, ?)", (number, key, _encode(results))
            )
        return results

    def close(self) -> None:
        self._db.close()

    def _mismatch(self) -> str:
        (saved,) = self._db.execute("SELECT identity FROM run").fetchone()
        then, now = json.loads(saved), json.loads(self._identity)
        changed = [
            f"another {key}"
            if key in ("env", "teacher")
            else f"{key} {_shown(then.get(key))} (now {_shown(value)})"
            for key, value in now.items()
            if then.get(key) != value
        ]
        unseen = "the same settings, but other starts or files, or another machine or release"
        cause = ", ".join(changed) or unseen
        return (
            f"{self._path} is from a run with {cause}. "
            "Repeat that command exactly, or delete it to start again."
        )

    def _key(self, jobs: Sequence[Job]) -> str:
        digest = hashlib.sha256(self._identity.encode())
        for job in jobs:
            digest.update(job.law.parameters.tobytes() + b"%d %d" % (job.seed, job.horizon))
            digest.update(b"" if job.state is None else job.state.tobytes())
        return digest.hexdigest()


def _shown(setting: Any) -> str:
    return "left at its default" if setting is None else str(setting)


def _encode(results: Sequence[Result]) -> bytes:
    states = {f"states{i}": r.states for i, r in enumerate(results) if r.states is not None}
    buffer = io.BytesIO()
    figures, moments = np.array([r[:3] for r in results]), np.array([r.moments for r in results])
    np.savez(buffer, allow_pickle=False, figures=figures, moments=moments, **states)
    return buffer.getvalue()


def _decode(content: bytes) -> list[Result]:
    saved = dict(np.load(io.BytesIO(content), allow_pickle=False))
    rows = enumerate(zip(saved["figures"].tolist(), saved["moments"], strict=True))
    return [
        Result(total, int(length), bool(ended), moments, saved.get(f"states{i}"))
        for i, ((total, length, ended), moments) in rows
    ]
