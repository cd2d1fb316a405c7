"""`offleash trace` ranks the rollouts that taught a behaviour."""

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Unpack

from offleash.commands.next_step import after_a_trace
from offleash.commands.options import TraceOptions
from offleash.commands.report import report
from offleash.engine.distributed.worker_group import WorkerGroup
from offleash.errors import OffleashError
from offleash.loading.engines import run_once
from offleash.records.files import explaining_disk_errors, write_json
from offleash.records.run import RunFolder
from offleash.records.seeds import digest
from offleash.reports.page import check_page_name
from offleash.reports.progress import TerminalProgress
from offleash.settings import RankingSettings, TraceSettings, as_json, read_settings
from offleash.tracing import page as trace_page
from offleash.tracing.behaviours import make_behaviour, make_truth
from offleash.tracing.checklist import checklist, verdict
from offleash.tracing.comparison import across_runs
from offleash.tracing.estimators import ESTIMATORS
from offleash.tracing.findings import TraceResult
from offleash.tracing.ranking import Estimator
from offleash.tracing.traced_run import TraceRequest, trace_run
from offleash.user_code.calling import is_function, load, name_of

Folder = str | os.PathLike[str]


def trace(
    runs: Folder | Sequence[Folder],
    *,
    config: Folder | None = None,
    quiet: bool = False,
    **options: Unpack[TraceOptions],
) -> TraceResult:
    """Rank the rollouts that may have taught a behaviour, and say whether the ranking can be trusted.

    `behavior` is a regular expression or a function. Runs that trained with `sketch=True` and kept many checkpoints
    trace best. The options are the flags of `offleash trace`, with underscores. `estimator` and `truth` may be
    functions too, and `probes` a list of dicts.

    Example:
        result = offleash.trace(["runs/1", "runs/2"], behavior="(?i)as an AI")
        print(result.headline, result.report)
    """
    settings = read_settings(TraceSettings, config, options)
    folders = _checked([runs] if isinstance(runs, str | os.PathLike) else runs)
    page = (settings.html or folders[0].trace_folder / "report.html").expanduser()
    check_page_name(page)
    truth = make_truth(settings.truth) if settings.truth else None
    question = TraceRequest(settings, make_behaviour(settings.behavior), truth, estimator_of(settings))
    if question.estimator == "adam":
        for run in folders:
            if (optim := run.config().settings["optim"]) != "adamw":
                raise OffleashError(f"{run.path} trained with {optim}, not Adam. Give another --estimator.")
    return run_once(lambda workers: _trace(workers, folders, question, page, quiet))


def estimator_of(settings: RankingSettings) -> Estimator:
    choice = settings.estimator
    if isinstance(choice, str) and not is_function(choice):
        if (name := choice.lower().removesuffix("cp")) not in ESTIMATORS:
            raise OffleashError(
                f"--estimator cannot be {choice!r}. Give {', '.join(ESTIMATORS)} or FILE.py:FUNCTION."
            )
        return name
    function = choice if callable(choice) else load(choice)
    if name_of(function) in ESTIMATORS:
        raise OffleashError(
            f"There is already an estimator called {name_of(function)}. Give yours another name."
        )
    return function


def _checked(runs: Sequence[Folder]) -> list[RunFolder]:
    folders, seen = [RunFolder(Path(run).expanduser()) for run in runs], dict[str, Path]()
    if not folders:
        raise OffleashError("Give at least one run to trace.")
    for run in folders:
        config = run.config()
        if not any(run.checkpoints()):
            raise OffleashError(f"{run.path} has no checkpoint yet. Trace it once it has one.")
        # A copy, or a longer run of the same seed, would pass for a repetition.
        first = next(run.metrics(), {})
        problems = config.model_dump(include={"data"})
        identity = digest(config.model.weights, config.settings["seed"], problems, first.get("grad_norm"))
        if identity in seen:
            raise OffleashError(
                f"{seen[identity]} and {run.path} began alike. Give runs with different seeds."
            )
        seen[identity] = run.path
    return folders


def _trace(
    workers: WorkerGroup, folders: Sequence[RunFolder], question: TraceRequest, page: Path, quiet: bool
) -> TraceResult:
    settings = question.settings
    with TerminalProgress(quiet) as progress:
        traced = [trace_run(workers, run, question, progress) for run in folders]
    runs = [each.found for each in traced]
    uses_advantage = settings.form == "weighted" or callable(question.estimator)
    checks = checklist([run.ranked for run in runs if run.ranked], uses_advantage)
    result = TraceResult(
        as_json(settings.behavior),
        checks,
        *verdict(checks, runs),
        runs,
        {
            unit: across_runs([each.means[unit] for each in traced if each.means])
            for unit in ("step", "problem")
        },
        page,
        [f"{each.found.run}: " * (len(runs) > 1) + warning for each in traced for warning in each.warnings],
    )
    result = replace(result, next_step=after_a_trace(result, folders, settings))
    trace_page.write(page, result)
    for run in folders:
        with explaining_disk_errors(run.path):
            write_json(run.trace_file, asdict(result))
        report(run.path)
    return result
