"""The controller's `matrix` as a float64 array. The format has room for nothing else."""

import io

import numpy as np

from distill.verification.stored import Checked


def to_npy(checked: Checked) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, checked.controller.matrix, allow_pickle=False)
    return buffer.getvalue()
