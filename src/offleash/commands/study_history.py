"""Going on with a study after an upgrade: it keeps the defaults that it began with, and never mixes algorithms."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from offleash.commands import study_jobs
from offleash.plan.defaults import offered_by_task
from offleash.run.changes import CHANGES, FINISH_AS_BEGUN, changes_since
from offleash.settings import EvalSettings, HeldOutSettings
from offleash.settings.comparing import Mismatch, refuse_mismatches, within
from offleash.studies.design import Design, Variant
from offleash.studies.folder import StudyFolder

_SHARED_BY_ARMS = {*EvalSettings.model_fields, *HeldOutSettings.model_fields}


def check_changes(design: Design, variants: Sequence[Variant], folder: StudyFolder) -> None:
    """Refuse a study that would compare runs from before a change to a method with runs from after it."""
    today = {change.key for change in CHANGES}
    keys = {
        (variant.name, seed): set(begun.changes) if (begun := folder.beginning(variant, seed)) else today
        for variant in variants
        for seed in design.seeds
    }
    if (in_all := today.intersection(*keys.values())) == today:
        return
    before: list[Mismatch] = []
    after: set[str] = set()
    for variant in variants:
        with ExitStack() as stack:
            steps = design.budget.steps_of(variant) or folder.steps.get(variant.name)
            for change in changes_since(in_all, study_jobs.plan_of(variant, steps, stack)):
                older = [seed for seed in design.seeds if change.name not in keys[variant.name, seed]]
                if older:
                    before += within(f"{variant.name}, which began seed {older[0]} before this", [change])
                if len(older) < len(design.seeds):
                    after.add(change.name)
    mixed = [each for each in before if each.name in after]
    refuse_mismatches(folder.path, mixed[:1], f"Newer runs could not be compared with it. {FINISH_AS_BEGUN}")


def as_begun(design: Design, variants: Sequence[Variant], folder: StudyFolder) -> list[Variant]:
    """Return each variant with the beginning that its new runs are to be like.

    A new arm takes from another arm the verifiers and, on the same model, the defaults that shape the evaluation.
    """
    begun = {}
    for variant in variants:
        of_seeds = [each for seed in design.seeds if (each := folder.beginning(variant, seed))]
        if of_seeds:
            begun[variant.name] = next((each for each in of_seeds if each.settings), of_seeds[0])

    def shared_by(variant: Variant) -> dict[str, Any]:
        settings = study_jobs.settings_of(variant)
        of_task = offered_by_task(settings, settings.task, settings.recipe)
        return {
            name: value
            for name, value in begun[variant.name].settings.items()
            if name in _SHARED_BY_ARMS - settings.given().keys()
            and (name in of_task or settings.trait(name, "keep_stored"))
        }

    def with_beginning(variant: Variant) -> Variant:
        if variant.name in begun or not begun:
            return replace(variant, like=begun.get(variant.name))
        shared: dict[str, Any] = {}
        for other in variants:
            if other.name in begun and other.options.get("model") == variant.options.get("model"):
                shared |= shared_by(other)
        return replace(variant, like=replace(next(iter(begun.values())), settings=shared, origins={}))

    return list(map(with_beginning, variants))
