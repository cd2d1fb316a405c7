"""A run ends with a sentence for each of its parts, which says whether that part acted, and whether it helped."""

from offleash.records.tally import known_mean
from offleash.reports.charts import points
from offleash.reports.page import RunData


def mean_of(run: RunData, metric: str) -> float | None:
    return known_mean(value for _, value in points(run.metrics, metric))


def whether_it_helped(run: RunData, method: str) -> str:
    """Return the end of a method's summary. One run has no control, so a gain may not be the method's own."""
    verdict = run.audit and run.audit.verdict
    if not (verdict and verdict.accuracy):
        return f"Without a verdict on accuracy, it is not known whether {method} helped."
    if verdict.accuracy != "up":
        change = "fell" if verdict.accuracy == "down" else "shows no clear change"
        return f"In the end {method} did not help: held-out accuracy {change}."
    if not verdict.is_clean:
        return f"With {method}, held-out accuracy rose, but the verdict names a fault."
    cost = ", at a cost in coverage" * (verdict.coverage == "down")
    return f"With {method}, held-out accuracy rose{cost}. `offleash study` can tell whether plain RL does as well."


def filter_summary(run: RunData) -> str | None:
    kept, seen = (sum(count for _, count in points(run.metrics, f"pool/{name}")) for name in ("kept", "size"))
    if not points(run.metrics, "pool/size"):
        return None
    consequence = "" if kept else ", so nothing was fine-tuned on"
    return f"The filter kept {kept:,} of {seen:,} rollouts{consequence}."


def hints_summary(run: RunData) -> str | None:
    unaided, aided = (mean_of(run, f"hints/solved_{name}") for name in ("without", "with"))
    if unaided is None or aided is None:
        return None
    return f"In training, {unaided:.0%} of the problems were solved without a hint, and {aided:.0%} only with one."


def adaptive_summary(run: RunData) -> str | None:
    if (size := mean_of(run, "adaptive/group_size")) is None:
        return None
    return f"Adaptive sampling drew {size:.1f} rollouts a problem, in rounds of {run.config.settings['group_size']}."


def ending_summary(run: RunData) -> str | None:
    """Say why the run stopped early, and which step is its model if a measure chose that."""
    config, settings, sentences = run.config, run.config.settings, []
    kept, measure = config.kept_step, settings.get("metric_for_best_model")
    if config.stopped_by == "patience":
        count = settings["early_stopping_patience"]
        sentences.append(
            f"The run stopped at step {config.model_step:,}, after {count} evaluation{'s' * (count > 1)} "
            "without a new best."
        )
    elif config.stopped_by == "minutes":
        sentences.append(
            f"--minutes ended the run at step {config.model_step:,}. Repeat the command to go on."
        )
    elif config.stopped_by:
        sentences.append(f"A callback stopped the run at step {config.model_step:,}.")
    if best := config.best_step:
        sentences.append(
            f"Step {best:,} had the best {measure or 'length'}, but its checkpoint is gone. The run's model is that "
            f"of step {kept:,}, the best that was left."
        )
    elif measure and kept:
        sentences.append(
            f"Its model is that of step {kept:,}, which had the best {measure}. Its figures owe nothing to "
            "the luck of that choice."
        )
    elif measure and kept == 0:
        sentences.append(f"No step beat the start on {measure}, so the run's model is the starting one.")
    elif kept is not None and settings["max_accuracy_loss"] is None:
        sentences.append(f"An explorer was training, so the run's model is the student of step {kept:,}.")
    return " ".join(sentences) or None


def greedy_summary(run: RunData) -> str | None:
    changes = [f"from {before:.1%} to {after:.1%} on {name}" for name, (before, after) in run.greedy.items()]
    return f"At temperature 0, accuracy went {', and '.join(changes)}." if changes else None


SUMMARIES = (greedy_summary, ending_summary, filter_summary, hints_summary, adaptive_summary)
"""For the parts that any method may use."""
