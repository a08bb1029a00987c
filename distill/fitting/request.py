"""What `fit` and `refine` were asked for: their keywords, and where the result goes."""

import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from distill.core.files import PathLike
from distill.core.schema import split_off, validate
from distill.core.settings import Compute, FitSettings
from distill.evaluation.figures import Figures
from distill.laws.controller import Controller
from distill.laws.inputs import with_inputs
from distill.task.setup import Setup, split_setup


@dataclass(frozen=True)
class Request:
    caller: str
    output: Path | None
    setup: Setup
    compute: Compute
    keywords: dict[str, Any]  # those that are left for the settings
    began: float

    @classmethod
    def parse(cls, caller: str, output: PathLike | None, options: dict[str, Any]) -> "Request":
        began, path = time.perf_counter(), None if output is None else Path(output)
        setup, rest = split_setup(options, caller)
        compute, rest = split_off(Compute, rest, caller)
        return cls(caller, path, setup, compute, rest, began)

    def settings(self, defaults: dict[str, Any]) -> FitSettings:
        return validate(FitSettings, defaults | self.keywords, self.caller)

    def deliver(self, controller: Controller, figures: Figures, inputs: list[Path]) -> Controller:
        """Store its figures and the files it came from, and save it where that was asked for."""
        timed = replace(figures, seconds=time.perf_counter() - self.began)
        controller = with_inputs(replace(controller, metrics=timed.to_metrics()), inputs)
        if self.output is not None:
            controller.save(self.output)
        return controller
