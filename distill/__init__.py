"""Turn a trained neural controller into u = clip(Wx + b).

Importing this registers the built-in plants with Gymnasium as `distill/NAME-v0`. Everything else,
torch included, is loaded on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from distill.core.interrupts import guard_the_command

guard_the_command()  # before the imports that take time

from distill.core.errors import DistillError, DistillWarning
from distill.sim.gym.registration import register_plants

if TYPE_CHECKING:
    from distill.evaluation.comparing import compare
    from distill.evaluation.evaluate import evaluate
    from distill.exporting.export import export
    from distill.falsification import falsify
    from distill.fitting.fit import fit
    from distill.fitting.refine import refine
    from distill.laws.controller import LinearController, ScheduledController, load
    from distill.reporting.report import report
    from distill.shielding.shield import shield
    from distill.shielding.wrapper import ShieldWrapper
    from distill.task.opening import load_teacher
    from distill.training.train import train
    from distill.verification.certify import certify, closed_loop_system

__all__ = [
    "DistillError",
    "DistillWarning",
    "LinearController",
    "ScheduledController",
    "ShieldWrapper",
    "certify",
    "closed_loop_system",
    "compare",
    "evaluate",
    "export",
    "falsify",
    "fit",
    "load",
    "load_teacher",
    "refine",
    "report",
    "shield",
    "train",
]

_HOMES = {
    "LinearController": "laws.controller",
    "ScheduledController": "laws.controller",
    "ShieldWrapper": "shielding.wrapper",
    "certify": "verification.certify",
    "closed_loop_system": "verification.certify",
    "compare": "evaluation.comparing",
    "evaluate": "evaluation.evaluate",
    "export": "exporting.export",
    "falsify": "falsification",
    "fit": "fitting.fit",
    "load": "laws.controller",
    "load_teacher": "task.opening",
    "refine": "fitting.refine",
    "report": "reporting.report",
    "shield": "shielding.shield",
    "train": "training.train",
}


def __getattr__(name: str) -> Any:
    if name == "synthify":
        return importlib.import_module("distill.synthify")
    if name not in _HOMES:
        raise AttributeError(f"module 'distill' has no attribute {name!r}")
    return getattr(importlib.import_module(f"distill.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)


register_plants()
