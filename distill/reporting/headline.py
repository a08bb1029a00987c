"""What a report says first: whether the controller can be used, and the figures behind that."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from distill.core.wording import number
from distill.evaluation import advice, summaries
from distill.evaluation.figures import (
    Distance,
    Equilibrium,
    Evaluation,
    Figures,
    Performance,
    Shielded,
)
from distill.evaluation.formulas import control_law
from distill.laws.controller import Controller, law_of
from distill.plants.plant import Plant
from distill.verification.review import Review
from distill.verification.verdicts import Statement, at_values

Tone = Literal["good", "caution", "bad"]
_WORST_FIRST: tuple[Tone, ...] = ("bad", "caution", "good")


class _Finding(NamedTuple):
    tone: Tone
    brief: str
    reason: str


@dataclass(frozen=True)
class Headline:
    title: str
    tone: Tone
    verdict: str
    reasons: list[str]
    cards: dict[str, str]  # figures, by their names
    law: list[str]
    details: list[str]
    claim: list[str]  # what the verdict on safety covers, where there is one
    review: list[str]  # on a plant


def headline(
    controller: Controller, name: str, figures: Figures, plant: Plant | None, review: Review | None
) -> Headline:
    """`figures` are those of the report's own episodes, or of a log's held-out rows."""
    run = figures.evaluation
    if run and run.student:
        findings = _safety(controller, plant, figures.statement, run.student, run.episodes)
        findings += _stability(controller, plant, figures.equilibrium)
        if review and review.worst_at and review.stability == "unstable":
            where = at_values(review.worst_at["spectral_radius"])
            reason = f"The linearised loop is unstable{where}."
            findings.append(_Finding("caution", "Unstable within its ranges", reason))
        findings.append(_return(run))
        findings += _shield(run.shielded)
        if fewer := advice.fewer_successes(run):
            findings.append(_Finding("caution", "Succeeds less often", fewer))
    else:
        reason = "A good fit to a log does not show that the loop is stable. Give an environment."
        findings = [_Finding("caution", "Never run in closed loop", reason)]
    findings.sort(key=lambda finding: _WORST_FIRST.index(finding.tone))
    return Headline(
        f"{'Scheduled' if law_of(controller).switches else 'Linear'} controller for {name}",
        findings[0].tone,
        " ".join(f"{finding.brief}." for finding in findings if finding.brief),
        [finding.reason for finding in findings],
        _cards(run, figures.distance),
        [*control_law(controller), *summaries.shield(controller)],
        [*summaries.overview(figures), *summaries.switching(figures.switching)],
        _claim(figures.statement),
        summaries.review_table(review, plant.interface.dt) if review and plant else [],
    )


def _claim(statement: Statement | None) -> list[str]:
    if statement is None:
        return []
    table = "\n".join(summaries.claim_table(statement.claim))
    return ["The verdict on safety is about:", *table.splitlines()]


def _safety(
    controller: Controller,
    plant: Plant | None,
    statement: Statement | None,
    ours: Performance,
    episodes: int,
) -> list[_Finding]:
    if ours.safe_rate is not None and ours.safe_rate < 1:
        failed = round((1 - ours.safe_rate) * episodes)
        return [_Finding("bad", "Not safe", f"It failed in {failed:,} of {episodes:,} episodes.")]
    if plant is None or not plant.constrained:
        reason = "Safety is not assessed, as this environment has no safe box or requirements."
        return [_Finding("good", "", reason)]
    if statement is None and controller.safety != "unsafe":
        unproved = "No episode failed, which proves nothing. `distill certify` tries for a proof."
        return [_Finding("caution", "Not proved safe", unproved)]
    reason = (
        summaries.safety(controller, statement) if statement else "No safe controller was found."
    )
    if controller.safety == "unsafe" or (statement and statement.verdict == "refuted"):
        return [_Finding("bad", "Not safe", reason)]
    proved = controller.safety == "proved"
    return [
        _Finding("good", "Proved safe", reason)
        if proved
        else _Finding("caution", "Not proved safe", reason)
    ]


def _stability(
    controller: Controller, plant: Plant | None, rest: Equilibrium | None
) -> list[_Finding]:
    if not (plant and rest and advice.is_unstable(rest)):
        return []
    if controller.safety == "proved" and plant.constrained and plant.endless:
        return []
    reason = "Its equilibrium is unstable, so runs that are longer than these may fail."
    return [_Finding("caution", "Unstable at rest", reason)]


def _shield(run: Shielded | None) -> list[_Finding]:
    if run is None:
        return []
    overruled = summaries.small_share(run.interventions)
    reason = f"Behind the shield, the teacher is overruled at {overruled} of its steps"
    if run.safe_rate is None or run.safe_rate == 1:
        return [_Finding("good", "", f"{reason}.")]
    reason += f", and {summaries.share(run.safe_rate)} of its episodes meet all that is required."
    return [_Finding("caution", "The shielded teacher can fail", reason)]


def _return(run: Evaluation) -> _Finding:
    ours, theirs, episodes = run.student, run.teacher, run.episodes
    if not (ours and theirs):
        return _Finding("caution", "Not compared with a teacher", "There is no teacher to run.")
    gap = ours.return_mean - theirs.return_mean
    size = f"{number(abs(gap), 3)} {'below' if gap < 0 else 'above'}" if gap else "the same as"
    reason = f"Over {episodes:,} episode{'s' * (episodes > 1)}, its return is {size} the teacher's."
    if advice.lead(run) < 0:
        return _Finding("caution", "Clearly worse than its teacher", reason)
    if advice.lead(run, errors=0) < 0:
        reason += " That is within the noise, so run more episodes."
        return _Finding("caution", "Possibly worse than its teacher", reason)
    if advice.lead(run) > 0:
        return _Finding("good", "Better than its teacher", reason)
    return _Finding("good", "About as good as its teacher", reason)


def _cards(run: Evaluation | None, distance: Distance | None) -> dict[str, str]:
    cards = {}
    if run and (ours := run.student):
        cards["controller's return"] = summaries.mean_return(ours)
        if run.teacher:
            cards["teacher's return"] = summaries.mean_return(run.teacher)
        rates = {"safe episodes": ours.safe_rate, "successful episodes": ours.success_rate}
        cards |= {name: summaries.share(rate) for name, rate in rates.items() if rate is not None}
    if run and run.shielded:
        cards["shielded teacher's return"] = summaries.mean_return(run.shielded)
        for name, each in (("teacher safe", run.teacher), ("shielded safe", run.shielded)):
            if each and each.safe_rate is not None:
                cards[name] = summaries.share(each.safe_rate)
        cards["interventions"] = summaries.small_share(run.shielded.interventions)
    if distance:
        cards["policy distance"] = number(distance.policy_distance)
        if distance.r_squared is not None and distance.r_squared > 0:
            cards["R² of the actions"] = number(distance.r_squared)
    return cards
