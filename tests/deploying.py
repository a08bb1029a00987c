"""Random laws of every kind, and their exports."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import distill
from distill.core.spaces import Actions, Interface, numbered
from distill.laws.controller import controller_of
from distill.laws.law import Law
from distill.laws.memory import Memory
from distill.laws.shield import Shield

KINDS = {
    "plain": {},
    "regions": {"regions": 3},
    "memory": {"memory": 2},
    "shield": {"shield": True},
    "everything": {"regions": 2, "memory": 3, "shield": True},
    "discrete": {"discrete": True},
    "discrete regions": {"discrete": True, "regions": 3},
}
every_kind = pytest.mark.parametrize("kind", KINDS)
continuous_kinds = pytest.mark.parametrize("kind", [k for k in KINDS if "discrete" not in k])


def random_controller(seed, regions=1, memory=0, shield=False, discrete=False):
    """With no plant. Also gives the usual size of its readings, memory and actions, which are in
    units far apart."""
    rng = np.random.default_rng(seed)
    n, m = int(rng.integers(1, 6)), 3 if discrete else int(rng.integers(1, 4))
    sizes = 10 ** rng.uniform(-2, 2, n + memory + m)
    sizes[-m:] = 1 if discrete else sizes[-m:]
    seen, of_actions = np.append(sizes[:-m], 1), sizes[-m:]
    limits = Actions.box(-of_actions * rng.uniform(0.5, 2, m), of_actions * rng.uniform(0.5, 2, m))
    actions = Actions.choices(m, start=-1) if discrete else limits
    blocks = rng.normal(size=(regions, 1 + m, len(seen))) / np.sqrt(len(seen))
    law = Law.of_blocks(blocks * np.append(1, of_actions)[:, None] / seen, actions)
    if memory:
        own = sizes[n:-m, None]
        update = 0.3 * rng.normal(size=(memory, len(sizes) + 1)) * own / np.append(sizes, 1)
        start = rng.normal(size=(memory, n + 1)) * own / np.append(sizes[:n], 1)
        law = law.with_memory(Memory(numbered("m", memory), update, start))
    interface = Interface("random", numbered("x", n), numbered("u", m), actions)
    controller = controller_of(law, interface)
    if shield:
        rows = np.column_stack([rng.normal(size=(6, len(sizes))) / sizes, np.full(6, 2.0)])
        rows[:, : -1 - m] /= 3
        controller = replace(controller, shield=Shield(rows * 10 ** rng.uniform(-3, 3, (6, 1))))
    return controller, sizes


def exported(controller, precision, **options):
    """The path of its `pole.h`, in a folder of that name."""
    Path(precision).mkdir(exist_ok=True)
    distill.export(controller, f"{precision}/pole.h", precision=precision, **options)
    return Path(precision, "pole.h")


def proved(controller):
    """Marked so, for an actuator with no tolerance. An export checks that again."""
    return replace(controller, safety="proved", settings={"margin": 0})
