"""Writing a run's `config.json`, and naming what has changed when the run is resumed."""

import shutil
import uuid
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from offleash.engine.devices import choose_device
from offleash.engine.models import ModelSource
from offleash.errors import OffleashError
from offleash.loading.engines import Engine
from offleash.methods.registry import AllSettings
from offleash.overthinking_audit.markers import read_markers
from offleash.plan.eval_planning import style_of
from offleash.plan.problem_sets import labels_of
from offleash.plan.recipes import check_kl_penalty, has_own_recipe
from offleash.plan.task_defaults import task_defaults
from offleash.processes import process_count
from offleash.records.files import write_json
from offleash.records.run import FORMAT_VERSION, RunFolder
from offleash.run.method_changes import changes_of, check_changes
from offleash.run.rule_changes import check_rules, rules_of
from offleash.run.samples_file import first_row
from offleash.settings import DataSource, TrainSettings, as_json, flag, stored_defaults, with_later_settings
from offleash.settings.resolving import comparable
from offleash.training.evaluation import provenance_columns
from offleash.training.loop import Ending
from offleash.training.plan import Plan
from offleash.training.progress import Progress
from offleash.training.task import Task

_READ_OTHERWISE = (
    "If you changed them, go back to what it had. If not, the file is now read otherwise than when the run began: "
    "a prompt gains its row's options, system message, history and passage, tests are taken from every column, and "
    "a gold that nothing can match, or that is only a placeholder, is skipped. Nor is a held-out problem trained on "
    "in other wording, as it was in the terminal and bugfix tasks, or by the starting model (--include-trained "
    "allows that). "
    "--dry-run with a new --out shows the prompts. Finish the run with the "
    "Offleash that began it, or start a new one with another --out. It still opens for audit, report and export."
)


def planned_steps(run: RunFolder) -> int | None:
    """Return the steps that a run was laid out for, where extending it must not move its stages or warm-up."""
    if not (run.config_file.exists() and _has_begun(run)):
        return None
    earlier = run.config()
    is_laid_out = len(earlier["stages"]) > 1 or earlier["settings"].get("warmup_ratio")
    return int(earlier["planned_steps"]) if is_laid_out else None


def verifiers_had(run: RunFolder) -> dict[str | None, str]:
    return run.verifiers() if run.is_run() and _has_begun(run) else {}


def defaults_of_task(settings: TrainSettings, run: RunFolder) -> dict[str, Any]:
    """Return the defaults that the run takes from its task. Once it has begun, they keep their stored values."""
    if not (settings.out and run.is_run() and _has_begun(run)):
        return task_defaults(settings)
    earlier = run.config()
    return task_defaults(settings, earlier["settings"], earlier.get("task_defaults", ()))


def with_stored_defaults(settings: TrainSettings, run: RunFolder) -> TrainSettings:
    """Return the settings with the run's own value of each `keep_stored` setting that was not given."""
    if not (settings.out and run.is_run() and _has_begun(run)):
        return settings
    earlier = run.config()
    kept = stored_defaults(settings, earlier["settings"])
    # On another kind of device bfloat16 may be slow or missing, so that device's default applies.
    moved = torch.device(earlier["device"]).type != choose_device(settings.device).type
    if moved and kept.get("precision") == "bfloat16":
        del kept["precision"]
    # A kept value does not count as given, so a recipe that has no use for it does not refuse it.
    return settings.model_construct(settings.model_fields_set, **dict(settings) | kept)


