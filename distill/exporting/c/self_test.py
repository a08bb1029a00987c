"""A C file that runs a header's functions on vectors from the library, to be run on the board."""

import re
from collections import defaultdict
from itertools import chain, islice, zip_longest
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

import numpy as np

from distill.core.errors import DistillError, blame
from distill.core.files import refuse_to_replace
from distill.exporting.c.syntax import array, identifier, renamed
from distill.laws import running
from distill.laws.arithmetic import Arithmetic
from distill.laws.controller import Controller, law_of
from distill.laws.fixed_point import INT32_MAX, FixedPoint
from distill.verification.deployed import Code

_VECTORS, _CANDIDATES = 16, 2000
_CLEAR = (
    1000  # times its rounding, that a margin or a lead in score must be, to be sure of its sign
)

_TITLE = "/* The self-test of a controller, exported by distill."
_FILE = (
    _TITLE
    + """ pole_self_test() returns 0 if the header
   gives the library's results on this processor with these compiler flags, and otherwise the number
   of the first vector that differs, from 1. Define POLE_NO_MAIN to call it from your own main. */
#undef POLE_SAFE_ACTION /* the vectors have the default */
#include "$header"

#define POLE_VECTORS $vectors
#define POLE_RESULTS $results

/* Each has the readings, any memory, and for a shield the actions that are proposed. */
static const pole_real pole_given[POLE_VECTORS][$given_size] = $given;
/* The bounds on the results, in the order in which pole_run finds them. */
static const pole_real pole_least[POLE_VECTORS][POLE_RESULTS] = $least;
static const pole_real pole_most[POLE_VECTORS][POLE_RESULTS] = $most;

static void pole_run(const pole_real *x, pole_real *found) {
$run}

int pole_self_test(void);
int pole_self_test(void) {
    int vector, i;
    for (vector = 0; vector < POLE_VECTORS; ++vector) {
        pole_real x[$given_size], found[POLE_RESULTS];
        /* Volatile, so that the processor does the work and not the compiler. */
        const volatile pole_real *given = pole_given[vector];
        for (i = 0; i < $given_size; ++i) x[i] = given[i];
$spoil        pole_run(x, found);
        for (i = 0; i < POLE_RESULTS; ++i)
            if (!(found[i] >= pole_least[vector][i] && found[i] <= pole_most[vector][i]))
                return vector + 1;
    }
    return 0;
}

#ifndef POLE_NO_MAIN
int main(void) { return pole_self_test(); }
#endif
"""
)
_SPOIL = """\
        if (vector == POLE_VECTORS - 1) { /* its first reading is NaN */
            volatile pole_real zero = 0;
            x[0] = zero / zero;
        }
"""
_CHOICE = "    found[0] = (pole_real)pole_act(x);\n    found[1] = (pole_real)pole_status(x);\n"
_CALL = """\
    found[POLE_ACTIONS] = (pole_real)$call;
    found += POLE_ACTIONS + 1;
"""
_RESET = """\
    pole_memory m;
    int j;
    pole_reset(&m, x);
    for (j = 0; j < POLE_MEMORY; ++j) *found++ = m.value[j];
"""
_CALL_WITH_MEMORY = f"""\
    for (j = 0; j < POLE_MEMORY; ++j) m.value[j] = x[POLE_STATES + j];
{_CALL}\
    for (j = 0; j < POLE_MEMORY; ++j) *found++ = m.value[j];
"""


class Vector(NamedTuple):
    given: np.ndarray
    results: np.ndarray
    tolerances: np.ndarray
    path: tuple[Any, ...]  # through the code: its region, what saturates and what the guard does


