"""`offleash train`"""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offleash.audits.comparison import Audit
from offleash.engine.learner import Learner
from offleash.engine.models import (
    checkpoint_activations,
    choose_device,
    load_model,
    make_trainable,
    quiet_progress_bars,
)
from offleash.engine.policy import FastPolicy
from offleash.engine.weights import fingerprint, save_model
from offleash.records.files import explaining_disk_errors, locked, replacing_folder, whole_rows
from offleash.records.run import RunFolder
from offleash.records.tally import Tally, tally
from offleash.reports.progress import TerminalProgress
from offleash.settings import TrainSettings, resolve
from offleash.training.loop import Callback, Loop
from offleash.workflows import run_config
from offleash.workflows.courses import DryRun, dry_run
from offleash.workflows.engines import explaining_engine_errors, start_engine
from offleash.workflows.planning import make_plan
from offleash.workflows.report import report


@dataclass(frozen=True)
class TrainResult:
    run: Path
    model: Path
    steps: int
    evaluations: dict[str, dict[int, Tally]]
    """By set, and then by step."""
    metrics: list[dict[str, Any]]
    """A row for each step."""
    report: Path
    audit: Audit | None
    """None where the run has no graded evaluations."""


def train(
    recipe: str,
    *,
    config: str | os.PathLike[str] | None = None,
    tokenizer: Any = None,
    callbacks: Sequence[Callback] = (),
    quiet: bool = False,
    **options: Any,
) -> TrainResult | DryRun:
    """Train a model, or go on with the run in `out`.

    The options are the flags of `offleash train`, with underscores. `model` may also be a loaded model,
    `data` a list of dicts or a `Dataset`, and `verifier` and `reward` functions. Each callback gets each
    step's metrics.
    """
    settings = resolve(TrainSettings, config, {**options, "recipe": recipe})
    device = choose_device(settings.device)
    with ExitStack() as stack:
        progress = stack.enter_context(TerminalProgress(quiet))
        run = RunFolder((settings.out or Path()).expanduser())
        planned_steps = (run_config.planned_steps(run) if settings.out else None) or settings.steps
        plan, source = make_plan(settings, planned_steps, tokenizer, progress, stack)
        described = run_config.describe(plan, planned_steps, source)
        if settings.out:
            run_config.check_folder(run, described, progress)
        if settings.dry_run:
            return dry_run(source, (plan.course, *plan.exams), plan.timeline.spans)

        stack.enter_context(explaining_disk_errors(run.path))
        stack.enter_context(explaining_engine_errors())
        run.path.mkdir(parents=True, exist_ok=True)
        stack.enter_context(locked(run.path / ".lock", run.path))
        progress.working("loading the model", 0, 0)
        model = load_model(source, device)
        weights = fingerprint(model)
        model = make_trainable(model, source, settings.lora_rank, settings.lora_alpha, settings.seed)
        policy, sampler = start_engine(model, plan.course.prompter.stop_ids, settings, progress)
        if settings.activation_checkpointing:
            checkpoint_activations(policy.language_model)
        run_config.record(run, described, weights, str(device), isinstance(policy, FastPolicy))
        learner = Learner(
            policy,
            temperature=settings.temperature,
            batch_tokens=settings.batch_tokens or (512 if device.type == "cpu" else 8192),
            max_grad_norm=settings.max_grad_norm,
            weight_decay=settings.weight_decay,
            beta2=settings.adam_beta2,
        )
        Loop(plan, run, learner, sampler, progress).run(callbacks)
        with replacing_folder(run.model_folder) as folder, quiet_progress_bars():
            save_model(policy, source.tokenizer, folder)
        progress.working("writing the report", 0, 0)
        page = report(run.path)

    evaluations = {
        name: {step: tally(whole_rows(file)) for step, file in files.items()}
        for name, files in run.evaluations().items()
    }
    return TrainResult(
        run.path, run.model_folder, settings.steps, evaluations, list(run.metrics()), page.report, page.audit
    )
