"""`check-teacher` samples as JOLT does and trains nothing, to see whether the teacher has anything to teach."""

import statistics
from collections.abc import Sequence

from offleash.errors import OffleashError
from offleash.methods.distill.opd import measure_alignment
from offleash.methods.distill.settings import JoltSettings
from offleash.methods.distill.teacher import Teacher
from offleash.methods.distill.verdict import SKIPPED, STAGE, STUDENT_TOKENS
from offleash.records.rollout import TEACHER, Group
from offleash.records.tally import known_mean
from offleash.training.setup import Setup
from offleash.training.stage import Stage, Step


def check_teacher(settings: JoltSettings) -> list[Stage]:
    teacher = Teacher(settings)

    def prepare(setup: Setup) -> None:
        if setup.task.pipeline.verifier is None:
            raise OffleashError(f"{STAGE} needs to know what is correct. Give golds or a --verifier.")
        teacher.prepare(setup)

    def collect(step: Step) -> list[Group]:
        problems = step.next_problems()
        students = step.sample(problems)
        teachers = step.sample(problems, teacher.contexts(step, students), role=TEACHER)
        measure_alignment(step, teacher.score(step, students), every=1)
        step.record(_working(students, teachers))
        return []

    return [Stage(STAGE, lambda groups: [], collect, prepare, rewarded=False, updates_weights=False)]


def _working(students: Sequence[Group], teachers: Sequence[Group]) -> dict[str, float | None]:
    """Measure the student's median length, and the share of the teacher's successes that are under half of it."""
    usual = statistics.median(rollout.length for group in students for rollout in group)
    successes = (rollout for group in teachers for rollout in group if rollout.correct)
    return {STUDENT_TOKENS: usual, SKIPPED: known_mean(each.length < usual / 2 for each in successes)}