def describe(plan: Plan, source: ModelSource) -> dict[str, Any]:
    """Return all that can be said of a run before its weights load."""
    task, settings = plan.task, plan.settings
    # The markers themselves are stored, so that a run notices when their file has been edited.
    markers = settings.markers and list(read_markers(settings.markers).words)
    pinned = {"template_date": task.prompter.style.get("template_date")}
    return {
        "format_version": FORMAT_VERSION,
        "settings": as_json(settings) | {"model": source.name, "lr": plan.lr, "markers": markers} | pinned,
        "planned_steps": plan.timeline.planned_steps,
        "stages": [
            {
                **{name: getattr(span.stage, name) for name in ("name", "role", "round", "start", "batch")},
                "steps": span.steps,
                "rewards": {reward.name: reward.weight for reward in span.stage.rewards},
            }
            for span in plan.timeline.stages
        ],
        "prompt_style": task.prompter.style,
        "anchor": plan.timeline.reference_step,
        "changes": list(changes_of(plan)),
        "shortens": plan.setup.shortens or settings.max_accuracy_loss is not None,
        "model": {"name": source.name, "revision": source.revision},
        "verifier": task.pipeline.verifier.name if task.pipeline.verifier else None,
        "labels": labels_of(each.pipeline.verifier for each in task.sources),
        "rules": rules_of(plan),
        "data": {
            each.name: {
                "problems": len(each.problems),
                "digest": each.digest,
                "samples": each.samples,
                **each.sampling.described,
                **({"sources": _sources(each)} if each.parts else {}),
            }
            for each in (task, *plan.eval_sets)
        },
        **plan.setup.file_digests,
        "processes": process_count(),
        "threads": torch.get_num_threads(),
        "versions": {package: version(package) for package in ("offleash", "torch", "transformers")},
    }


def _sources(task: Task) -> dict[str, Any]:
    """Return what decides how each source of a mixture is drawn, asked and graded."""
    return {
        name: {
            "problems": len(part.problems),
            "weight": part.weight,
            **{
                key: value
                for key, value in provenance_columns(part).items()
                if key not in part.sampling.described
            },
        }
        for name, part in task.parts.items()
    }


def check_folder(run: RunFolder, config: Mapping[str, Any], plan: Plan, progress: Progress) -> None:
    """Refuse a folder that holds something else, or a run that these settings do not continue."""
    if not run.config_file.exists():
        if run.path.is_file() or any(not entry.name.startswith(".") for entry in run.path.glob("*")):
            raise OffleashError(f"{run.path} is not empty, and is not a run. Give --out a new folder.")
        return
    earlier = run.config()
    if not _has_begun(run):
        return
    before = with_later_settings(AllSettings, as_json(earlier["settings"]))
    now = config["settings"]
    if now["template_date"] and "template_date" not in earlier["settings"]:
        progress.note(f"The chat template prints the date, which stays {now['template_date']} from here on.")
        before["template_date"] = now["template_date"]
    if now["early_stopping_patience"] and not before["metric_for_best_model"]:
        before["metric_for_best_model"] = now["metric_for_best_model"]  # Patience needs a measure.
    on_change = {name: AllSettings.trait(name, "on_change") for name in now}
    if plan.setup.model.adapter or not now["lora_rank"]:
        on_change["lora_alpha"] = "content"  # It shapes only a new adapter.
    if plan.setup.model.adapter:
        on_change["lora_rank"] = "content"
    changed = [
        name
        for name in now
        if on_change[name] not in ("allow", "content") and comparable(before[name]) != comparable(now[name])
    ]
    faults = [
        f"{flag(name)} was {before[name]} and is now {now[name]}"
        for name in changed
        if on_change[name] not in ("rounding", "sampling")
    ]
    if not faults:
        faults = [
            f"the {name} problems or their settings have changed ({', '.join(differing)})"
            for name in {**earlier["data"], **config["data"]}
            if (differing := list(_differences(earlier["data"].get(name), config["data"].get(name))))
        ]
        if faults and earlier.get("rules") != config["rules"]:
            raise OffleashError(f"{run.path} cannot be resumed: {'; '.join(faults)}. {_READ_OTHERWISE}")
    faults = faults or [
        *_changes_in_sources(before["data"], now["data"]),
        *_changes_in_evaluations(run, plan),
    ]
    faults += [
        f"the {flag(name)} have changed"
        for name in plan.setup.file_digests
        if earlier.get(name) != config[name]
    ]
    if faults:
        raise OffleashError(
            f"{run.path} cannot be resumed: {'; '.join(faults)}. Go back to what it had, or give another --out."
        )
    done = max([*run.checkpoints(), run.model_step() or 0])
    if done > now["steps"]:
        raise OffleashError(
            f"{run.path} has taken {done} steps. Give --steps {done} or more, or another --out."
        )
    if len(config["stages"]) > 1 and now["steps"] != (planned := config["planned_steps"]):
        if now["steps"] < planned:
            raise OffleashError(
                f"The stages of {run.path} are laid over {planned} steps. Give --steps {planned} or more, "
                "or another --out."
            )
        progress.note(f"The steps after {planned} go to the last stage, {config['stages'][-1]['name']}.")
    if is_finished(run, plan.settings):
        return  # A finished run is left as it is, whatever has changed around it.
    check_changes(run, earlier, plan)
    stays_in_bfloat16 = before["precision"] == now["precision"] == "bfloat16"
    if stays_in_bfloat16 and earlier["device"] == "cpu" and "bfloat16_rounding" not in earlier:
        raise OffleashError(
            f"{run.path} cannot be resumed as it began: in bfloat16 on a CPU, weights are now rounded so that small "
            "updates show. Finish the run with the Offleash that began it, or start a new one with another --out."
        )
    check_rules(run, earlier, plan, progress)
    # These settings are newer than the penalty's present form, and scale the weights that the check reads.
    scales_weights = plan.settings.adaptive_sampling or plan.settings.mask_truncated_completions
    if has_own_recipe(plan.settings) and not scales_weights:
        check_kl_penalty(run, plan.settings)
    machine = (key for key in ("processes", "threads", "versions") if earlier[key] != config[key])
    if changes := [*map(flag, changed), *machine]:
        cause = (
            "in its random draws" if any(on_change[name] == "sampling" for name in changed) else "by rounding"
        )
        progress.note(
            f"Changed since the run began: {', '.join(changes)}. It will differ {cause} from an unbroken one."
        )


