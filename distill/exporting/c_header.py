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
{dt}
typedef {real} {name}_real;

{gate}static const {name}_real {name}_W{regions}[{NAME}_ACTIONS][{NAME}_STATES] = {weights};
static const {name}_real {name}_b{regions}[{NAME}_ACTIONS] = {bias};

{head}
    int i, j{pick};
    for (i = 0; i < {NAME}_ACTIONS; ++i) {{
        {name}_real sum = {name}_b{k}[i];
        for (j = 0; j < {NAME}_STATES; ++j) sum += {name}_W{k}[i][j] * x[j];
{use}
    }}
{tail}}}

#endif
"""
_GATE = """\
#define {NAME}_REGIONS {count}
static const {name}_real {name}_gate[{NAME}_REGIONS][{NAME}_STATES] = {gate};
static const {name}_real {name}_gate_bias[{NAME}_REGIONS] = {gate_bias};

/* Returns the region in force at the state x: the first with the highest score. */
static inline int {name}_region(const {name}_real *x) {{
    {name}_real highest = 0;
    int best = 0, k, j;
    for (k = 0; k < {NAME}_REGIONS; ++k) {{
        {name}_real score = {name}_gate_bias[k];
        for (j = 0; j < {NAME}_STATES; ++j) score += {name}_gate[k][j] * x[j];
        if (k == 0 || score > highest) {{ highest = score; best = k; }}
    }}
    return best;
}}

"""
_CONTINUOUS = """\
/* Writes the actions for the state x into u, which must not overlap x. */
static inline void {name}_act(const {name}_real *x, {name}_real *u) {{"""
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

    gate = ""
    if isinstance(controller, ScheduledController):
        own = {"gate": array(controller.gate), "gate_bias": array(controller.gate_bias)}
        gate = _GATE.format(name=name, NAME=name.upper(), count=len(controller.gate), **own)
    if actions.discrete:
        use = "        if (i == 0 || sum > highest) { highest = sum; best = i; }"
        tail = f"    return best + ({actions.start});\n"
    else:
        use, tail = "        u[i] = sum;", ""
        for i, limits in enumerate(zip(actions.low, actions.high, strict=True)):
            for sign, limit in zip("<>", limits, strict=True):
                if abs(limit) <= np.finfo("float32" if real == "float" else "float64").max:
                    tail += f"    if (u[{i}] {sign} {number(limit)}) u[{i}] = {number(limit)};\n"
    return _TEMPLATE.format(
        name=name,
        NAME=name.upper(),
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
        head=(_DISCRETE if actions.discrete else _CONTINUOUS).format(name=name),
        use=use,
        tail=tail,
    )


def _braces(items: Iterable[str]) -> str:
    return "{" + ", ".join(items) + "}"


def _string(text: str) -> str:
    encoded = text.encode("utf-8", "replace")
    return '"' + re.sub(rb"[^\w .-]", lambda m: b"\\%03o" % m[0][0], encoded).decode() + '"'
