"""Tables of operations: the arithmetic that laws, plants and requirements are written over.

Each of those is described once, and runs with whichever table it is given: arrays, tensors,
intervals, affine forms, dual numbers, or lines of kernel code. A table holds the operations that
its uses need.

On scalars: `const`, `add`, `mul`, `inv` (1 / x), `pow`, `min`, `max`, `atan2` and those in `UNARY`;
for rollouts also `if_ge(a, b, then, otherwise)`, and `lesser` and `greater`, which are `min` and
`max` for where NaN is dealt with elsewhere.

On vectors:

    entries(v)                 the scalars of v
    join(v, w)                 v followed by w
    part(v, first, end)        the entries from `first` up to `end`
    scale(k, v)                k v, for a scalar k
    shift(v, k, w)             v + k w, for k above zero
    affine(W, b, v, extra)     W v + b, and for each (rows, values) of `extra`, values on those rows
    clip(v, low, high)
    round(v, steps, shares)    each entry to a multiple of its step, unless that is zero. Tables
                               for slopes and enclosures give v + shares · steps / 2 in its place,
                               which is the same for some shares within ±1.
    switch(v, count)           v holds `count` blocks, each led by a score: the rest of the first
                               block whose score is the highest
    room(v, low, high, unit)   the least of (v − low) / unit and (high − v) / unit

A table that has `rounded affine(map, v)` follows the rounding of a law's code, from its
`RoundedMap`. The others take the law in real numbers.

`repeat(count, body, carried)` applies `body(*carried)` to its own results, which are a tuple of
scalars and vectors. Kernel code makes a loop of it.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

Operations = Mapping[str, Callable[..., Any]]
Extra = Sequence[tuple[Any, Any]]  # one row with a scalar, or an array of rows with a vector
Array = Any  # a numpy array or a torch tensor
UNARY = (
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
    *("exp", "log", "sqrt", "abs", "sign"),
)


def like(vector: Array, values: Array) -> Array:
    """`values` as a tensor beside `vector` where that is one, and else as they are.

    The same constants go to a device only once, so the result must not be written to.
    """
    if isinstance(vector, np.ndarray) or not isinstance(values, np.ndarray):
        return values
    kind = vector.device, vector.dtype, vector.is_inference()
    if not (kept := _place_for(values.tobytes(), values.shape, values.dtype, kind)):
        kept.append(vector.new_tensor(values))
    return kept[0]


@lru_cache(maxsize=64)
def _place_for(*key: Hashable) -> list[Array]:
    return []


def affine(weights: Array, bias: Array, vector: Array, extra: Extra = ()) -> Array:
    """For arrays and tensors. A batch of maps [P, m, n] takes vectors [B, n] or [P, B, n]."""
    if isinstance(vector, np.ndarray) and vector.ndim == 1 and not extra:
        return weights.dot(vector) + bias  # a worker's step, where each call shows in its speed
    weights, bias = like(vector, weights), like(vector, bias)
    if bias.ndim > 1 and vector.ndim > 1:
        bias = bias[..., None, :]
    if isinstance(vector, np.ndarray) and vector.ndim == weights.ndim == 2 and np.isfortran(vector):
        result = (weights @ vector.T).T  # each entry's values stay together, which is far faster
        result += bias
    else:
        result = vector @ weights.swapaxes(-1, -2) + bias
    for rows, values in extra:
        result[..., rows] += values
    return result


def clip(vector: Array, low: Array, high: Array) -> Array:
    """For arrays and tensors."""
    if isinstance(vector, np.ndarray):
        return np.minimum(np.maximum(vector, low), high)
    return vector.clamp(like(vector, low), like(vector, high))


def rounded(vector: np.ndarray, steps: np.ndarray, shares: np.ndarray) -> np.ndarray:
    return np.where(steps > 0, np.rint(vector / np.where(steps > 0, steps, 1)) * steps, vector)


def switch(vector: Array, count: int) -> Array:
    """For arrays and tensors."""
    blocks = vector.reshape(*vector.shape[:-1], count, vector.shape[-1] // count)
    if not isinstance(vector, np.ndarray):
        return blocks[..., 1:].take_along_dim(blocks[..., :1].argmax(-2, True), -2)[..., 0, :]
    if vector.ndim == 1:  # a worker's step
        return blocks[blocks[:, 0].argmax(), 1:]
    best = blocks[..., :1].argmax(-2, keepdims=True)
    return np.take_along_axis(blocks[..., 1:], best, -2)[..., 0, :]


def shift(vector: Array, factor: Any, other: Array) -> Array:
    return factor * other + vector


def repeat(count: int, body: Callable[..., tuple[Any, ...]], carried: tuple[Any, ...]) -> Any:
    for _ in range(count):
        carried = body(*carried)
    return carried


# Vectors lie along the last axis of an array.
NUMPY: Operations = {
    "const": np.float64,
    "add": np.add,
    "mul": np.multiply,
    "inv": np.reciprocal,
    "pow": np.power,
    "min": np.minimum,
    "max": np.maximum,
    **{name: getattr(np, name) for name in ("atan2", *UNARY)},
    "entries": lambda v: [v[..., index] for index in range(v.shape[-1])],
    "if_ge": lambda a, b, then, otherwise: np.where(a >= b, then, otherwise),
    "join": lambda v, w: np.concatenate([v, w], axis=-1),
    "part": lambda v, first, end: v[..., first:end],
    "scale": lambda k, v: k[..., None] * v,
    "shift": shift,
    "repeat": repeat,
    "affine": affine,
    "rounded affine": lambda rounded, v: rounded.compute(v),
    "clip": clip,
    "round": rounded,
    "switch": switch,
    "room": lambda v, low, high, unit: (np.minimum(v - low, high - v) / unit).min(-1),
}
