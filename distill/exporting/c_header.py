"""A C99 header with no includes and no allocation, which also compiles as C++."""

import re
import textwrap
from collections.abc import Iterable

import numpy as np

from distill.exporting.describing import comment
from distill.laws.controller import ScheduledController
from distill.verification.stored import Checked

_TEMPLATE = """\
/* A controller, exported by distill.
{comment} */
#ifndef {NAME}_H
#define {NAME}_H

#define {NAME}_STATES {n}
#define {NAME}_ACTIONS {m}
#define {NAME}_STATE_NAMES {state_names}
#define {NAME}_ACTION_NAMES {action_names}
{dt}{memory_sizes}
typedef {real} {name}_real;

{gate}static const {name}_real {name}_W{regions}[{NAME}_ACTIONS][{columns}] = {weights};
static const {name}_real {name}_b{regions}[{NAME}_ACTIONS] = {bias};

{head}
    int i, j{pick};
    for (i = 0; i < {NAME}_ACTIONS; ++i) {{
        {name}_real sum = {name}_b{k}[i];
        for (j = 0; j < {columns}; ++j) sum += {name}_W{k}[i][j] * x[j];
{use}
    }}
{tail}}}
{memory}{guard}
#endif
"""
_GATE = """\
#define {NAME}_REGIONS {count}
static const {name}_real {name}_gate[{NAME}_REGIONS][{columns}] = {gate};
static const {name}_real {name}_gate_bias[{NAME}_REGIONS] = {gate_bias};

/* Returns the region in force at the state x: the first with the highest score. */
static inline int {name}_region(const {name}_real *x) {{
    {name}_real highest = 0;
    int best = 0, k, j;
    for (k = 0; k < {NAME}_REGIONS; ++k) {{
        {name}_real score = {name}_gate_bias[k];
        for (j = 0; j < {columns}; ++j) score += {name}_gate[k][j] * x[j];
        if (k == 0 || score > highest) {{ highest = score; best = k; }}
    }}
    return best;
}}

"""
_CONTINUOUS = """\
/* Writes the actions for the state x into u, which must not overlap x. */
static inline void {name}_act(const {name}_real *x, {name}_real *u) {{"""
_WITH_MEMORY = """\
/* For the functions below alone: x holds the readings, and then the memory. */
static inline void {name}_law(const {name}_real *x, {name}_real *u) {{"""
_MEMORY_SIZES = """\
#define {NAME}_MEMORY {k}
#define {NAME}_MEMORY_NAMES {names}
#define {NAME}_INPUTS ({NAME}_STATES + {NAME}_MEMORY)
"""
_MEMORY = """
static const {name}_real {name}_update[{NAME}_MEMORY][{NAME}_INPUTS + {NAME}_ACTIONS + 1] =
{update};
static const {name}_real {name}_start[{NAME}_MEMORY][{NAME}_STATES + 1] = {start};

typedef struct {{ {name}_real value[{NAME}_MEMORY]; }} {name}_memory;

/* Call it with the first readings x, and then call {name}_step with the same ones. */
static inline void {name}_reset({name}_memory *m, const {name}_real *x) {{
    int i, j;
    for (i = 0; i < {NAME}_MEMORY; ++i) {{
        {name}_real sum = {name}_start[i][{NAME}_STATES];
        for (j = 0; j < {NAME}_STATES; ++j) sum += {name}_start[i][j] * x[j];
        m->value[i] = sum;
    }}
}}

/* Takes in the readings and the memory x, and the actions u that are applied. */
static inline void {name}_remember({name}_memory *m, const {name}_real *x, const {name}_real *u) {{
    int i, j;
    for (i = 0; i < {NAME}_MEMORY; ++i) {{
        {name}_real sum = {name}_update[i][{NAME}_INPUTS + {NAME}_ACTIONS];
        for (j = 0; j < {NAME}_INPUTS; ++j) sum += {name}_update[i][j] * x[j];
        for (j = 0; j < {NAME}_ACTIONS; ++j) sum += {name}_update[i][{NAME}_INPUTS + j] * u[j];
        m->value[i] = sum;
    }}
}}

/* Call it once in every sample period. It writes the actions for the readings x into u. */
static inline void {name}_step({name}_memory *m, const {name}_real *x, {name}_real *u) {{
{join}
    {name}_law(known, u);
    {name}_remember(m, known, u);
}}
"""
_JOIN = """\
    {name}_real known[{NAME}_INPUTS];
    int j;
    for (j = 0; j < {NAME}_STATES; ++j) known[j] = x[j];
    for (j = 0; j < {NAME}_MEMORY; ++j) known[{NAME}_STATES + j] = m->value[j];"""
