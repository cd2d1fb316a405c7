"""This module turns the settings for choosing a run's model into a criterion that its evaluations can serve."""

from collections.abc import Sequence

from offleash.errors import OffleashError
from offleash.records.rollout import TRUE_ACCURACY
from offleash.records.tally import doubling
from offleash.settings import TrainSettings
from offleash.training.selection import Criterion, Highest, MostConcise
from offleash.training.task import Task


def with_default_metric(settings: TrainSettings, eval_sets: Sequence[Task]) -> TrainSettings:
    """Return the settings with the measure that early stopping goes by, so that the run records it."""
    if not settings.early_stopping_patience or settings.metric_for_best_model:
        return settings
    is_graded = all(each.pipeline.verifier for each in eval_sets)
    return settings.model_copy(update={"metric_for_best_model": "pass@1" if is_graded else "reward"})


def criterion_for(settings: TrainSettings, eval_sets: Sequence[Task]) -> Criterion | None:
    if settings.max_accuracy_loss is not None:
        if settings.metric_for_best_model:
            raise OffleashError(
                "--max-accuracy-loss chooses by length, and not by a best measure. Leave it out, or else "
                "--metric-for-best-model and --early-stopping-patience."
            )
        if not any(each.pipeline.verifier for each in eval_sets):
            raise OffleashError(
                "--max-accuracy-loss needs graded evaluations. Give golds, and leave out --no-eval."
            )
        return MostConcise(settings.max_accuracy_loss)
    if not settings.metric_for_best_model:
        return None
    if not (eval_sets and settings.eval_every):
        raise OffleashError("Choosing the best step takes evaluations along the way. Give --eval-every.")
    criterion = Highest.named(settings.metric_for_best_model)
    choosing = [each for each in eval_sets if criterion.eval_set in (None, each.name)]
    known = (
        [name for name in _measures_of(choosing[0]) if all(name in _measures_of(each) for each in choosing)]
        if choosing
        else []
    )
    if criterion.measure not in known:
        offered = (f"{each.name}/{name}" for each in eval_sets for name in _measures_of(each))
        raise OffleashError(
            f"--metric-for-best-model cannot be {settings.metric_for_best_model!r}. "
            f"Choose from {', '.join(known or offered)}. --eval-samples limits the K of pass@K."
        )
    if not all(each.sampling.temperature for each in choosing):
        raise OffleashError(
            "At temperature 0 the best step would be reported by the very samples that chose it. Raise "
            "--eval-temperature, or choose on another set with --metric-for-best-model SET/pass@1."
        )
    return criterion


def _measures_of(eval_set: Task) -> list[str]:
    if eval_set.pipeline.verifier is None:
        return ["reward"]
    checked = [TRUE_ACCURACY] if eval_set.pipeline.true_check else []
    return [*(f"pass@{k}" for k in doubling(eval_set.samples)), *checked]
