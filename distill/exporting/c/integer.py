"""The tables and functions of a header in 32-bit integers, as `FixedPoint` runs them."""

import numpy as np

from distill.exporting.c import common
from distill.exporting.c.syntax import array, table
from distill.exporting.describing import quoted
from distill.laws.controller import Controller
from distill.laws.fixed_point import FULL_SCALE, SHARE_BITS, FixedPoint

_TYPES = f"""\
#define POLE_FULL_SCALE INT32_C({FULL_SCALE})
#define POLE_SHARE_BITS {SHARE_BITS}

#include <stdint.h>

typedef int32_t pole_real;
typedef int64_t pole_sum; /* no sum can overflow, whatever the inputs are */
/* C leaves it to the compiler how negative numbers shift right, and how large ones turn signed. */
typedef char pole_needs_twos_complement[
    (-3 >> 1) == -2 && ((pole_sum)-3 >> 1) == -2 && (pole_sum)UINT64_MAX == -1 ? 1 : -1];

"""
_BASICS = """
#if (defined(__thumb__) && !defined(__thumb2__)) || defined(POLE_NO_LONG_MULTIPLY)
/* A Cortex-M0 has no 64-bit product, so this takes it in halves. It has too few registers for
   that to gain by being inline. */
#ifdef __GNUC__
__attribute__((noinline))
#endif
static pole_sum pole_product(pole_real a, pole_real b) {
    const int32_t a_high = a >> 16, a_low = a & 0xffff, b_high = b >> 16, b_low = b & 0xffff;
    const uint32_t low = (uint32_t)a_low * (uint32_t)b_low;
    const int32_t lower = a_high * b_low + (int32_t)(low >> 16);
    const int32_t upper = a_low * b_high + (lower & 0xffff);
    const int32_t high = a_high * b_high + (lower >> 16) + (upper >> 16);
    return (pole_sum)((uint64_t)(uint32_t)high << 32 | (uint32_t)((uint32_t)a * (uint32_t)b));
}
#else
static inline pole_sum pole_product(pole_real a, pole_real b) { return (pole_sum)a * b; }
#endif

static inline pole_real pole_saturate(pole_sum value, pole_real low, pole_real high) {
    return value < low ? low : value > high ? high : (pole_real)value;
}

/* Saturates the readings x, and brings each to about full scale. Returns whether any saturated. */
static inline int pole_read(const pole_real *x, pole_real *known) {
    int j, status = 0;
    for (j = 0; j < POLE_STATES; ++j) {
        const pole_real most = pole_x_limit[j];
        const pole_real count = x[j] < -most ? -most : x[j] > most ? most : x[j];
        status |= count != x[j];
        known[j] = count * pole_x_gain[j];
    }
    return status;
}

/* Returns 0 if all the readings x are within POLE_X_LIMIT, and else 1. */
static inline int pole_status(const pole_real *x) {
    pole_real known[POLE_STATES];
    return pole_read(x, known);
}
"""
_REGION = """
static inline int pole_region(const pole_real *x) {
    pole_real known[POLE_INPUTS];
    pole_read(x, known);
    return pole_best_region(known);
}
"""
_CHOICE = """
static inline int pole_law(const pole_real *known) {
$pick    pole_sum highest = 0;
    int best = 0, i;
    for (i = 0; i < POLE_ACTIONS; ++i) {
        const pole_sum score = pole_dot(pole_b$k[i], pole_W$k[i], known, POLE_INPUTS);
        if (i == 0 || score > highest) { highest = score; best = i; }
    }
    return best + ($first_choice);
}

/* Returns the action for the readings x: the first choice with the highest score. */
static inline int pole_act(const pole_real *x) {
    pole_real known[POLE_INPUTS];
    pole_read(x, known);
    return pole_law(known);
}
"""
_LAW = """
static inline void pole_law(const pole_real *known, pole_real *u) {
$pick    int i;
    for (i = 0; i < POLE_ACTIONS; ++i) {
        const pole_sum sum = pole_dot(pole_b$k[i], pole_W$k[i], known, POLE_INPUTS);
        u[i] = pole_saturate(sum >> POLE_W_SHIFT, pole_u_min[i], pole_u_max[i]);
    }
}
"""
_ACT = """
/* Writes the actions for the readings x into u. Returns 1 if a reading saturated, and else 0. */
static inline int pole_act(const pole_real *x, pole_real *u) {
    pole_real known[POLE_INPUTS];
    const int status = pole_read(x, known);
    pole_law(known, u);
    return status;
}
"""
_STEP = """
typedef struct { pole_real value[POLE_MEMORY]; } pole_memory;

/* Call it with the first readings x, and then call pole_step with the same ones. */
static inline int pole_reset(pole_memory *m, const pole_real *x) {
    pole_real known[POLE_STATES];
    const int status = pole_read(x, known);
    int i;
    for (i = 0; i < POLE_MEMORY; ++i) {
        const pole_sum sum = pole_dot(pole_start_bias[i], pole_start[i], known, POLE_STATES);
        m->value[i] = pole_saturate(sum >> POLE_START_SHIFT, -POLE_FULL_SCALE, POLE_FULL_SCALE);
    }
    return status;
}

static inline int pole_join(const pole_memory *m, const pole_real *x, pole_real *known) {
    int j;
    for (j = 0; j < POLE_MEMORY; ++j)
        known[POLE_STATES + j] = pole_saturate(m->value[j], -POLE_FULL_SCALE, POLE_FULL_SCALE);
    return pole_read(x, known);
}

static inline void pole_remember(pole_memory *m, const pole_real *known, const pole_real *u) {
    int i;
    for (i = 0; i < POLE_MEMORY; ++i) {
        pole_sum sum = pole_dot(pole_update_bias[i], pole_update[i], known, POLE_INPUTS);
        sum = pole_dot(sum, pole_update[i] + POLE_INPUTS, u, POLE_ACTIONS);
        m->value[i] = pole_saturate(sum >> POLE_UPDATE_SHIFT, -POLE_FULL_SCALE, POLE_FULL_SCALE);
    }
}

/* Call it once in every sample period. It writes the actions for the readings x into u. Returns 1
   if a reading saturated, and else 0. */
static inline int pole_step(pole_memory *m, const pole_real *x, pole_real *u) {
    pole_real known[POLE_INPUTS];
    const int status = pole_join(m, x, known);
    pole_law(known, u);
    pole_remember(m, known, u);
    return status;
}
"""
_CHOOSE = """
/* part / whole, for 0 <= part < whole, by long division. It is rounded down. */
static inline pole_real pole_share(pole_sum part, pole_sum whole) {
    pole_real share = 0;
    int bit;
    for (bit = 0; bit < POLE_SHARE_BITS; ++bit) {
        part += part;
        share += share;
        if (part >= whole) { part -= whole; ++share; }
    }
    return share;
}

static inline int pole_choose(
    const pole_real *known, const pole_real *fallback, const pole_real *proposed, pole_real *u
) {
    pole_real wanted[POLE_ACTIONS], share = (pole_real)1 << POLE_SHARE_BITS;
    int i, j, passes = 1, fallback_passes = 1;
    for (j = 0; j < POLE_ACTIONS; ++j)
        wanted[j] = pole_saturate(proposed[j], pole_u_min[j], pole_u_max[j]);
    for (i = 0; i < POLE_SHIELD_ROWS; ++i) {
        const pole_sum part = pole_dot(pole_shield_bias[i], pole_shield[i], known, POLE_INPUTS);
        const pole_sum at_fallback = pole_margin(part, i, fallback);
        const pole_sum at_wanted = pole_margin(part, i, wanted);
        if (at_fallback < 0) fallback_passes = 0;
        if (at_wanted < 0) passes = 0;
        if (at_wanted < 0 && fallback_passes) {
            const pole_real allowed = pole_share(at_fallback, at_fallback - at_wanted);
            if (allowed < share) share = allowed;
        }
    }
    if (!passes && !fallback_passes) share = 0;
    for (j = 0; j < POLE_ACTIONS; ++j) {
        const pole_sum move = pole_product(share, wanted[j]) - pole_product(share, fallback[j]);
        const pole_sum half = (pole_sum)1 << (POLE_SHARE_BITS - 1);
        u[j] = (pole_real)(fallback[j] + ((move + half) >> POLE_SHARE_BITS));
    }
    return !passes;
}
"""
_GUARD = """ Nothing passes while a reading saturates. */
static inline int pole_guard(const pole_real *x, const pole_real *proposed, pole_real *u) {
    pole_real known[POLE_INPUTS], fallback[POLE_ACTIONS];
    const int saturated = pole_read(x, known);
    pole_law(known, fallback);
    return pole_choose(known, fallback, saturated ? fallback : proposed, u) || saturated;
}
"""
_GUARD_WITH_MEMORY = """ Nothing passes while a reading saturates.
   Call it in place of pole_step. */
static inline int pole_guard(
    pole_memory *m, const pole_real *x, const pole_real *proposed, pole_real *u
) {
    pole_real known[POLE_INPUTS], fallback[POLE_ACTIONS];
    const int saturated = pole_join(m, x, known);
    int stepped_in;
    pole_law(known, fallback);
    stepped_in = pole_choose(known, fallback, saturated ? fallback : proposed, u) || saturated;
    pole_remember(m, known, u);
    return stepped_in;
}
"""


