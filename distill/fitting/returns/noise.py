"""`--action-noise`: the σ of a search on return, set by its effect on the actions."""

from distill.core.settings import FitSettings
from distill.fitting.context import Context
from distill.fitting.match.imitation import Imitation
from distill.fitting.match.whitening import Chart
from distill.optimizers.calibration import sigma_for_action_noise
from distill.optimizers.optimizer import normal


def starting_sigma(
    around: Chart, imitation: Imitation, settings: FitSettings, context: Context, default: float
) -> float:
    if not settings.action_noise:
        return settings.sigma or default
    states = imitation.parts[-1].states
    states = states[:: len(states) // 2048 + 1]
    noise = normal(context.generator(states), around.zero(), 64, around.size)
    return sigma_for_action_noise(
        imitation.actions,
        lambda params: around.laws(params)(states),
        around.zero(),
        noise,
        settings.action_noise,
    )
