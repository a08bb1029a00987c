"""`--action-noise`: the σ of a search on return, set by its effect on the actions."""

from torch import Tensor

from distill.core.errors import DistillError, warn
from distill.core.progress import note
from distill.core.settings import FitSettings
from distill.fitting.imitation import Imitation
from distill.fitting.search import Search
from distill.fitting.whitening import Space
from distill.search.calibration import calibrate
from distill.search.optimizer import normal


def starting_sigma(
    space: Space, imitation: Imitation, settings: FitSettings, search: Search, default: float
) -> float:
    if not settings.action_noise:
        return settings.sigma or default
    if imitation.actions.discrete:
        raise DistillError("--action-noise is a distance between continuous actions; use --sigma.")
    states = imitation.parts[-1].states
    states = states[:: len(states) // 2048 + 1]

    def act(params: Tensor) -> Tensor:
        matrices = space.matrices(params)
        return imitation.actions.apply(states @ matrices[..., :-1].mT + matrices[:, None, :, -1])

    noise = normal(search.generator, space.origin, 64, space.size).to(states.device)
    found = calibrate(act, space.zero(), noise, settings.action_noise)
    if not found.reached:
        warn(f"The action limits put a noise of {settings.action_noise:g} out of reach.")
    note(f"Sigma {found.sigma:.3g} moves the actions by {found.distance:.3g}.")
    return found.sigma