def definitions(integers: FixedPoint) -> str:
    law, n, m = integers.law, len(integers.gains), integers.law.actions.size
    text = (
        "/* A value is its count times its scale. Readings saturate at their limit, in counts. */\n"
    )
    text += f"#define POLE_X_SCALE {array(integers.readings.scales)}\n"
    text += f"#define POLE_X_LIMIT {array(integers.readings.limits)}\n"
    if not law.actions.discrete:
        text += f"#define POLE_U_SCALE {array(integers.actions.scales)}\n"
        text += f"#define POLE_W_SHIFT {integers.outputs.shift}\n"
    if integers.update and integers.start:
        text += f"#define POLE_MEMORY_SCALE {array(integers.known.scales[n:])}\n"
        text += f"#define POLE_UPDATE_SHIFT {integers.update.shift}\n"
        text += f"#define POLE_START_SHIFT {integers.start.shift}\n"

    text += _TYPES + "static const pole_real pole_x_limit[POLE_STATES] = POLE_X_LIMIT;\n"
    text += table("pole_real", "x_gain", integers.gains)
    if not law.actions.discrete:
        text += table("pole_real", "u_min", integers.limits[0])
        text += table("pole_real", "u_max", integers.limits[1])
    by_region = (law.regions, m) if law.switches else (m,)
    text += table("pole_real", "W", integers.outputs.weights.reshape(*by_region, -1))
    text += table("pole_sum", "b", integers.outputs.bias.reshape(by_region))
    for name in ("gate", "update", "start", "shield"):
        if part := getattr(integers, name):
            text += table("pole_real", name, part.weights)
            text += table("pole_sum", f"{name}_bias", part.bias)

    text += _BASICS + common.DOT
    if law.switches:
        text += common.BEST_REGION.replace("$unless_finite", "") + (
            "" if law.memory else common.ABOUT_REGION + _REGION
        )
    if law.actions.discrete:
        return text + _CHOICE
    text += _LAW + (_STEP if law.memory else _ACT)
    if law.switches and law.memory:
        text += common.ABOUT_REGION + common.REGION_WITH_MEMORY
    if integers.shield:
        text += common.MARGIN + _CHOOSE + common.ABOUT_GUARD
        text += _GUARD_WITH_MEMORY if law.memory else _GUARD
    return text


def facts(controller: Controller, integers: FixedPoint) -> dict[str, str]:
    """Where it saturates, and the most that rounding can move an action short of that."""
    law, ranges = integers.law, integers.known.scales * integers.known.limits
    named = zip(controller.state_names + law.memory_names, ranges, strict=True)
    found = {"saturation": " and ".join(f"{quoted(name)} at {at:.6g}" for name, at in named)}
    if not law.actions.discrete:
        reach = integers.actions.scales * FULL_SCALE  # a proposal may go further than the law does
        short = (reach < np.abs(law.actions.limits).max(0)) & (integers.shield is not None)
        for name, at in zip(np.array(controller.action_names)[short], reach[short], strict=True):
            found["saturation"] += f" and a proposed {quoted(name)} at {at:.6g}"
        errors = integers.outputs.error @ np.append(ranges, 1)
        moved = zip(controller.action_names, errors.reshape(law.regions, -1).max(0), strict=True)
        # A tenth more, so that two digits are never below it.
        found["rounding"] = " and ".join(f"{quoted(k)} within {1.1 * by:.2g}" for k, by in moved)
    return found
