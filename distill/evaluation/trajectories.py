"""Episodes as a CSV file, which `fit --data` and `--state` read back."""

import csv
import io
from pathlib import Path

import numpy as np

from distill.core.files import write_atomically
from distill.core.spaces import Interface


def write_trajectories(
    path: Path,
    env: Interface,
    trace: list[np.ndarray],
    final: np.ndarray,
) -> None:
    """One row per step. Each episode ends with a row for its last state, which has no action."""
    states, outputs, rewards, step, episode = trace
    action_names = ("action",) if env.actions.discrete else env.action_names
    actions = env.actions.apply(outputs).reshape(len(outputs), -1)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    names = map(_as_text, (*env.state_names, *action_names))
    writer.writerow(["episode", "step", *names, "reward"])
    ends = np.append(episode[1:] != episode[:-1], True)
    columns = (column.tolist() for column in (episode, step, states, actions, rewards, ends))
    for number, time, state, action, reward, end in zip(*columns, strict=True):
        writer.writerow([number, time, *state, *action, reward])
        if end:
            last = [value if np.isfinite(value) else "" for value in final[number].tolist()]
            writer.writerow([number, time + 1, *last, *[""] * (len(action) + 1)])
    write_atomically(path, text.getvalue())


def _as_text(name: str) -> str:
    """A leading apostrophe stops a spreadsheet from running a name as a formula."""
    name = " ".join(name.replace(";", " ").split())
    return "'" + name if name.startswith(("=", "+", "-", "@", "'")) else name
