"""Teachers given from Python: torch modules, functions, and anything with `predict`."""

import copy
import inspect
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import (
    Categorical,
    ComposeTransform,
    Distribution,
    Independent,
    TransformedDistribution,
)

from distill.core.errors import DistillError, first_line
from distill.core.spaces import Interface
from distill.teachers.normalization import from_vec_normalize
from distill.teachers.teacher import Stored, probe_inputs

Batched = Callable[[Tensor], Tensor]


def read_callable(policy: Any, name: str, env: Interface) -> Stored:
    wrapper = policy.get_vec_normalize_env() if hasattr(policy, "get_vec_normalize_env") else None
    normalizer = None if wrapper is None else from_vec_normalize(wrapper)
    if hasattr(policy, "predict"):
        takes_flag = "deterministic" in inspect.signature(policy.predict).parameters
        policy = partial(policy.predict, deterministic=True) if takes_flag else policy.predict
    elif isinstance(policy, torch.nn.Module):
        if policy.training:  # dropout and batch statistics go off, but not in the caller's copy
            policy = copy.deepcopy(policy).eval()
    elif not callable(policy):
        raise DistillError(
            "teacher should be a path, a torch module, a function or an object with `predict`; "
            f"got a {type(policy).__name__}."
        )
    return Stored(adapt(policy, env, name), None, "clip", normalizer=normalizer)


def adapt(policy: Any, env: Interface, name: str) -> Batched:
    """Find how `policy` wants to be called: arrays or tensors, in batches or row by row."""
    probe, failures = probe_inputs(env.states), []
    for call in _conventions(policy):
        try:
            with warnings.catch_warnings(action="ignore"), torch.no_grad():
                whole, again, part = call(probe), call(probe), call(probe[:3])
        except Exception as error:
            failures.append(first_line(error))
            continue
        tolerance = 1e-3 * whole.nan_to_num().abs().max().item()
        # Sampling is reported by the caller. Rows that depend on their batch mean a wrong guess.
        samples = not torch.equal(whole.nan_to_num(), again.nan_to_num())
        if samples and isinstance(policy, torch.nn.Module) and _remembers(call, probe):
            raise DistillError(
                f"The teacher {name} is recurrent: it keeps a state from one call to the next. "
                "A linear law has no memory to match it."
            )
        if samples or torch.allclose(whole[:3], part, atol=tolerance, equal_nan=True):
            return call
        failures.append("its action for one observation depends on the others in the batch")
    raise DistillError(
        f"The teacher {name} failed on the {env.states} observations of {env.name}: {failures[0]}"
    )


def _remembers(call: Batched, probe: Tensor) -> bool:
    """Whether two calls differ even where they draw the same random numbers."""
    results = []
    for _ in range(2):
        with torch.random.fork_rng(), torch.no_grad():
            results.append(call(probe).nan_to_num())
    return not torch.equal(*results)


def _mode(distribution: Distribution) -> Tensor:
    """The deterministic action: scores for a choice, and a squashed Gaussian's squashed mean."""
    if isinstance(distribution, Independent):
        return _mode(distribution.base_dist)
    if isinstance(distribution, TransformedDistribution):
        return ComposeTransform(distribution.transforms)(_mode(distribution.base_dist))
    return distribution.logits if isinstance(distribution, Categorical) else distribution.mode


def _conventions(policy: Any) -> Iterator[Batched]:
    converters: list[Callable[[Tensor], Any]] = []
    devices = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
    if isinstance(policy, torch.nn.Module):
        converters += [partial(_cast, dtype=p.dtype, device=p.device) for p in policy.parameters()][
            :1
        ]
    else:
        converters.append(lambda x: x.cpu().numpy().copy())
    for device in devices:
        converters += [
            partial(_cast, dtype=t, device=device) for t in (torch.float32, torch.float64)
        ]
    for convert in converters:
        yield partial(_in_one_batch, policy, convert)
    for keep_axis in (False, True):
        for convert in converters:
            yield partial(_row_by_row, policy, convert, keep_axis)


def _cast(x: Tensor, dtype: torch.dtype, device: torch.device | str) -> Tensor:
    return x.to(device, dtype, copy=True)


def _action(result: Any) -> Tensor:
    if isinstance(result, tuple):
        result = result[0]
    if isinstance(result, Distribution):
        result = _mode(result)
    if isinstance(result, Tensor):
        return result.detach().double()
    return torch.from_numpy(np.array(result, float))


def _in_one_batch(policy: Any, convert: Callable[[Tensor], Any], x: Tensor) -> Tensor:
    y = _action(policy(convert(x)))
    if y.shape[:1] != x.shape[:1] and not (len(x) == 1 and y.ndim <= 1):
        raise ValueError(f"it gave shape {tuple(y.shape)} for {len(x)} observations")
    return y.reshape(len(x), -1)


def _row_by_row(
    policy: Any, convert: Callable[[Tensor], Any], keep_axis: bool, x: Tensor
) -> Tensor:
    rows = convert(x[:, None] if keep_axis else x)
    return torch.stack([_action(policy(row)).flatten() for row in rows])
