"""Describing a planned run as its `config.json`, and writing that."""

import shutil
import uuid
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from offleash.engine.devices import choose_device
from offleash.loading.engines import Engine
from offleash.overthinking_audit.markers import read_markers
from offleash.plan.problem_sets import labels_of
from offleash.processes import process_count
from offleash.records.config import ProblemsRecord, RunConfig, StageRecord, StartingModel
from offleash.records.run import RunFolder
from offleash.run.changes import CHANGES
from offleash.settings import DEFAULT, as_json
from offleash.training.evaluation import provenance_columns
from offleash.training.plan import Plan
from offleash.training.progress import Progress
from offleash.training.task import Task
from offleash.training.timeline import ScheduledStage

_LASTING = ("id", "changed_in_memory", "kept_step", "best_step")
"""What is said of `model/` holds until that is replaced."""


def describe(plan: Plan) -> RunConfig:
    """Return all that can be said of a run before its weights load."""
    task, settings, model, verifier = plan.task, plan.settings, plan.setup.model, plan.task.pipeline.verifier
    # The markers themselves are stored, so that a run notices when their file has been edited.
    markers = settings.markers and list(read_markers(settings.markers).words)
    pinned = {
        "model": model.name,
        "markers": markers,
        "template_date": task.prompter.style.get("template_date"),
    }
    rules = {f"the {each.name} verifier": each.rules_version for each in verifier.parts} if verifier else {}
    return RunConfig(
        id=uuid.uuid4().hex[:16],
        settings=as_json(settings) | pinned,
        origins={name: origin for name, (_, origin) in settings.layer().items() if origin != DEFAULT},
        model=StartingModel(name=model.name, revision=model.revision),
        stages=list(map(_stage, plan.timeline.stages)),
        planned_steps=plan.timeline.planned_steps,
        reference_step=plan.timeline.reference_step,
        data={each.name: _problems(each) for each in (task, *plan.eval_sets)},
        files=plan.setup.file_digests,
        prompt_style=task.prompter.style,
        verifier=verifier.name if verifier else None,
        labels=labels_of(each.pipeline.verifier for each in task.sources),
        rules=rules | plan.setup.rule_versions,
        changes=[change.key for change in CHANGES],
        shortens=plan.setup.shortens or settings.max_accuracy_loss is not None,
        device=str(choose_device(settings.device)),
        processes=process_count(),
        threads=torch.get_num_threads(),
        versions={package: version(package) for package in ("offleash", "torch", "transformers")},
    )


def _stage(span: ScheduledStage) -> StageRecord:
    names = ("name", "role", "round", "start", "batch", "average_rate")
    own = {name: getattr(span.stage, name) for name in names}
    return StageRecord(
        **own, steps=span.steps, rewards={each.name: each.weight for each in span.stage.rewards}
    )


def _problems(task: Task) -> ProblemsRecord:
    sources = {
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
    return ProblemsRecord(
        problems=len(task.problems),
        digest=task.digest,
        samples=task.samples,
        sources=sources,
        **task.sampling.described,
    )


def record(
    run: RunFolder, config: RunConfig, engine: Engine, teacher: Engine | None, progress: Progress
) -> None:
    """Write the config of a run that is about to take steps, with what it has done so far."""
    loaded = {
        "weights": engine.weights,
        "teacher_weights": teacher.weights if teacher else None,
        "fast_path": engine.plain_path_reason is None,
    }
    model, state = config.model.model_copy(update=loaded), dict[str, Any]()
    if run.config_file.exists():
        earlier = run.config()
        if run.kept_start and Path(model.name).resolve() == run.kept_start.resolve():
            model = model.model_copy(update=earlier.model.model_dump(include={"name", "revision"}))
        if run.has_begun() or (earlier.settings, earlier.data, earlier.model) == (
            config.settings,
            config.data,
            model,
        ):
            state = {name: getattr(earlier, name) for name in _LASTING}
            state |= {
                "model_step": run.model_step(),
                "extensions": _extensions(run, earlier, config, progress),
            }
        else:
            for folder in (run.evals_folder, run.selection_folder, run.checkpoints_folder):
                shutil.rmtree(folder, ignore_errors=True)
    run.write_config(config, model=model, **state)


def _extensions(run: RunFolder, earlier: RunConfig, config: RunConfig, progress: Progress) -> list[list[int]]:
    schedule, done = config.settings["schedule"], max(run.checkpoints(), default=0)
    if earlier.settings["steps"] == config.settings["steps"] or schedule == "constant":
        return earlier.extensions
    if not done:
        return []
    until_now = next((steps for at, steps in earlier.extensions if at >= done), earlier.settings["steps"])
    rate = next(row["learning_rate"] for row in run.metrics() if row["step"] == done)
    progress.note(
        f"The {schedule} schedule goes on from the learning rate that it had reached, {rate:.3g}. "
        "For a schedule that starts afresh, give a finished run as --model, with another --out."
    )
    return [*([at, steps] for at, steps in earlier.extensions if at < done), [done, until_now]]
