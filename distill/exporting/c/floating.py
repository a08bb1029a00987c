"""The tables and functions of a header in float or double."""

import re

import numpy as np

from distill.exporting.c import common
from distill.exporting.c.syntax import array, literal, table
from distill.laws.arithmetic import Arithmetic
from distill.laws.controller import Controller, ScheduledController

_NEEDS_64_BITS = """\
/* Some compilers for small processors have a shorter double, on which the claim does not hold. */
typedef char pole_needs_a_64_bit_double[sizeof(double) >= 8 ? 1 : -1];
"""
_BASICS = """
static inline pole_sum pole_product(pole_real a, pole_real b) { return a * b; }

/* Do not compile with -ffast-math or -ffinite-math-only, which remove this test. */
static inline int pole_finite(const pole_real *values, int count) {
    int j;
    for (j = 0; j < count; ++j)
        if (!(values[j] >= -POLE_LARGEST && values[j] <= POLE_LARGEST)) return 0;
    return 1;
}

/* Returns 0 if all the readings x are finite, and else 1. */
static inline int pole_status(const pole_real *x) { return !pole_finite(x, POLE_STATES); }
"""
_UNLESS_FINITE = (
    "        if (!pole_finite(&score, 1)) return POLE_REGIONS; /* which is a fault */\n"
)
_REGION = """
static inline int pole_region(const pole_real *x) { return pole_best_region(x) % POLE_REGIONS; }
"""
_CHOICE = """
/* Returns the first choice with the highest score, or POLE_SAFE_ACTION if a score is not finite. */
static inline int pole_act(const pole_real *known) {
$pick    pole_real highest = 0;
    int best = 0, i;
    if ($no_region) return POLE_SAFE_ACTION;
    for (i = 0; i < POLE_ACTIONS; ++i) {
        const pole_real score = pole_dot(pole_b$k[i], pole_W$k[i], known, POLE_INPUTS);
        if (!pole_finite(&score, 1)) return POLE_SAFE_ACTION;
        if (i == 0 || score > highest) { highest = score; best = i; }
    }
    return best + ($first_choice);
}
"""
_LAW = """
static inline int pole_fault(pole_real *u) {
    static const pole_real safe[POLE_ACTIONS] = POLE_SAFE_ACTION;
    int i;
    for (i = 0; i < POLE_ACTIONS; ++i) u[i] = safe[i];
    pole_clip(u);
    return 1;
}

/* An input that is not finite leaves no output finite, even at a weight of zero. */
static inline int pole_law(const pole_real *known, pole_real *u) {
$pick    int i;
    if ($no_region) return pole_fault(u);
    for (i = 0; i < POLE_ACTIONS; ++i)
        u[i] = pole_dot(pole_b$k[i], pole_W$k[i], known, POLE_INPUTS);
    if (!pole_finite(u, POLE_ACTIONS)) return pole_fault(u);
    pole_clip(u);
    return 0;
}
"""
_ACT = """
/* Writes the actions for the readings x into u, which must not overlap x, and returns 0. If a
   reading or a result is not finite, it writes POLE_SAFE_ACTION and returns 1. */
static inline int pole_act(const pole_real *x, pole_real *u) { return pole_law(x, u); }
"""
_STEP = """
/* The last value is 1 while it waits for readings that it can start from, and else 0. */
typedef struct { pole_real value[POLE_MEMORY + 1]; } pole_memory;

/* Call it with the first readings x, and then call pole_step with the same ones. If they are not
   finite it returns 1, and the memory starts from the first ones that are. */
static inline int pole_reset(pole_memory *m, const pole_real *x) {
    int i, fault;
    for (i = 0; i < POLE_MEMORY; ++i)
        m->value[i] = pole_dot(pole_start[i][POLE_STATES], pole_start[i], x, POLE_STATES);
    fault = !pole_finite(m->value, POLE_MEMORY);
    for (i = 0; fault && i < POLE_MEMORY; ++i) m->value[i] = 0;
    m->value[POLE_MEMORY] = (pole_real)fault;
    return fault;
}

static inline int pole_join(pole_memory *m, const pole_real *x, pole_real *known) {
    int j;
    if (m->value[POLE_MEMORY] > 0 && pole_reset(m, x)) return 1;
    for (j = 0; j < POLE_STATES; ++j) known[j] = x[j];
    for (j = 0; j < POLE_MEMORY; ++j) known[POLE_STATES + j] = m->value[j];
    return 0;
}

static inline int pole_remember(pole_memory *m, const pole_real *known, pole_real *u) {
    pole_real next[POLE_MEMORY];
    int i;
    for (i = 0; i < POLE_MEMORY; ++i) {
        const pole_real *row = pole_update[i];
        next[i] = pole_dot(row[POLE_INPUTS + POLE_ACTIONS], row, known, POLE_INPUTS);
        next[i] = pole_dot(next[i], row + POLE_INPUTS, u, POLE_ACTIONS);
    }
    if (!pole_finite(next, POLE_MEMORY)) return pole_fault(u);
    for (i = 0; i < POLE_MEMORY; ++i) m->value[i] = next[i];
    return 0;
}

/* Call it once in every sample period. It writes the actions for the readings x into u, and
   returns 0. If a reading or a result is not finite, it writes POLE_SAFE_ACTION, leaves the memory
   as it was, and returns 1. */
static inline int pole_step(pole_memory *m, const pole_real *x, pole_real *u) {
    pole_real known[POLE_INPUTS];
    if (pole_join(m, x, known)) return pole_fault(u);
    return pole_law(known, u) || pole_remember(m, known, u);
}
"""
_CHOOSE = """
static inline int pole_choose(
    const pole_real *known, const pole_real *fallback, const pole_real *proposed, pole_real *u
) {
    pole_real wanted[POLE_ACTIONS], share = 1;
    int i, j, finite = pole_finite(proposed, POLE_ACTIONS), passes = 1, fallback_passes = 1;
    for (j = 0; j < POLE_ACTIONS; ++j) wanted[j] = proposed[j];
    pole_clip(wanted);
    for (i = 0; finite && i < POLE_SHIELD_ROWS; ++i) {
        const pole_real *row = pole_shield[i];
        const pole_sum part = pole_dot(row[POLE_INPUTS + POLE_ACTIONS], row, known, POLE_INPUTS);
        const pole_sum at_fallback = pole_margin(part, i, fallback);
        const pole_sum at_wanted = pole_margin(part, i, wanted);
        const pole_sum drop = at_fallback - at_wanted;
        finite = pole_finite(&drop, 1); /* a sum that overflowed may have the wrong sign */
        if (at_fallback < 0) fallback_passes = 0;
        if (at_wanted < 0) passes = 0;
        if (at_wanted < 0 && fallback_passes && at_fallback / drop < share)
            share = at_fallback / drop;
    }
    for (j = 0; j < POLE_ACTIONS; ++j) {
        if (finite && passes) u[j] = wanted[j];
        else if (!(finite && fallback_passes && share >= POLE_SMALLEST)) u[j] = fallback[j];
        else u[j] = fallback[j] + share * (wanted[j] - fallback[j]);
    }
    pole_clip(u);
    return !(finite && passes);
}
"""
_GUARD = """ Where pole_act would return 1, so does this,
   with POLE_SAFE_ACTION. */
static inline int pole_guard(const pole_real *x, const pole_real *proposed, pole_real *u) {
    pole_real fallback[POLE_ACTIONS];
    if (pole_law(x, fallback)) return pole_fault(u);
    return pole_choose(x, fallback, proposed, u);
}
"""
_GUARD_WITH_MEMORY = """ Call it in place of pole_step. Where that
   would return 1, so does this, with POLE_SAFE_ACTION and the memory as it was. */
static inline int pole_guard(
    pole_memory *m, const pole_real *x, const pole_real *proposed, pole_real *u
) {
    pole_real known[POLE_INPUTS], fallback[POLE_ACTIONS];
    int stepped_in;
    if (pole_join(m, x, known) || pole_law(known, fallback)) return pole_fault(u);
    stepped_in = pole_choose(known, fallback, proposed, u);
    return pole_remember(m, known, u) || stepped_in;
}
"""


