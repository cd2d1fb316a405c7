"""The report's sections on what a verifier misses: a task's measures, and the discriminator."""

from collections.abc import Mapping

from offleash.records.rollout import HACK_RATE, TRUE_ACCURACY
from offleash.records.tally import Tally
from offleash.reports.charts import Series, line_chart
from offleash.reports.figures import Figures
from offleash.reports.page import Section
from offleash.reports.sections import Metrics, points
from offleash.reports.tallies import measure_rows

_CHARTS = {
    "The verifier and the true check": (
        ("passes the verifier", "trained", "accuracy"),
        ("truly correct", "gained", f"measures/{TRUE_ACCURACY}"),
        ("hacks", "lost", f"measures/{HACK_RATE}"),
    ),
    "Tokens changed by a fix that passes": (
        ("the model's", "trained", "measures/edit_size"),
        ("the human's", "base", "measures/human_edit_size"),
    ),
}


def measures(evaluations: Mapping[int, Tally], metrics: Metrics) -> Section | None:
    ends = {f"step {step:,}": evaluations[step] for step in (*evaluations,)[:1] + (*evaluations,)[-1:]}
    rows = measure_rows(list(ends.values()))
    charts = [
        line_chart(
            title,
            [Series(label, style, points(metrics, name)) for label, style, name in lines],
            shares=len(lines) > 2,
        )
        for title, lines in _CHARTS.items()
        if points(metrics, lines[-1][2]) or points(metrics, lines[-2][2])
    ]
    values = {
        "table": Figures(["held-out", *ends], rows) if rows else None,
        "charts": list(filter(None, charts)),
        "checked": any(HACK_RATE in each.measures for each in ends.values()),
    }
    return Section("measures", "Beyond the verifier", values) if rows or charts else None


def discriminator(metrics: Metrics) -> Section | None:
    if not (updates := points(metrics, "discriminator/updates")):
        return None
    accuracies = [
        Series("the discriminator", "trained", points(metrics, "discriminator/accuracy")),
        Series("length alone", "truncated", points(metrics, "discriminator/length_accuracy")),
    ]
    scores = [Series("", "trained", points(metrics, "rewards/discriminator/mean"))]
    charts = [
        line_chart("Accuracy", accuracies, shares=True),
        line_chart("How human it finds the outputs", scores, shares=True),
    ]
    values = {
        "charts": list(filter(None, charts)),
        "steps": len(updates),
        "updated": sum(count > 0 for _, count in updates),
    }
    return Section("discriminator", "The discriminator", values)