def _differences(before: Any, now: Any, *path: str) -> Iterator[str]:
    if isinstance(before, Mapping) and isinstance(now, Mapping):
        for key in {**before, **now}:
            yield from _differences(before.get(key), now.get(key), *path, key)
    elif before != now and path[-1:] == ("digest",):
        yield "their content"
    elif before != now and not (isinstance(before, Mapping) or isinstance(now, Mapping)):
        yield f"{'/'.join(path)} was {before!r} and is now {now!r}"
    elif before != now:
        yield f"{'/'.join(path) or 'the set'} is {'gone' if now is None else 'new'}"


def _changes_in_evaluations(run: RunFolder, plan: Plan) -> Iterator[str]:
    """Name what would be asked otherwise than in the samples that later evaluations are compared with."""
    for eval_set in plan.eval_sets:
        for file in list(run.evaluations().get(eval_set.name, {}).values())[:1]:
            before, now = (
                {**style_of(row), "template_date": None, "environment": row.get("played_in")}
                for row in (first_row(file) or {}, provenance_columns(eval_set))
            )
            yield from (f"in {eval_set.name}, {each}" for each in _differences(before, now))


def _changes_in_sources(before: Any, now: Any) -> Iterator[str]:
    """Name each setting that has changed within a source of a mixture, where that would make another run."""
    for earlier, later in (
        zip(before, now, strict=False) if isinstance(before, list) and isinstance(now, list) else ()
    ):
        for name in sorted({*earlier, *later} - {"task", "name", "weight"}):
            differs = comparable(earlier.get(name)) != comparable(later.get(name))
            if differs and DataSource.trait(name, "on_change") not in ("allow", "content"):
                yield f"a source's {name} was {earlier.get(name)} and is now {later.get(name)}"


