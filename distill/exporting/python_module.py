"""A Python module that needs numpy alone."""

import textwrap

import numpy as np

from distill.exporting.describing import claim_facts, in_words
from distill.laws.controller import ScheduledController
from distill.verification.stored import Checked

_TEMPLATE = '''\
"""A controller, exported by distill: {convention}."""

import numpy as np

STATE_NAMES = {c.state_names!a}
ACTION_NAMES = {c.action_names!a}
{memory_names}DT = {c.dt!r}
SAFETY = {c.safety!r}
CLAIM = {{{claim}}}
{arrays}{limits}{region}

{function}'''
_ACT = '''\
def act(x):
    """Map a state [n], or states [..., n], to actions."""
    {outputs}
    return {result}
'''
_STEP = '''\
def step(y, memory=None):
    """The actions for readings [..., n], and the memory for the next call. At first give None."""
    y = np.asarray(y, dtype=float)
    if memory is None:
        memory = y @ START[:, :-1].T + START[:, -1]
    x = np.concatenate([y, memory], axis=-1)
    {outputs}
    u = {result}
    return u, np.concatenate([x, u], axis=-1) @ UPDATE[:, :-1].T + UPDATE[:, -1]
'''
_GUARD = '''

def _margins(x, u):
    return np.concatenate([x, u], axis=-1) @ SHIELD[:, :-1].T + SHIELD[:, -1]


def guard({arguments}):
    """{purpose}

    A proposal that passes is applied. Otherwise, if the law's action passes, the action goes from
    that toward the proposal as far as it passes. Otherwise it is the law's.
    """
    {fallback}
    proposed = np.asarray(proposed, dtype=float).reshape(fallback.shape)
    finite = np.isfinite(proposed).all(axis=-1, keepdims=True)
    wanted = np.where(finite, np.clip(proposed, U_MIN, U_MAX), fallback)
    with np.errstate(all="ignore"):
        at_fallback, at_wanted = _margins(x, fallback), _margins(x, wanted)
        at_wanted = np.where(np.isfinite(at_wanted), at_wanted, np.nan)  # it may have overflowed
        shares = np.where(at_wanted >= 0, 1, at_fallback / (at_fallback - at_wanted))
        share = shares.min(axis=-1, keepdims=True)
        between = np.clip(fallback + share * (wanted - fallback), U_MIN, U_MAX)
    partly = (at_fallback >= 0).all(axis=-1, keepdims=True) & (share > 0)
    passes = (at_wanted >= 0).all(axis=-1, keepdims=True)
    u = np.where(passes, wanted, np.where(partly, between, fallback))
    return {result}
'''
_GUARD_PLAIN = {
    "arguments": "x, proposed",
    "purpose": "The actions to apply, for readings [..., n] and proposed actions [..., m].",
    "fallback": "x = np.asarray(x, dtype=float)\n    fallback = act(x)",
    "result": "u",
}
_GUARD_WITH_MEMORY = {
    "arguments": "y, proposed, memory=None",
    "purpose": "In place of `step`: the actions to apply, and the memory for the next call.",
    "fallback": """y = np.asarray(y, dtype=float)
    if memory is None:
        memory = y @ START[:, :-1].T + START[:, -1]
    x, fallback = np.concatenate([y, memory], axis=-1), step(y, memory)[0]""",
    "result": "u, np.concatenate([x, u], axis=-1) @ UPDATE[:, :-1].T + UPDATE[:, -1]",
}
_OUTPUTS = "outputs = np.asarray(x, dtype=float) @ W.T + b"
_REGION = '''

def region(x):
    """The index of the law in force at a state [n], or at states [..., n]."""
    return np.argmax(np.asarray(x, dtype=float) @ GATE.T + GATE_BIAS, axis=-1)
'''
_OUTPUTS_BY_REGION = """k = region(x)
    outputs = (W[k] @ np.asarray(x, dtype=float)[..., None])[..., 0] + b[k]"""


def to_python(checked: Checked) -> str:
    controller, actions = checked.controller, checked.controller.action
    claim = "".join(f"\n    {key!a}: {text!a}," for key, text in claim_facts(checked).items())
    limits = f"U_MIN = np.array({_list(actions.low)})\nU_MAX = np.array({_list(actions.high)})\n"
    choice = f"np.argmax(outputs, axis=-1) + {actions.start}"
    arrays = {"W": controller.weights, "b": controller.bias}
    if isinstance(controller, ScheduledController):
        arrays = {"GATE": controller.gate, "GATE_BIAS": controller.gate_bias} | arrays
    if memory := controller.memory:
        arrays |= {"UPDATE": memory.update, "START": memory.start}
    function = (_STEP if memory else _ACT).format(
        outputs=_OUTPUTS_BY_REGION if "GATE" in arrays else _OUTPUTS,
        result=choice if actions.discrete else "np.clip(outputs, U_MIN, U_MAX)",
    )
    if controller.shield:
        arrays["SHIELD"] = controller.shield.rows
        function += _GUARD.format(**(_GUARD_WITH_MEMORY if memory else _GUARD_PLAIN))
    return _TEMPLATE.format(
        function=function,
        memory_names=f"MEMORY_NAMES = {memory.names!a}\n" if memory else "",
        c=controller,
        claim=claim and claim + "\n",
        convention=in_words(controller),
        arrays="".join(f"{name} = np.array({_list(own)})\n" for name, own in arrays.items()),
        region=_REGION if "GATE" in arrays else "",
        limits="" if actions.discrete else limits,
    )


def _list(values: np.ndarray) -> str:
    if values.ndim > 1:
        return "[\n" + textwrap.indent("".join(f"{_list(row)},\n" for row in values), "    ") + "]"
    return repr(values.tolist()).replace("inf", "np.inf")
