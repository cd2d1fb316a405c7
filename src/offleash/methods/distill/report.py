"""The report's section on how the teacher compares with its student."""

import statistics

from offleash.methods.distill.sdpo import DIVERGENCE
from offleash.reports.charts import Series, line_chart, points
from offleash.reports.page import RunData, Section, chart_section
from offleash.reports.summaries import mean_of, whether_it_helped


def teacher_section(run: RunData) -> Section | None:
    if not points(run.metrics, "kl/student_to_teacher"):
        return None
    accuracies = [
        Series("student", "trained", points(run.metrics, "accuracy")),
        Series("teacher", "truncated", points(run.metrics, "teacher/accuracy")),
    ]
    divergences = [
        Series("on the student's tokens", "trained", points(run.metrics, "kl/student_to_teacher")),
        Series("the teacher's", "truncated", points(run.metrics, "kl/teacher_to_student")),
    ]
    cosines = points(run.metrics, "teacher/cosine")
    charts = [
        line_chart("Accuracy in training", accuracies, shares=True),
        line_chart("KL between the roles, nats a token", divergences),
        line_chart("Cosine of distillation with the reward's gradient", [Series("", "trained", cosines)]),
    ]
    about = (
        "A teacher that is right more often need not help. It helps where distilling it moves the student the way "
        f"that the student's own reward would. {_alignment([cosine for _, cosine in cosines])}"
    )
    return chart_section("teacher", "The teacher", about, charts)


def teacher_summary(run: RunData) -> str | None:
    if not any(mean_of(run, name) is not None for name in ("kl/student_to_teacher", DIVERGENCE)):
        return None
    steps = [row for row in run.metrics if None not in (row.get("teacher/accuracy"), row.get("accuracy"))]
    sentences = []
    if steps:
        teacher, student = (
            statistics.fmean(row[name] for row in steps) for name in ("teacher/accuracy", "accuracy")
        )
        sentences.append(
            f"In training the teacher was right {teacher:.0%} of the time, and the student {student:.0%}."
        )
    if any(row["optimiser_steps"] for row in run.metrics):
        sentences.append(whether_it_helped(run, "the teacher"))
    return " ".join(sentences) or None


def _alignment(cosines: list[float]) -> str:
    if not cosines:
        return "No step has measured that yet: see --cosine-every."
    return (
        f"The cosine between the two gradients averaged {statistics.fmean(cosines):+.2f}, and was above 0 in "
        f"{sum(each > 0 for each in cosines)} of the {len(cosines)} steps that measured it."
    )
