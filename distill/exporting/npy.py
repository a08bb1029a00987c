"""The controller's `matrix` as a float64 array. The format has room for nothing else."""

import io

import numpy as np

from distill.laws.controller import Controller


def to_npy(controller: Controller) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, controller.matrix, allow_pickle=False)
    return buffer.getvalue()
