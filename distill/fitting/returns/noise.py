"""`--action-noise`: the σ of a search on return, set by its effect on the actions."""

from distill.core.errors import DistillError, warn
from distill.core.progress import note
from distill.core.settings import FitSettings
from distill.fitting.context import Context
from distill.fitting.match.imitation import Imitation
from distill.fitting.match.whitening import Chart
from distill.optimizers.calibration import calibrate
from distill.optimizers.optimizer import normal


def starting_sigma(
    around: Chart,
    imitation: Imitation,
    settings: FitSettings,
    context: Context,
    default: float,
) -> float:
    if not settings.action_noise:
        return settings.sigma or default
    if imitation.actions.discrete:
        raise DistillError("--action-noise is a distance between continuous actions; use --sigma.")
    states = imitation.parts[-1].states
    states = states[:: len(states) // 2048 + 1]
    noise = normal(context.generator(states), around.zero(), 64, around.size)
    found = calibrate(
        lambda params: around.laws(params)(states), around.zero(), noise, settings.action_noise
    )
    if not found.reached:
        warn(f"The action limits put a noise of {settings.action_noise:g} out of reach.")
    note(f"Sigma {found.sigma:.3g} moves the actions by {found.distance:.3g}.")
    return found.sigma
