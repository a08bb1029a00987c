"""The controller's `matrix` as a float64 array. The format has room for nothing else."""

import io

import numpy as np

from distill.laws.controller import law_of
from distill.verification.stored import Checked


def to_npy(checked: Checked) -> bytes:
    buffer = io.BytesIO()
    law = law_of(checked.controller)
    np.save(
        buffer, law.whole_matrix if law.memory else checked.controller.matrix, allow_pickle=False
    )
    return buffer.getvalue()
