"""Episodes as a CSV file, which `fit --data` and `--state` read back."""

import csv
import io
from pathlib import Path

import numpy as np

from distill.core.files import write_atomically
from distill.core.spaces import Interface
from distill.core.wording import spreadsheet_text
from distill.readers.states import STATE_PREFIX
from distill.sim.episodes import Episodes


def write_trajectories(path: Path, env: Interface, run: Episodes, inner: tuple[str, ...]) -> None:
    """One row per step. Each episode ends with a row for its last state, which has no action.

    `inner` names a plant's own states, which come first where they are not what is observed.
    """
    seen, outputs, rewards, step, episode, own = (column.cpu().numpy() for column in run.trace)
    states, final = np.hstack([own, seen]), np.hstack([run.final_inner, run.final])
    inner = tuple(STATE_PREFIX * (name in env.state_names) + name for name in inner[: own.shape[1]])
    action_names = ("action",) if env.actions.discrete else env.action_names
    actions = env.actions.apply(outputs).reshape(len(outputs), -1)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    names = map(spreadsheet_text, (*inner, *env.state_names, *action_names))
    writer.writerow(["episode", "step", *names, "reward"])
    ends = np.append(episode[1:] != episode[:-1], True)
    columns = (column.tolist() for column in (episode, step, states, actions, rewards, ends))
    for number, time, state, action, reward, end in zip(*columns, strict=True):
        writer.writerow([number, time, *state, *action, reward])
        if end:
            last = [value if np.isfinite(value) else "" for value in final[number].tolist()]
            writer.writerow([number, time + 1, *last, *[""] * (len(action) + 1)])
    write_atomically(path, text.getvalue())