def definitions(controller: Controller, arithmetic: Arithmetic) -> str:
    number, actions = np.dtype(arithmetic.number_type), controller.action
    limits, real = arithmetic.limits.astype(number), "float" if number == "float32" else "double"
    safe = str(actions.start) if actions.discrete else array(np.clip(number.type(0), *limits))
    text = f"#ifndef POLE_SAFE_ACTION\n#define POLE_SAFE_ACTION {safe}\n#endif\n"
    text += f"#define POLE_LARGEST {literal(np.finfo(number).max)}\n"
    if controller.shield:
        text += f"#define POLE_SMALLEST {literal(np.finfo(number).tiny)}\n"
    text += f"\ntypedef {real} pole_real;\ntypedef {real} pole_sum;\n"
    if real == "double" and controller.safety in ("proved", "sampled"):
        text += _NEEDS_64_BITS

    tables = {"W": controller.weights, "b": controller.bias}
    if isinstance(controller, ScheduledController):
        tables |= {"gate": controller.gate, "gate_bias": controller.gate_bias}
    if controller.memory:
        tables |= {"update": controller.memory.update, "start": controller.memory.start}
    if controller.shield:
        tables["shield"] = controller.shield.rows
    text += "\n" + "".join(table("pole_real", k, v.astype(number)) for k, v in tables.items())

    text += _BASICS + common.DOT
    choice, law = (
        code.replace("$no_region", "k == POLE_REGIONS")
        if "gate" in tables
        else re.sub(r".*\$no_region.*\n", "", code)
        for code in (_CHOICE, _LAW)
    )
    if "gate" in tables:
        text += common.BEST_REGION.replace("$unless_finite", _UNLESS_FINITE)
        text += "" if controller.memory else common.ABOUT_REGION + _REGION
    if actions.discrete:
        return text + choice
    text += _clip(limits) + law + (_STEP if controller.memory else _ACT)
    if "gate" in tables and controller.memory:
        text += common.ABOUT_REGION + common.REGION_WITH_MEMORY
    if controller.shield:
        text += common.MARGIN + _CHOOSE + common.ABOUT_GUARD
        text += _GUARD_WITH_MEMORY if controller.memory else _GUARD
    return text


def _clip(limits: np.ndarray) -> str:
    tests = "".join(
        f"    if (u[{i}] {sign} {literal(limit)}) u[{i}] = {literal(limit)};\n"
        for i, both in enumerate(limits.T)
        for sign, limit in zip("<>", both, strict=True)
        if np.isfinite(limit)
    )
    return "\nstatic inline void pole_clip(pole_real *u) {\n" + (tests or "    (void)u;\n") + "}\n"
