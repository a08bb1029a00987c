"""What the product offers, read through its public names alone, as lists of words.

`python -m tests.interface` prints it. A release adds its own to tests/fixtures/.
"""

import contextlib
import inspect
import io
import json
import re
import tempfile
from pathlib import Path

import distill
from distill.commands.main import commands, main
from distill.commands.one_shot import one_shot

SMALL = "--episodes 8 --eval-episodes 4"
RUNS = (
    f"fit pendulum {SMALL}",
    f"refine controller.json --state 0.1,0.1 {SMALL}",
    "evaluate controller.json --episodes 4 --trajectories log.csv",
    "evaluate pendulum --episodes 4",
    "fit --data log.csv -o logged.json",
    "certify unstable.csv --env pendulum",
    "falsify pendulum --teacher idle.safetensors --violations 1",
    "train pendulum --episodes 1",
    "envs pendulum",
)


def parameters(function):
    """Those that may be given by position carry their place."""
    listed = inspect.signature(function).parameters.values()
    words = [f"{p.name}={p.default!r}" if p.default is not p.empty else p.name for p in listed]
    places = [f"{i}:{p.name}" for i, p in enumerate(listed) if p.kind is p.POSITIONAL_OR_KEYWORD]
    return words + places


def members(instance):
    found = {name: getattr(instance, name) for name in dir(instance) if name[0] != "_"}
    methods = {name: parameters(value) for name, value in found.items() if inspect.ismethod(value)}
    return [*found, *(f"{name}({word})" for name, words in methods.items() for word in words)]


def flags(command):
    choices = [(p.opts[-1], getattr(p.type, "choices", ())) for p in command.params]
    return [
        *(flag for p in command.params for flag in p.opts),
        *(f"{flag}={choice}" for flag, options in choices for choice in options),
    ]


def keys(document, prefix=""):
    if isinstance(document, list):
        return [key for item in document for key in keys(item, prefix)]
    if not isinstance(document, dict):
        return []
    return [
        path
        for key, item in document.items()
        for path in (prefix + key, *keys(item, f"{prefix}{key}."))
    ]


def printed(line):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        main([*line.split(), "--json"])
    return json.loads(out.getvalue())


def offered():
    """It writes its files in the working folder."""
    import torch
    from safetensors.torch import save_file

    Path("unstable.csv").write_text("0,0,0")
    save_file({"weight": torch.zeros(1, 2)}, "idle.safetensors")
    found = {f"distill {line} --json": keys(printed(line)) for line in RUNS}
    found["controller.json"] = keys(json.loads(Path("controller.json").read_text()))
    found["distill.__all__"] = distill.__all__
    for name in distill.__all__:
        if not re.search("Error|Warning", name):
            found[f"distill.{name}()"] = parameters(getattr(distill, name))
    controller = distill.LinearController.load("controller.json")
    found["a controller"] = members(controller)
    found["its action"] = [
        name for name in ("kind", "low", "high") if hasattr(controller.action, name)
    ]
    found["a teacher"] = members(distill.load_teacher("teacher.safetensors"))
    for name, command in (commands.commands | {"--env": one_shot}).items():
        found[f"distill {name}"] = flags(command)
    return {name: sorted(set(words)) for name, words in found.items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        lines = [f"  {json.dumps(name)}: {json.dumps(words)}" for name, words in offered().items()]
    print("{\n" + ",\n".join(lines) + "\n}")  # noqa: T201
