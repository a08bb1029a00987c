"""The controller's `matrix` as a float64 array. The format has room for one array alone.

With a memory or a shield it is the law's `whole_matrix`. A row of NaN then leads any shield's rows.
"""

import io

import numpy as np

from distill.laws.controller import law_of
from distill.verification.stored import Checked


def to_npy(checked: Checked) -> bytes:
    buffer, controller = io.BytesIO(), checked.controller
    array = (
        law_of(controller).whole_matrix
        if controller.memory or controller.shield
        else controller.matrix
    )
    if controller.shield:
        array = np.vstack([array, np.full(array.shape[1], np.nan), controller.shield.rows])
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()
