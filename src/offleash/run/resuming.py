"""Deciding whether a stored run may go on.

`check_resumable` has every reason to refuse one before its weights load, and `check_weights` the rest. An edit of the
user's own code is no reason: the user knows of it, and `training/regrading.py` grades the stored evaluations again.
Corrected built-in rules come unasked with an upgrade, so they are checked here.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from offleash.errors import OffleashError
from offleash.loading.engines import Engine
from offleash.methods.registry import AllSettings
from offleash.plan.eval_defaults import style_of
from offleash.records.config import RunConfig
from offleash.records.files import whole_rows
from offleash.records.run import RunFolder
from offleash.run.changes import CHANGES, FINISH_AS_BEGUN, READING_HAS_CHANGED, changes_since
from offleash.run.samples_file import first_row
from offleash.settings import GIVEN, DataSource, TrainSettings, flag, with_later_settings
from offleash.settings.comparing import Mismatch, compare, compare_settings, refuse_mismatches, within
from offleash.training.evaluation import provenance_columns
from offleash.training.plan import Plan
from offleash.training.progress import Progress
from offleash.training.regrading import regraded
from offleash.training.rewards.base import RewardMaker, factor_of

_ROLLOUTS_TRIED = 2000
_HASHES = {"digest": "the problems have changed"}


def check_resumable(run: RunFolder, now: RunConfig, plan: Plan, progress: Progress) -> None:
    """Refuse a folder that holds something else, or a run that this plan does not continue."""
    if not run.config_file.exists():
        if run.path.is_file() or any(not entry.name.startswith(".") for entry in run.path.glob("*")):
            raise OffleashError(f"{run.path} is not empty, and is not a run. Give --out a new folder.")
        return
    before = run.config()
    if not run.has_begun():
        return
    # A changed setting may change the problems too, so the first kind of difference is the one to name.
    harmless = refuse_mismatches(run.path, _in_settings(before, now, plan))
    if before.rules != now.rules:
        refuse_mismatches(run.path, _in_problems(before, now), READING_HAS_CHANGED)
    refuse_mismatches(run.path, _in_problems(before, now))
    refuse_mismatches(
        run.path, [*_in_sources(before, now), *_in_evaluations(run, plan), *_in_files(before, now)]
    )
    _check_steps(run, now, progress)
    if is_finished(run, plan.settings):
        return  # A finished run is left as it is, whatever has changed around it.
    refuse_mismatches(run.path, changes_since(before.changes, plan), FINISH_AS_BEGUN)
    unknown = sorted(set(before.changes) - {change.key for change in CHANGES})
    lacking = (Mismatch(key, f"it began after a change that this Offleash lacks: {key}") for key in unknown)
    refuse_mismatches(run.path, lacking, "Upgrade: pip install --upgrade offleash.")
    _check_rules(run, before, now, plan, progress)

    if (date := now.settings["template_date"]) and not before.settings["template_date"]:
        progress.note(f"The chat template prints the date, which stays {date} from here on.")
    machine = [
        key for key in ("processes", "threads", "versions") if getattr(before, key) != getattr(now, key)
    ]
    if changed := dict.fromkeys([*(each.name.partition("/")[0] for each in harmless), *machine]):
        cause = (
            "in its random draws" if any(each.on_change == "sampling" for each in harmless) else "by rounding"
        )
        progress.note(
            f"Changed since the run began: {', '.join(changed)}. It will differ {cause} from an unbroken one."
        )


def check_weights(run: RunFolder, engine: Engine, teacher: Engine | None) -> None:
    if not run.has_begun():
        return
    before = run.config()
    pinned = f" at --revision {before.model.revision}" if before.model.revision and not run.kept_start else ""
    hashes = {
        "weights": f"it began from other weights than these: {run.starting_model()}{pinned}",
        "teacher_weights": f"it began with another teacher: {before.settings.get('teacher')}",
    }
    now = {"weights": engine.weights, "teacher_weights": teacher and teacher.weights}
    refuse_mismatches(run.path, compare(before.model.model_dump(include=set(now)), now, hashes=hashes))


def is_finished(run: RunFolder, settings: TrainSettings) -> bool:
    """Return whether the run has its model, and nothing left to do under these settings."""
    if not (run.is_run() and run.has_current_model()):
        return False
    config = run.config()
    is_out_of_patience = (
        config.stopped_by == "patience"
        and config.settings["early_stopping_patience"] == settings.early_stopping_patience
    )
    return is_out_of_patience or config.model_step == settings.steps


def _in_settings(before: RunConfig, now: RunConfig, plan: Plan) -> Iterator[Mismatch]:
    stored, compared = with_later_settings(AllSettings, before.settings), dict(now.settings)
    for name in now.settings:
        was_left_open = AllSettings.trait(name, "keep_stored") and stored[name] is None
        if was_left_open and now.origins.get(name) != GIVEN:
            del compared[name]
    if plan.settings.early_stopping_patience and stored["metric_for_best_model"] is None:
        compared.pop("metric_for_best_model", None)  # Patience may be added, and needs a measure.
    # An adapter's shape is compared with its weights, and without one alpha has no effect.
    if plan.setup.model.adapter or not plan.settings.lora_rank:
        del compared["lora_alpha"]
    if plan.setup.model.adapter:
        del compared["lora_rank"]
    return compare_settings(AllSettings, stored, compared)


def _in_problems(before: RunConfig, now: RunConfig) -> Iterator[Mismatch]:
    sets = [each.model_dump(include={"data"})["data"] for each in (before, now)]
    for name in {**before.data, **now.data}:
        if name in before.data and name in now.data:
            yield from within(f"the {name} set", compare(sets[0][name], sets[1][name], hashes=_HASHES))
        else:
            yield Mismatch(name, f"the set {name} is {'new' if name in now.data else 'gone'}")


def _in_sources(before: RunConfig, now: RunConfig) -> Iterator[Mismatch]:
    if not (before.training.sources and now.training.sources):
        return
    for name, earlier, later in zip(
        now.training.sources, before.settings["data"], now.settings["data"], strict=False
    ):
        own = {key: later.get(key) for key in sorted({*earlier, *later} - {"task", "name", "weight"})}
        yield from within(f"the source {name}", compare_settings(DataSource, earlier, own))


def _in_evaluations(run: RunFolder, plan: Plan) -> Iterator[Mismatch]:
    """Later evaluations are compared with the first, so they must ask their problems in the same way."""

    def asking(row: Mapping[str, Any]) -> dict[str, Any]:
        return {**style_of(row), "template_date": None, "environment": row.get("played_in")}

    for eval_set in plan.eval_sets:
        if files := run.evaluations().get(eval_set.name):
            first = first_row(files[min(files)]) or {}
            yield from within(
                f"the {eval_set.name} set", compare(asking(first), asking(provenance_columns(eval_set)))
            )


def _in_files(before: RunConfig, now: RunConfig) -> Iterator[Mismatch]:
    hashes = {name: f"the {flag(name)} have changed" for name in now.files}
    return compare({name: before.files.get(name) for name in now.files}, now.files, hashes=hashes)


def _check_steps(run: RunFolder, now: RunConfig, progress: Progress) -> None:
    steps, done = now.settings["steps"], max([*run.checkpoints(), run.model_step() or 0])
    if done > steps:
        raise OffleashError(
            f"{run.path} has taken {done} steps. Give --steps {done} or more, or another --out."
        )
    if len(now.stages) > 1 and steps != (planned := now.planned_steps):
        if steps < planned:
            raise OffleashError(
                f"The stages of {run.path} are laid over {planned} steps. Give --steps {planned} or more, "
                "or another --out."
            )
        progress.note(f"The steps after {planned} go to the last stage, {now.stages[-1].name}.")


def _check_rules(run: RunFolder, before: RunConfig, now: RunConfig, plan: Plan, progress: Progress) -> None:
    """Refuse if corrected rules for grading or overthinking would score the run's latest rollouts otherwise."""
    changed = " and ".join(
        name for name, version in now.rules.items() if before.rules.get(name, 1) != version
    )
    if not changed:
        return
    problems = {problem.id: problem for problem in plan.task.problems}
    logged = (row for row in whole_rows(run.rollouts_file) if row["scores"] and row["id"] in problems)
    rows = [] if plan.settings.regrade else list(deque(logged, maxlen=_ROLLOUTS_TRIED))
    rewards = (reward for span in plan.timeline.stages for reward in span.stage.rewards)
    # Only a reward that scales by fixed rules can score a logged rollout again.
    penalties = [each for each in rewards if not isinstance(each, RewardMaker) and factor_of(each)]
    differing = 0
    for row, rollout in zip(rows, regraded(rows, problems, plan.task), strict=True):
        paid = (each for each in penalties if each.name in row["scores"])
        scored_alike = all([row["scores"][each.name]] == each.score([(rollout,)]) for each in paid)
        differing += rollout.correct != row["correct"] or not scored_alike
    corrected = f"the rules of {changed} have been corrected"
    if differing:
        fault = f"{corrected}, and {differing:,} of its latest {len(rows):,} rollouts now score otherwise"
        remedy = "Give --regrade to go on under today's rules, or another --out."
        refuse_mismatches(run.path, [Mismatch("rules", fault)], remedy)
    same = " They score its latest rollouts as before." if rows else ""
    progress.note(f"Since the run began {corrected}, and they apply from here on.{same}")