_GUARD = """
#define {NAME}_SHIELD_ROWS {count}
static const {name}_real {name}_shield[{NAME}_SHIELD_ROWS][{columns} + {NAME}_ACTIONS + 1] =
{rows};

{head}
    {name}_real fallback[{NAME}_ACTIONS], wanted[{NAME}_ACTIONS], share = 1;
    int i, j, finite = 1, passes = 1, fallback_passes = 1;
    {law}(x, fallback);
    for (j = 0; j < {NAME}_ACTIONS; ++j) {{
        wanted[j] = proposed[j];
        if (!(wanted[j] >= -{largest} && wanted[j] <= {largest})) finite = 0;
    }}
{clip_wanted}    for (i = 0; finite && i < {NAME}_SHIELD_ROWS; ++i) {{
        const {name}_real *row = {name}_shield[i];
        {name}_real at_fallback = row[{columns} + {NAME}_ACTIONS], at_wanted;
        for (j = 0; j < {columns}; ++j) at_fallback += row[j] * x[j];
        at_wanted = at_fallback;
        for (j = 0; j < {NAME}_ACTIONS; ++j) {{
            at_fallback += row[{columns} + j] * fallback[j];
            at_wanted += row[{columns} + j] * wanted[j];
        }}
        if (!(at_wanted >= -{largest} && at_wanted <= {largest})) finite = 0; /* overflow */
        if (!(at_fallback >= 0)) fallback_passes = 0;
        if (!(at_wanted >= 0)) {{
            {name}_real allowed = at_fallback / (at_fallback - at_wanted);
            passes = 0;
            if (!(allowed >= share)) share = allowed > 0 ? allowed : 0;
        }}
    }}
    for (j = 0; j < {NAME}_ACTIONS; ++j) {{
        if (finite && passes) u[j] = wanted[j];
        else if (!(finite && fallback_passes && share > 0)) u[j] = fallback[j];
        else u[j] = fallback[j] + share * (wanted[j] - fallback[j]);
    }}
{clip}    return !(finite && passes);
}}
{with_memory}"""
_GUARD_PLAIN = """\
/* Writes the actions to apply into u, and returns whether it stepped in. A proposal that passes is
   applied. Otherwise, if the law's action passes, the action goes from that toward the proposal as
   far as it passes. Otherwise it is the law's. Do not use -ffast-math, which hides a NaN. */
static inline int {name}_{verb}(
    const {name}_real *x, const {name}_real *proposed, {name}_real *u
) {{"""
_GUARD_WITH_MEMORY = """
/* Call it once in every sample period, in place of {name}_step. Returns whether it stepped in. */
static inline int {name}_guard(
    {name}_memory *m, const {name}_real *x, const {name}_real *proposed, {name}_real *u
) {{
    int stepped_in;
{join}
    stepped_in = {name}_choose(known, proposed, u);
    {name}_remember(m, known, u);
    return stepped_in;
}}
"""
_DISCRETE = """\
/* Returns the action for the state x: the first choice with the highest score. */
static inline int {name}_act(const {name}_real *x) {{
    {name}_real highest = 0;
    int best = 0;"""


def to_c_header(checked: Checked, stem: str, real: str) -> str:
    """Every identifier starts with `stem`, so several controllers fit in one program."""
    name = re.sub(r"[^a-z0-9]+", "_", stem.lower()).strip("_")
    name = name if name[:1].isalpha() else f"controller_{name}".rstrip("_")
    controller, actions = checked.controller, checked.controller.action

    def number(value: float) -> str:
        return f"{np.float32(value)!s}f" if real == "float" else repr(float(value))

    def array(values: np.ndarray) -> str:
        if values.ndim == 1:
            return _braces(map(number, values))
        return "{\n" + textwrap.indent(",\n".join(map(array, values)), "    ") + "\n}"

    def clip(vector: str) -> str:
        return "".join(
            f"    if ({vector}[{i}] {sign} {number(limit)}) {vector}[{i}] = {number(limit)};\n"
            for i, limits in enumerate(actions.limits.T)
            for sign, limit in zip("<>", limits, strict=True)
            if abs(limit) <= largest
        )

    largest = float(np.finfo("float32" if real == "float" else "float64").max)
    words = {"name": name, "NAME": name.upper()}
    words["columns"] = f"{name.upper()}_{'INPUTS' if controller.memory else 'STATES'}"
    gate, sizes, stepping, head = "", "", "", _DISCRETE if actions.discrete else _CONTINUOUS
    if memory := controller.memory:
        names, head = _braces(map(_string, memory.names)), _WITH_MEMORY
        sizes = _MEMORY_SIZES.format(**words, k=len(memory.names), names=names)
        words["join"] = _JOIN.format(**words)
        stepping = _MEMORY.format(**words, update=array(memory.update), start=array(memory.start))
    if isinstance(controller, ScheduledController):
        own = {"gate": array(controller.gate), "gate_bias": array(controller.gate_bias)}
        gate = _GATE.format(**words, count=len(controller.gate), **own)
    if actions.discrete:
        use = "        if (i == 0 || sum > highest) { highest = sum; best = i; }"
        tail = f"    return best + ({actions.start});\n"
    else:
        use, tail = "        u[i] = sum;", clip("u")
    guard = ""
    if controller.shield:
        guard = _GUARD.format(
            **words,
            count=len(controller.shield.rows),
            rows=array(controller.shield.rows),
            head=_GUARD_PLAIN.format(name=name, verb="choose" if memory else "guard"),
            law=f"{name}_{'law' if memory else 'act'}",
            largest=number(largest),
            clip_wanted=clip("wanted"),
            clip=clip("u"),
            with_memory=_GUARD_WITH_MEMORY.format(**words) if memory else "",
        )
    return _TEMPLATE.format(
        **words,
        memory_sizes=sizes,
        memory=stepping,
        guard=guard,
        comment=comment(checked, " *"),
        n=len(controller.state_names),
        m=actions.size,
        state_names=_braces(map(_string, controller.state_names)),
        action_names=_braces(map(_string, controller.action_names)),
        dt=f"#define {name.upper()}_DT {number(controller.dt)} /* seconds */\n"
        if controller.dt
        else "",
        real=real,
        weights=array(controller.weights),
        bias=array(controller.bias),
        gate=gate,
        regions=gate and f"[{name.upper()}_REGIONS]",
        pick=gate and f", k = {name}_region(x)",
        k=gate and "[k]",
        head=head.format(name=name),
        use=use,
        tail=tail,
    )


def _braces(items: Iterable[str]) -> str:
    return "{" + ", ".join(items) + "}"


def _string(text: str) -> str:
    encoded = text.encode("utf-8", "replace")
    return '"' + re.sub(rb"[^\w .-]", lambda m: b"\\%03o" % m[0][0], encoded).decode() + '"'
