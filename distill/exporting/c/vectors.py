"""The vectors of a self-test: inputs that take different paths through the code, and results."""

from collections import defaultdict
from itertools import chain, islice, zip_longest
from typing import Any, NamedTuple

import numpy as np

from distill.core.errors import DistillError
from distill.laws import running
from distill.laws.arithmetic import Arithmetic
from distill.laws.controller import Controller, law_of
from distill.laws.fixed_point import INT32_MAX, FixedPoint
from distill.verification.deployed import Code

_VECTORS, _CANDIDATES = 16, 2000
_CLEAR = 1000  # times its rounding, that a shield's margin must be for its sign to be sure


class Vector(NamedTuple):
    given: np.ndarray  # [n + k + m]: the readings, the memory and a proposal
    results: np.ndarray
    tolerances: np.ndarray
    path: tuple[Any, ...]  # through the code: its region, what saturates and what the guard does


def vectors_for(controller: Controller, code: Code, box: np.ndarray) -> list[Vector]:
    """`box` [2, n + k + m] is where the readings, the memory and the actions usually are."""
    rng, law, m = np.random.default_rng(0), law_of(controller), controller.action.size

    def near_and_far(widths: np.ndarray) -> np.ndarray:
        sizes = 10 ** rng.uniform(-3, 0.3, (_CANDIDATES, 1))
        return np.asarray(rng.uniform(-1, 1, (_CANDIDATES, len(widths))) * sizes * widths)

    points = box.mean(0) + near_and_far(np.ptp(box, axis=0) / 2)
    if controller.shield:
        points[:, -m:] = law(points[:, :-m]) + near_and_far(np.ptp(box[:, -m:], axis=0))
    if code.integers:
        return _in_integers(code.integers, points, rng)
    return _in_floating_point(controller, code.arithmetic, points)


def _varied(vectors: list[Vector], count: int) -> list[Vector]:
    """One for each path through the code, and then another for each."""
    by_path = defaultdict(list)
    for vector in vectors:
        by_path[vector.path].append(vector)
    return list(islice(filter(None, chain(*zip_longest(*by_path.values()))), count))


def _in_integers(
    integers: FixedPoint, points: np.ndarray, rng: np.random.Generator
) -> list[Vector]:
    """Bit for bit. The last have the largest inputs that there are."""
    memory = integers.known.part(slice(len(integers.gains), None))
    counts = integers.readings.joined(memory).joined(integers.actions).of(points)
    extremes = rng.choice([-INT32_MAX - 1, INT32_MAX], (2, counts.shape[1]))
    usual = _varied([_integer_vector(integers, given) for given in counts], _VECTORS - 2)
    return usual + [_integer_vector(integers, given) for given in extremes]


def _integer_vector(integers: FixedPoint, given: np.ndarray) -> Vector:
    n, law = len(integers.gains), integers.law
    x, memory, proposed = np.split(given, [n, n + len(law.memory_names)])
    known, saturated = integers.join(x, memory)
    u = integers.act(known)
    outcomes = [(u, saturated)]
    if integers.shield:
        outcomes.append((u, True) if saturated else integers.guard(known, proposed))
    parts = [integers.first_memory(x)] if law.memory else []
    for actions, status in outcomes:
        parts += [actions, np.array([status])]
        parts += [integers.next_memory(known, actions)] if law.memory else []
    results, (applied, status) = np.concatenate(parts), outcomes[-1]
    at_a_limit = (u == integers.limits).any() or (law.actions.discrete and u.item())
    path = integers.region(known), at_a_limit, status, (applied == u).all()
    return Vector(given, results, 0 * results, path)


