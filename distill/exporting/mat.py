"""A MATLAB file. Vectors are columns, so that `W * x + b` works as it stands."""

import io

import numpy as np

from distill.laws.controller import LinearController
from distill.laws.file import convention


def to_mat(controller: LinearController) -> bytes:
    from scipy.io import savemat

    actions, buffer = controller.action, io.BytesIO()
    variables = {
        "W": controller.weights,
        "b": controller.bias,
        "u_min": actions.low,
        "u_max": actions.high,
        "dt": np.nan if controller.dt is None else controller.dt,
        "state_names": np.array(controller.state_names, object),
        "action_names": np.array(controller.action_names, object),
        "action_kind": actions.kind,
        "convention": convention(actions),
        "safety": controller.safety,
    }
    savemat(buffer, variables, oned_as="column")
    return buffer.getvalue()
