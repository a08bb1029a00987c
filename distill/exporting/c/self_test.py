"""A C file that runs a header's functions on vectors from the library, to be run on the board."""

import re
from pathlib import Path
from string import Template

import numpy as np

from distill.core.errors import DistillError, blame
from distill.core.files import refuse_to_replace
from distill.exporting.c.syntax import array, identifier, renamed
from distill.exporting.c.vectors import vectors_for
from distill.laws.controller import Controller
from distill.verification.deployed import Code

_FILE = """\
/* The self-test of a controller, exported by distill. pole_self_test() returns 0 if the header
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
_TITLE = _FILE.partition(".")[0]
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
    vectors, m = vectors_for(controller, code, box), controller.action.size
    given = np.array([each.given if controller.shield else each.given[:-m] for each in vectors])
    results = np.array([each.results for each in vectors])
    tolerances = np.array([each.tolerances for each in vectors])
    number = np.dtype(code.arithmetic.number_type)
    text = _FILE.replace("$run", _run(controller, code.integers is not None))
    text = text.replace("$spoil", "" if code.integers else _SPOIL)
    return Template(renamed(text, identifier(Path(header).stem))).substitute(
        header=header,
        vectors=len(vectors),
        results=results.shape[1],
        given_size=given.shape[1],
        given=array(given.astype(number)),
        least=array((results - tolerances).astype(number)),
        most=array((results + tolerances).astype(number)),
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
