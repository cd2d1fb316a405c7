"""The verdict of `check-teacher` says whether a task meets the conditions in which JOLT is meant to help."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from offleash.records.tally import known_mean
from offleash.reports.page import RunData, Section, chart_section
from offleash.reports.terminal import TextTable

STAGE, STUDENT_TOKENS, SKIPPED = "check-teacher", "teacher/student_tokens", "teacher/skipped_working"


class Condition(NamedTuple):
    name: str
    needed: str
    found: str
    holds: bool


def conditions(metrics: Sequence[Mapping[str, Any]]) -> list[Condition]:
    """Judge the steps of `check-teacher`. A condition that could not be measured does not hold."""
    steps = [row for row in metrics if row.get(STUDENT_TOKENS) is not None]
    if not steps:
        return []
    tokens, student, teacher, cosine = (
        known_mean(row.get(name) for row in steps)
        for name in (STUDENT_TOKENS, "accuracy", "teacher/accuracy", "teacher/cosine")
    )
    lead = None if teacher is None or student is None else round(100 * (teacher - student), 6)
    # Each step's share counts by the successes that it is a share of.
    shares = [(row[SKIPPED], row["teacher/accuracy"]) for row in steps if row.get(SKIPPED) is not None]
    skipped = (
        sum(share * weight for share, weight in shares) / sum(weight for _, weight in shares)
        if shares
        else None
    )

    def condition(name: str, needed: str, value: float | None, form: str, holds: bool) -> Condition:
        return Condition(
            name, needed, "unknown" if value is None else form.format(value), value is not None and holds
        )

    return [
        condition(
            "the student's median length", "50 tokens or more", tokens, "{:.0f} tokens", (tokens or 0) >= 50
        ),
        condition("the student's accuracy", "10% to 45%", student, "{:.0%}", 0.1 <= (student or 0) <= 0.45),
        condition("the teacher's lead", "15 points or more", lead, "{:+.0f} points", (lead or 0) >= 15),
        condition(
            "the teacher's successes that skip the working",
            "under 10%",
            skipped,
            "{:.0%}",
            (skipped or 0) < 0.1,
        ),
        condition(
            "the cosine of distillation with the reward", "above 0", cosine, "{:+.2f}", (cosine or 0) > 0
        ),
    ]


def check_summary(run: RunData) -> str | None:
    if not (found := conditions(run.metrics)):
        return None
    listed = "; ".join(
        f"{each.name}: {each.found}" + ("" if each.holds else f" (needs {each.needed})") for each in found
    )
    verdict = "JOLT is worth a trial" if all(each.holds for each in found) else "JOLT's premise does not hold"
    return f"{verdict} with this teacher. {listed[0].upper()}{listed[1:]}."


def check_section(run: RunData) -> Section | None:
    if not (found := conditions(run.metrics)):
        return None
    rows = [
        [each.name.capitalize(), each.needed, each.found, "yes" if each.holds else "no"] for each in found
    ]
    about = (
        "No weights were changed. JOLT is meant for long replies, a student that is sometimes right, and a teacher "
        "that is right more often by working the problem out. A success skips the working if it is under half as long "
        "as the student's median reply."
    )
    table = TextTable(["Condition", "Needs", "Found", "Holds"], rows)
    return chart_section("teacher-check", "Is JOLT worth a trial?", about, [], table, leads=True)
