"""A C99 header with no allocation and no library call, which also compiles as C++."""

from string import Template

import numpy as np

from distill.exporting.c import floating, integer
from distill.exporting.c.syntax import braces, identifier, literal, renamed, string
from distill.exporting.describing import comment
from distill.laws.controller import law_of
from distill.verification.deployed import Code
from distill.verification.stored import Checked

_HEADER = """\
/* A controller, exported by distill.
$comment */
#ifndef POLE_H
#define POLE_H

#define POLE_STATES $states
#define POLE_ACTIONS $actions
#define POLE_STATE_NAMES $state_names
#define POLE_ACTION_NAMES $action_names
"""
_DT = "#define POLE_DT $dt /* seconds */\n"
_NO_MEMORY = "#define POLE_INPUTS POLE_STATES\n"
_MEMORY = """\
#define POLE_MEMORY $memory
#define POLE_MEMORY_NAMES $memory_names
#define POLE_INPUTS (POLE_STATES + POLE_MEMORY)
"""
_REGIONS = "#define POLE_REGIONS $regions\n"
_PICK = "    const int k = pole_best_region(known);\n"
_SHIELD = "#define POLE_SHIELD_ROWS $shield_rows\n"


def to_c_header(checked: Checked, code: Code, stem: str) -> str:
    """Every identifier starts with `stem`, so several controllers fit in one program."""
    controller, law = checked.controller, law_of(checked.controller)
    sections = [
        (_HEADER, True),
        (_DT, controller.dt),
        (_MEMORY if law.memory else _NO_MEMORY, True),
        (_REGIONS, law.switches),
        (_SHIELD, controller.shield),
    ]
    text = "".join(section for section, wanted in sections if wanted)
    if code.integers:
        text += integer.definitions(code.integers)
        more = integer.facts(controller, code.integers)
    else:
        text += floating.definitions(controller, code.arithmetic)
        more = {}
    number = np.float32 if code.arithmetic.number_type == "float32" else np.float64
    text = text.replace("$pick", _PICK if law.switches else "") + "\n#endif\n"
    return Template(renamed(text, identifier(stem))).substitute(
        comment=comment(checked, " *", more),
        states=len(controller.state_names),
        actions=law.actions.size,
        state_names=braces(map(string, controller.state_names)),
        action_names=braces(map(string, controller.action_names)),
        dt=literal(number(controller.dt or 0)),
        memory=len(law.memory_names),
        memory_names=braces(map(string, law.memory_names)),
        regions=law.regions,
        shield_rows=len(controller.shield.rows) if controller.shield else 0,
        k="[k]" if law.switches else "",
        first_choice=law.actions.start,
    )