def check_self_test(header: Path, test: Path) -> None:
    """Fail now if the test could not include the header, or would replace the user's own code."""
    if test.suffix.lower() != ".c" or header.suffix.lower() != ".h":
        raise DistillError("--self-test names a .c file, to go with -o NAME.h.")
    if re.search(r"[\"'\\\x00-\x1f]|\?\?|/\*|//", header.name):
        raise DistillError(f"C cannot include a file called {header.name!r}. Give it another name.")
    with blame(f"Cannot read {test}"):
        if test.is_file() and _TITLE.encode() not in test.read_bytes():
            refuse_to_replace(test, "a self-test")


def to_self_test(controller: Controller, code: Code, box: np.ndarray, header: str) -> str:
    """`box` [2, n + k + m] is where the readings, the memory and the actions usually are."""
    rng, law = np.random.default_rng(0), law_of(controller)
    shares = rng.uniform(-1, 1, (_CANDIDATES, box.shape[1]))
    shares *= 10 ** rng.uniform(-3, 0.3, (_CANDIDATES, 1))
    points = box.mean(0) + shares * np.ptp(box, axis=0) / 2
    m = law.actions.size
    if controller.shield:  # proposals, from next to the law's action to far from it
        far = rng.uniform(-1, 1, (_CANDIDATES, m)) * 10 ** rng.uniform(-3, 0.3, (_CANDIDATES, 1))
        points[:, -m:] = law(points[:, :-m]) + far * np.ptp(box[:, -m:], axis=0)
    if code.integers:
        vectors = _in_integers(code.integers, points, rng)
        number: Any = np.int64
    else:
        vectors = _in_floating_point(controller, code.arithmetic, points)
        number = np.dtype(code.arithmetic.number_type).type
    given, results, tolerances = (
        np.array(column) for column in list(zip(*vectors, strict=True))[:3]
    )
    given = given if controller.shield else given[:, :-m]
    least, most = (results - tolerances).astype(number), (results + tolerances).astype(number)
    text = _FILE.replace("$run", _run(controller, code.integers is not None)).replace(
        "$spoil", "" if code.integers else _SPOIL
    )
    return Template(renamed(text, identifier(Path(header).stem))).substitute(
        header=header,
        vectors=len(vectors),
        results=results.shape[1],
        given_size=given.shape[1],
        given=array(given.astype(number)),
        least=array(least),
        most=array(most),
    )


def _run(controller: Controller, integers: bool) -> str:
    if controller.action.discrete:
        return _CHOICE
    memory = "&m, " if controller.memory else ""
    calls = ["pole_step(&m, x, found)" if memory else "pole_act(x, found)"]
    calls += [f"pole_guard({memory}x, x + POLE_INPUTS, found)"] if controller.shield else []
    each = _CALL_WITH_MEMORY if memory else _CALL
    reset = _RESET if integers else _RESET + "    m.value[POLE_MEMORY] = 0;\n"
    return (reset if memory else "") + "".join(each.replace("$call", call) for call in calls)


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
    n = len(integers.gains)
    counts = (
        integers.readings.joined(integers.known.part(slice(n, None)))
        .joined(integers.actions)
        .of(points)
    )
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
    moved = np.abs(
        np.subtract(
            arithmetic.limits,
            law.actions.limits,
            out=np.zeros((2, m)),
            where=np.isfinite(arithmetic.limits),
        )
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
            own = arithmetic.maps[1].error_within(
                np.append(np.abs(seen), np.abs(step.actions) + off)
            )
            parts.append(
                (step.next_memory, 3 * own + np.abs(law.memory.update[:, -1 - m : -1]) @ off)
            )
    results, tolerances = map(np.concatenate, zip(*parts, strict=True))
    last = outcomes[-1][0]
    at_a_limit, overruled = (
        (plain.actions == law.actions.limits).any(),
        (last.actions == plain.actions).all(),
    )
    return Vector(
        given, results, tolerances, (region, at_a_limit, last.stepped_in.item(), overruled)
    )


def _leads_clearly(scores: np.ndarray, errors: np.ndarray) -> bool:
    best = scores.argmax()
    return bool(np.delete(scores[best] - scores > 2 * (errors[best] + errors), best).all())