def check_weights(run: RunFolder, engine: Engine, teacher: Engine | None) -> None:
    """Refuse to go on from other weights, or with another teacher, than the run began with."""
    if not (run.config_file.exists() and _has_begun(run)):
        return
    earlier = run.config()
    if earlier["model"]["weights"] != engine.weights:
        name, revision = run.starting_model(), earlier["model"]["revision"]
        pinned = f" at --revision {revision}" if revision and not run.kept_start else ""
        raise OffleashError(
            f"{run.path} began from other weights than these: {name}{pinned}. Give that --model, or another --out."
        )
    if earlier["model"].get("teacher_weights") != (teacher.weights if teacher else None):
        raise OffleashError(
            f"{run.path} began with another teacher: {earlier['settings']['teacher']}. "
            "Give that --teacher, or another --out."
        )


def record(
    run: RunFolder,
    config: Mapping[str, Any],
    engine: Engine,
    teacher: Engine | None,
    device: str,
    progress: Progress,
) -> None:
    model = {**config["model"], "weights": engine.weights, "fast_path": engine.plain_path_reason is None}
    model |= {"teacher_weights": teacher.weights} if teacher else {}
    state: dict[str, Any] = {"id": uuid.uuid4().hex[:16], "model_step": None, "extensions": []}
    if run.config_file.exists():
        earlier = run.config()
        if run.kept_start and Path(model["name"]).resolve() == run.kept_start.resolve():
            model |= {name: earlier["model"][name] for name in ("name", "revision")}
        is_same = (
            all(earlier[key] == config[key] for key in ("settings", "data")) and earlier["model"] == model
        )
        if _has_begun(run) or is_same:
            # What is said of `model/` holds until that is replaced.
            lasting = ("id", "changed_in_memory", "kept_step", "best_step")
            state = {key: earlier[key] for key in lasting if key in earlier}
            state |= {
                "model_step": run.model_step(),
                "extensions": _extensions(run, config["settings"], progress),
            }
        else:
            for folder in (run.evals_folder, run.selection_folder, run.checkpoints_folder):
                shutil.rmtree(folder, ignore_errors=True)
    is_rounded = config["settings"]["precision"] == "bfloat16" and device == "cpu"
    rounding = (
        {"bfloat16_rounding": "nearest" if engine.learner.placement.split else "unbiased"}
        if is_rounded
        else {}
    )
    write_json(run.config_file, {**config, **state, "model": model, "device": device, **rounding})


def record_model(run: RunFolder, ending: Ending) -> None:
    """Note that `model/` is whole, and belongs to the run as it stands."""
    run.update_config(
        model_step=ending.step,
        kept_step=ending.kept_step,
        best_step=ending.best_step,
        stopped_by=ending.stopped_by,
    )


def is_finished(run: RunFolder, settings: TrainSettings) -> bool:
    """Return whether the run has its model, and nothing left to do under these settings."""
    if not (run.is_run() and run.has_current_model()):
        return False
    config = run.config()
    is_out_of_patience = (
        config.get("stopped_by") == "patience"
        and config["settings"]["early_stopping_patience"] == settings.early_stopping_patience
    )
    return is_out_of_patience or run.model_step() == settings.steps


def _extensions(run: RunFolder, settings: Mapping[str, Any], progress: Progress) -> list[list[int]]:
    """Return each step at which --steps has changed, with the --steps that had held until then."""
    earlier, done = run.config(), max(run.checkpoints(), default=0)
    extensions: list[list[int]] = earlier.get("extensions", [])
    if earlier["settings"]["steps"] == settings["steps"] or settings["schedule"] == "constant":
        return extensions
    if not done:
        return []
    until_now = next((steps for at, steps in extensions if at >= done), earlier["settings"]["steps"])
    rate = next(row["learning_rate"] for row in run.metrics() if row["step"] == done)
    progress.note(
        f"The {settings['schedule']} schedule goes on from the learning rate that it had reached, {rate:.3g}. "
        "For a schedule that starts afresh, give a finished run as --model, with another --out."
    )
    return [*([at, steps] for at, steps in extensions if at < done), [done, until_now]]


def _has_begun(run: RunFolder) -> bool:
    """Return whether the run has taken a step. Until then it has nothing to lose, and may change its settings."""
    return any(run.checkpoints()) or next(run.metrics(), None) is not None or run.model_folder.exists()
