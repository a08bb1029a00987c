"""A MATLAB file. Vectors are columns, so that `W * x + b` works as it stands."""

import io
from typing import Any

import numpy as np

from distill.exporting.describing import claim_facts, in_words
from distill.laws.controller import ScheduledController, law_of
from distill.verification.stored import Checked


def to_mat(checked: Checked) -> bytes:
    from scipy.io import savemat

    controller, actions, buffer = checked.controller, checked.controller.action, io.BytesIO()
    variables: dict[str, Any] = {
        "W": controller.weights,
        "b": controller.bias,
        "u_min": actions.low,
        "u_max": actions.high,
        "dt": np.nan if controller.dt is None else controller.dt,
        "state_names": np.array(controller.state_names, object),
        "action_names": np.array(controller.action_names, object),
        "action_kind": actions.kind,
        "convention": in_words(controller),
        "safety": controller.safety,
        "claim": "\n".join(f"{key}: {text}" for key, text in claim_facts(checked).items()),
    }
    if isinstance(controller, ScheduledController):  # a region is a page of W and a column of b
        variables |= {"W": controller.weights.transpose(1, 2, 0), "b": controller.bias.T}
        variables |= {"gate": controller.gate, "gate_bias": controller.gate_bias}
    if memory := controller.memory:
        variables |= {"update": memory.update, "start": memory.start}
        variables["memory_names"] = np.array(memory.names, object)
        law = law_of(controller)
        systems = [memory.state_space(law.local(region).matrix) for region in range(law.regions)]
        for name, pages in zip("ABCD", zip(*systems, strict=True), strict=True):
            variables[name] = np.dstack(pages) if law.switches else pages[0]
    if controller.shield:
        variables["shield"] = controller.shield.rows
    savemat(buffer, variables, oned_as="column")
    return buffer.getvalue()
