"""Where a controller falls short of its teacher, and what to try next."""

from distill.core.schema import MAX_REGIONS
from distill.core.wording import number
from distill.evaluation.figures import Distance, Equilibrium, Evaluation, Figures
from distill.evaluation.summaries import printable, share
from distill.laws.controller import Controller, kept_settings, law_of
from distill.loops.linearisation import stability
from distill.plants.plant import Plant

_POOR_MATCH = 0.8  # R², or the share of choices that agree
# A gap in return counts where it is more than so many standard errors, this share of the teacher's
# return, and this much. A regulator's return is close to zero, where a share of it is no guide.
_ERRORS, _SHARE, _NEGLIGIBLE = 2, 0.1, 1e-3


def lead(run: Evaluation, errors: float = _ERRORS) -> float:
    """The controller's mean return less the teacher's, or zero where that gap does not count."""
    assert run.student and run.teacher
    gap = run.student.return_mean - run.teacher.return_mean
    noise = errors * (run.difference_stderr or 0)
    return gap if abs(gap) > max(noise, _SHARE * abs(run.teacher.return_mean), _NEGLIGIBLE) else 0


def is_unstable(rest: Equilibrium) -> bool:
    """On a boundary between regions, one law's spectral radius says nothing."""
    known = rest.equilibrium is not None and not rest.equilibrium_on_boundary
    return known and stability(rest.spectral_radius) == "unstable"


def is_less_safe(rate: float | None, than: float | None) -> bool:
    """By more than half a percent of the episodes, or at all where none had failed."""
    return rate is not None and than is not None and rate < than - 0.005 * (than < 1)


def fewer_successes(run: Evaluation) -> str | None:
    rate, usual = (own.success_rate if own else None for own in (run.student, run.teacher))
    if rate is None or usual is None or rate >= (1 - _SHARE) * usual:
        return None
    return (
        f"The controller succeeds in {share(rate)} of episodes, and its teacher in {share(usual)}."
    )


def _more(controller: Controller) -> str | None:
    """What would give the law more room, unless it left some of its regions unused."""
    count, kept = law_of(controller).regions, kept_settings(controller)
    if (kept.max_features or kept.features) and not law_of(controller).reads.all():
        return f"more states, with {'--max-features' if kept.max_features else '--features'}"
    if count < controller.settings.get("regions", 1) or count == MAX_REGIONS:
        return None
    return f"more linear laws, with --regions {min(4 * count, MAX_REGIONS)}"


def in_the_way(obstacles: list[str] | None) -> list[str]:
    """What to say where no safe law was found."""
    if not obstacles:
        return ["Try a smaller --margin or initial box, wider limits, or more sensors."]
    lead = (
        "What is in the way"
        if len(obstacles) == 1
        else "Short searches found a law without any one of"
    )
    return [f"{lead}:", *(f"  {printable(each)}" for each in obstacles)]


def poor_match(controller: Controller, distance: Distance | None) -> str:
    more = _more(controller)
    if not (distance and more) or kept_settings(controller).goal != "match":
        return ""
    explained = 1 - distance.policy_distance if controller.action.discrete else distance.r_squared
    if explained is None or explained >= _POOR_MATCH:
        return ""
    return f"To come closer to this teacher, try {more}."


def shortfall(controller: Controller, figures: Figures, plant: Plant | None) -> str | None:
    """Where a fitted controller does clearly worse than its teacher: how, and what to try."""
    run = figures.evaluation
    goal = kept_settings(controller).goal
    if not (run and run.teacher and run.student) or controller.safety == "unsafe":
        return None
    theirs, ours = run.teacher, run.student
    if theirs.safe_rate is not None and ours.safe_rate is not None:
        said = [
            f"The teacher itself is safe in only {share(theirs.safe_rate)} of episodes. "
            "If it did better in training, check --activation, --squash and the plant."
        ] * (theirs.safe_rate < 0.5)
        if goal != "safe" and is_less_safe(ours.safe_rate, theirs.safe_rate):
            said.append(
                f"The controller is safe in {share(ours.safe_rate)} of episodes, "
                f"and its teacher in {share(theirs.safe_rate)}. Try --goal safe."
            )
        if said:
            return " ".join(said)
    lasts = not (plant and plant.requirements) or plant.endless
    rest = figures.equilibrium if goal != "safe" and lasts else None
    if rest and rest.equilibrium and (is_unstable(rest) or not rest.equilibrium_is_safe):
        return (
            "The loop has no stable resting point that is safe, so longer runs may fail. "
            "Try --goal safe."
        )
    if (gap := -lead(run)) <= 0:
        return fewer_successes(run)
    advice = {
        "return": "This is the best found. A larger --budget or another --seed may help",
        "safe": "Try --goal return, whose safety is unchecked until `distill certify` proves it",
    }.get(goal or "", "Try --goal return")
    advice += f", or {more}." if (more := _more(controller)) else "."
    return (
        f"The controller does clearly worse than its teacher in closed loop: its return is "
        f"{number(ours.return_mean)} against {number(theirs.return_mean)}, "
        f"short by {number(gap)}. {advice}"
    )
