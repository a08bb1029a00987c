"""A Python module that needs numpy alone."""

import textwrap

import numpy as np

from distill.exporting.describing import claim_facts, in_words
from distill.laws.controller import ScheduledController
from distill.verification.stored import Checked

_TEMPLATE = '''\
"""A controller, exported by distill: {convention}.

Where a reading or a result is not finite, the action is SAFE_ACTION, and any memory stays as it
was. With return_status=True, each function gives a last result that is true there.
"""

import numpy as np

STATE_NAMES = {c.state_names!a}
ACTION_NAMES = {c.action_names!a}
{memory_names}DT = {c.dt!r}
SAFETY = {c.safety!r}
CLAIM = {{{claim}}}
{arrays}

def _finite(values):
    return np.isfinite(values).all(axis=-1, keepdims=True)
{region}

@np.errstate(all="ignore")
def _law(x):
    """The actions, and where [..., 1] there is no fault."""
    {outputs}
    good = _finite(x) & _finite(outputs)
    return {result}, good
{functions}'''
_ACT = '''

def act(x, return_status=False):
    """Map a state [n], or states [..., n], to actions."""
    u, good = _law(np.asarray(x, dtype=float))
    return (u, ~good[..., 0]) if return_status else u
'''
_STEP = '''

@np.errstate(all="ignore")
def _step(y, memory, choose, return_status):
    """A memory that has yet to start is None, or NaN in those rows of a batch."""
    y = np.asarray(y, dtype=float)
    first = y @ START[:, :-1].T + START[:, -1]
    memory = np.full(first.shape, np.nan) if memory is None else memory
    x = np.concatenate([y, np.where(_finite(memory), memory, first)], axis=-1)
    u, good = _law(x)
    u = choose(x, u)
    following = np.concatenate([x, u], axis=-1) @ UPDATE[:, :-1].T + UPDATE[:, -1]
    good &= _finite(following)
    u = np.where(good, u, np.clip(SAFE_ACTION, U_MIN, U_MAX))
    memory = np.where(good, following, memory)
    memory = None if np.isnan(memory).all() else memory
    return (u, memory, ~good[..., 0]) if return_status else (u, memory)


def step(y, memory=None, return_status=False):
    """The actions for readings [..., n], and the memory for the next call. At first give None."""
    return _step(y, memory, lambda x, u: u, return_status)
'''
_CHOOSE = '''

def _margins(x, u):
    return np.concatenate([x, u], axis=-1) @ SHIELD[:, :-1].T + SHIELD[:, -1]


@np.errstate(all="ignore")
def _choose(x, fallback, proposed):
    """A proposal that passes is applied. Otherwise, if the law's action passes, the action goes
    from that toward the proposal as far as it passes. Otherwise it is the law's."""
    proposed = np.asarray(proposed, dtype=float).reshape(fallback.shape)
    wanted = np.clip(proposed, U_MIN, U_MAX)
    at_fallback, at_wanted = _margins(x, fallback), _margins(x, wanted)
    drop = at_fallback - at_wanted
    finite = _finite(proposed) & _finite(drop)  # a sum that overflowed may have the wrong sign
    share = np.where(at_wanted >= 0, 1, at_fallback / drop).min(axis=-1, keepdims=True)
    between = np.clip(fallback + share * (wanted - fallback), U_MIN, U_MAX)
    partly = (at_fallback >= 0).all(axis=-1, keepdims=True) & (share >= np.finfo(float).tiny)
    passes = (at_wanted >= 0).all(axis=-1, keepdims=True)
    return np.where(finite & passes, wanted, np.where(finite & partly, between, fallback))
'''
_GUARD = '''

def guard(x, proposed, return_status=False):
    """The actions to apply, for readings [..., n] and proposed actions [..., m]."""
    x = np.asarray(x, dtype=float)
    fallback, good = _law(x)
    u = np.where(good, _choose(x, fallback, proposed), fallback)
    return (u, ~good[..., 0]) if return_status else u
'''
_GUARD_WITH_MEMORY = '''

def guard(y, proposed, memory=None, return_status=False):
    """In place of `step`: the actions to apply, and the memory for the next call."""
    return _step(y, memory, lambda x, u: _choose(x, u, proposed), return_status)
'''
_OUTPUTS = "outputs = x @ W.T + b"
_REGION = '''

def region(x):
    """The index of the law in force at a state [n], or at states [..., n]."""
    return np.argmax(np.asarray(x, dtype=float) @ GATE.T + GATE_BIAS, axis=-1)
'''
_OUTPUTS_BY_REGION = """k = region(x)
    outputs = (W[k] @ x[..., None])[..., 0] + b[k]
    outputs = np.where(_finite(x @ GATE.T + GATE_BIAS), outputs, np.nan)"""
_CLIPPED = "np.clip(np.where(good, outputs, SAFE_ACTION), U_MIN, U_MAX)"
_CHOICE = "np.where(good[..., 0], np.argmax(outputs, axis=-1) + {start}, SAFE_ACTION)[()]"


def to_python(checked: Checked) -> str:
    controller, actions = checked.controller, checked.controller.action
    claim = "".join(f"\n    {key!a}: {text!a}," for key, text in claim_facts(checked).items())
    arrays = {"W": controller.weights, "b": controller.bias}
    if isinstance(controller, ScheduledController):
        arrays = {"GATE": controller.gate, "GATE_BIAS": controller.gate_bias} | arrays
    if memory := controller.memory:
        arrays |= {"UPDATE": memory.update, "START": memory.start}
    functions = _STEP if memory else _ACT
    if controller.shield:
        arrays["SHIELD"] = controller.shield.rows
        functions += _CHOOSE + (_GUARD_WITH_MEMORY if memory else _GUARD)
    if not actions.discrete:
        arrays |= {"U_MIN": actions.low, "U_MAX": actions.high}
    arrays["SAFE_ACTION"] = actions.safe
    return _TEMPLATE.format(
        functions=functions,
        memory_names=f"MEMORY_NAMES = {memory.names!a}\n" if memory else "",
        c=controller,
        claim=claim and claim + "\n",
        convention=in_words(controller),
        arrays="".join(f"{name} = np.array({_list(each)})\n" for name, each in arrays.items()),
        region=_REGION if "GATE" in arrays else "",
        outputs=_OUTPUTS_BY_REGION if "GATE" in arrays else _OUTPUTS,
        result=_CHOICE.format(start=actions.start) if actions.discrete else _CLIPPED,
    )


def _list(values: np.ndarray) -> str:
    if values.ndim > 1:
        return "[\n" + textwrap.indent("".join(f"{_list(row)},\n" for row in values), "    ") + "]"
    return repr(values.tolist()).replace("inf", "np.inf")
