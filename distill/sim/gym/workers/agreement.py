"""Checking that a worker's environment is the one that the caller has.

A worker imports modules afresh, so it misses whatever the calling script changed in them.
"""

import numpy as np

from distill.core.errors import DistillError
from distill.core.seeds import search_seeds
from distill.core.spaces import Interface
from distill.laws.law import Law
from distill.sim.gym.source import GymSource
from distill.sim.gym.workers.jobs import Job, Result, Runner
from distill.sim.gym.workers.pools import Pool

_STEPS = 8


class Disagreement(DistillError):
    pass


def check_agreement(pool: Pool, source: GymSource, interface: Interface) -> None:
    """Run one short episode here and on the pool."""
    rng = np.random.default_rng(0)
    law = Law.zero(interface.states, interface.actions).map(lambda p: rng.normal(0, 0.3, p.shape))
    job = Job(law, int(search_seeds(rng, 1)[0]), _STEPS)
    runner = Runner(source)
    here = runner.run(job)
    # An environment that its seed does not fix cannot be compared.
    if not _same(here, pool.run([job])[0]) and _same(here, runner.run(job)):
        raise Disagreement(
            f"{source.name} behaves differently on a worker, which imports its modules afresh. "
            "Give its settings in env_kwargs, and not by changing a module."
        )


def _same(one: Result, other: Result) -> bool:
    """Up to the rounding of another machine."""
    first, second = (np.append(result.moments, result.total) for result in (one, other))
    return np.allclose(first, second, rtol=1e-4, atol=1e-9, equal_nan=True)
