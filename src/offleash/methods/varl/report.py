"""The report shows how the discriminator learned, and warns if it goes by length alone."""

from offleash.records.tally import known_mean
from offleash.reports.charts import Series, line_chart, points
from offleash.reports.page import RunData, Section, chart_section
from offleash.reports.summaries import whether_it_helped

_HIGH_LENGTH_ACCURACY, _ACCURACY_MARGIN = 0.6, 0.02


def discriminator_section(run: RunData) -> Section | None:
    metrics = run.metrics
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
    updated = sum(count > 0 for _, count in updates)
    gated = ", and its gate held it back in the others" if updated < len(updates) else ""
    about = (
        "Accuracy is on each step's passing outputs and as many demonstrations, before it learns from them. At 50% it "
        f"cannot tell them apart. It learned in {updated:,} of {len(updates):,} steps{gated}."
    )
    return chart_section("discriminator", "The discriminator", about, charts)


def discriminator_summary(run: RunData) -> str | None:
    if not (updates := points(run.metrics, "discriminator/updates")):
        return None
    updated = sum(count > 0 for _, count in updates)
    accuracies = points(run.metrics, "discriminator/accuracy")
    if not (updated and accuracies):
        return "The discriminator never learned: no step gave it passing outputs to learn from."
    later = known_mean(accuracy for _, accuracy in accuracies[len(accuracies) // 2 :])
    return (
        f"The discriminator learned in {updated:,} of {len(updates):,} steps. In the later half it told outputs from "
        f"demonstrations {later:.0%} of the time, where 50% is chance. {whether_it_helped(run, 'the discriminator')}"
    )


def length_warning(run: RunData) -> str | None:
    """Warn if length does as well as the discriminator in the later half of the steps, since it starts by guessing."""
    steps = [row for row in run.metrics if row.get("discriminator/length_accuracy") is not None]
    own, by_length = (
        known_mean(row[f"discriminator/{name}"] for row in steps[len(steps) // 2 :])
        for name in ("accuracy", "length_accuracy")
    )
    if own is None or by_length is None or by_length < max(_HIGH_LENGTH_ACCURACY, own - _ACCURACY_MARGIN):
        return None
    return (
        f"Length alone tells the policy's outputs from the demonstrations {by_length:.0%} of the time, and the "
        f"discriminator {own:.0%}. It may be rewarding length and little else. If that is not what you want, give "
        "--features that hide it."
    )