def _in_floating_point(
    controller: Controller, arithmetic: Arithmetic, points: np.ndarray
) -> list[Vector]:
    """Within the bounds on rounding that a proof uses. The last has a reading that is NaN."""
    points = points.astype(arithmetic.number_type).astype(float)
    found = (_floating_vector(controller, arithmetic, given) for given in points)
    vectors = _varied([vector for vector in found if vector], _VECTORS - 1)
    if not vectors:
        raise DistillError(
            f"In {arithmetic.number_type}, rounding decides this law's region or its guard nearly "
            "everywhere, so no self-test can tell right from wrong. Use another --precision."
        )
    law, given = law_of(controller), vectors[0].given
    kept = given[len(controller.state_names) : -law.actions.size]
    safe = law.actions.safe.reshape(-1) if law.actions.discrete else np.clip(0, *arithmetic.limits)
    results = np.concatenate([0 * kept, *[safe, [1], kept] * (2 if controller.shield else 1)])
    return [*vectors, Vector(given, results, 0 * results, ())]


def _floating_vector(
    controller: Controller, arithmetic: Arithmetic, given: np.ndarray
) -> Vector | None:
    """None where rounding may decide which way the code goes."""
    law, shield, m = law_of(controller), controller.shield, controller.action.size
    seen, proposed = given[:-m], given[-m:]
    y, memory = np.split(seen, [len(controller.state_names)])
    values = (law.matrix @ np.append(seen, 1)).reshape(law.regions, -1)
    errors = arithmetic.maps[0].error_within(np.abs(seen)).reshape(law.regions, -1)
    region = int(values[:, 0].argmax())
    if law.switches and not _leads_clearly(values[:, 0], errors[:, 0]):
        return None
    outputs, error = values[region, -m:], errors[region, -m:]
    if law.actions.discrete:
        choice = np.array([law(seen), 0], float)
        clear = _leads_clearly(outputs, error)
        return Vector(given, choice, 0 * choice, (region, choice[0])) if clear else None

    # The library's own rounding is no larger than the code's, and the limits have moved inward.
    limited = np.isfinite(arithmetic.limits)
    moved = np.abs(
        np.where(limited, arithmetic.limits, 0) - np.where(limited, law.actions.limits, 0)
    )
    plain = running.step(law, y, memory)
    outcomes = [(plain, 2 * error + 2 * moved.max(0))]
    if shield:
        assert arithmetic.guard_error is not None
        ends = np.array([plain.actions, law.actions.clip(proposed)])
        pairs = np.column_stack([np.tile(seen, (2, 1)), ends, np.ones(2)])
        rounding = np.abs(pairs) @ arithmetic.guard_error.T
        rounding += np.abs(shield.rows[:, -1 - m : -1]) @ outcomes[0][1]
        if not (np.abs(pairs @ shield.rows.T) > _CLEAR * rounding).all():
            return None
        blend = 4 * np.abs(ends).sum(0) / _CLEAR
        outcomes.append((running.step(law, y, memory, shield, proposed), outcomes[0][1] + blend))
    parts = []
    if law.memory:
        parts.append((law.first_memory(y), 3 * arithmetic.maps[2].error_within(np.abs(y))))
    for step, off in outcomes:
        parts += [(step.actions, off), (np.array([step.stepped_in], float), np.zeros(1))]
        if law.memory:
            sizes = np.append(np.abs(seen), np.abs(step.actions) + off)
            passed_on = np.abs(law.memory.update[:, -1 - m : -1]) @ off
            parts.append((step.next_memory, 3 * arithmetic.maps[1].error_within(sizes) + passed_on))
    results, tolerances = map(np.concatenate, zip(*parts, strict=True))
    last = outcomes[-1][0]
    at_a_limit = (plain.actions == law.actions.limits).any()
    path = region, at_a_limit, last.stepped_in.item(), (last.actions == plain.actions).all()
    return Vector(given, results, tolerances, path)


def _leads_clearly(scores: np.ndarray, errors: np.ndarray) -> bool:
    best = scores.argmax()
    return bool(np.delete(scores[best] - scores > 2 * (errors[best] + errors), best).all())
