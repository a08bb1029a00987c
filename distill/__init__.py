"""Turn a trained neural controller into u = clip(Wx + b).

Importing this registers the built-in plants with Gymnasium as `distill/NAME-v0`. Everything else,
torch included, is loaded on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from distill.core.errors import DistillError, DistillWarning
from distill.sim.registration import register_plants

if TYPE_CHECKING:
    from distill.analysis.certification import certify, closed_loop_system
    from distill.analysis.evaluation import evaluate
    from distill.analysis.task import load_teacher
    from distill.controller import LinearController
    from distill.exporting import export
    from distill.falsification import falsify
    from distill.fitting.fit import fit
    from distill.fitting.refine import refine
    from distill.reporting.report import report
    from distill.training.train import train

__all__ = [
    "DistillError",
    "DistillWarning",
    "LinearController",
    "certify",
    "closed_loop_system",
    "evaluate",
    "export",
    "falsify",
    "fit",
    "load_teacher",
    "refine",
    "report",
    "train",
]

_HOMES = {
    "LinearController": "controller",
    "certify": "analysis.certification",
    "closed_loop_system": "analysis.certification",
    "evaluate": "analysis.evaluation",
    "export": "exporting",
    "falsify": "falsification",
    "fit": "fitting.fit",
    "load_teacher": "analysis.task",
    "refine": "fitting.refine",
    "report": "reporting.report",
    "train": "training.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'distill' has no attribute {name!r}")
    return getattr(importlib.import_module(f"distill.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)


register_plants()
