"""A Python module that needs numpy alone."""

import numpy as np

from distill.laws.controller import LinearController
from distill.laws.file import convention

_TEMPLATE = '''\
"""A linear controller, exported by distill: {convention}."""

import numpy as np

STATE_NAMES = {c.state_names!a}
ACTION_NAMES = {c.action_names!a}
DT = {c.dt!r}
SAFETY = {c.safety!r}
W = np.array([
{weights}
])
b = np.array({bias})
{limits}

def act(x):
    """Map a state [n], or states [..., n], to actions."""
    outputs = np.asarray(x, dtype=float) @ W.T + b
    return {result}
'''


def to_python(controller: LinearController) -> str:
    actions = controller.action
    limits = f"U_MIN = np.array({_list(actions.low)})\nU_MAX = np.array({_list(actions.high)})\n"
    choice = f"np.argmax(outputs, axis=-1) + {actions.start}"
    return _TEMPLATE.format(
        c=controller,
        convention=convention(actions),
        weights="\n".join(f"    {_list(row)}," for row in controller.weights),
        bias=_list(controller.bias),
        limits="" if actions.discrete else limits,
        result=choice if actions.discrete else "np.clip(outputs, U_MIN, U_MAX)",
    )


def _list(values: np.ndarray) -> str:
    return repr(values.tolist()).replace("inf", "np.inf")
