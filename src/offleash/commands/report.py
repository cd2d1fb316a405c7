"""`offleash report` builds a run's page from the general sections and those of the methods."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import overload

from pydantic import TypeAdapter, ValidationError

from offleash.audits.caveats import details
from offleash.audits.comparison import Audit
from offleash.audits.concision import Concision, concision_of
from offleash.audits.drift import drift_of
from offleash.audits.reading import evaluated_steps
from offleash.audits.rewards_only import RewardAudit
from offleash.audits.tallying import pooled_tally
from offleash.commands import caveats
from offleash.commands.audit import audit
from offleash.commands.compare_runs import ComparisonResult, compare_runs
from offleash.errors import OffleashError
from offleash.methods.hints.report import hints_section
from offleash.methods.registry import METHODS
from offleash.records.config import RunConfig
from offleash.records.display import Displayed
from offleash.records.files import whole_rows
from offleash.records.run import RunFolder
from offleash.records.tally import Tally, tally
from offleash.reports import reply_sections, sections
from offleash.reports.browser import select
from offleash.reports.charts import Series, line_chart
from offleash.reports.page import RunData, Section, chart_section, check_page_name, write_page
from offleash.reports.summaries import SUMMARIES
from offleash.tracing import page as trace_page
from offleash.tracing.findings import TraceResult
from offleash.training.selection import CheckpointSelector, Highest


@dataclass(frozen=True, repr=False)
class ReportResult(Displayed):
    report: Path
    audit: Audit | None
    """None until the run has been evaluated twice, with grades."""
    concision: Concision | None = None
    warnings: Sequence[str] = ()
    summaries: Sequence[str] = ()
    """How the run ended, and whether each of its methods helped."""
    reward_audit: RewardAudit | None = None
    """Takes the place of `audit` where there is no verifier."""

    def summary(self) -> list[tuple[str, object]]:
        judged = self.audit or self.reward_audit
        return [
            ("report", self.report),
            ("verdict", judged and judged.verdict.headline),
            *(("summary", each) for each in self.summaries),
        ]


_Path = str | os.PathLike[str]


@overload
def report(run: _Path, *, html: _Path | None = None) -> ReportResult: ...


@overload
def report(run: Sequence[_Path], *, html: _Path | None = None) -> ReportResult | ComparisonResult: ...


def report(run: _Path | Sequence[_Path], *, html: _Path | None = None) -> ReportResult | ComparisonResult:
    """Write a run's `report.html` from what its folder holds now, or for a list of runs a page that compares them.

    `train` writes the first by itself. `html` puts the page elsewhere.

    Example:
        print(offleash.report("runs/sums").report)
        comparison = offleash.report(["runs/grpo", "runs/dapo"], html="comparison.html")
        print(comparison.settings)  # Those in which the runs differ.
    """
    runs = [run] if isinstance(run, str | os.PathLike) else list(run)
    if not runs:
        raise OffleashError("Give report a run, or several to compare.")
    if len(runs) > 1:
        return compare_runs(runs, html)
    folder = RunFolder(Path(runs[0]).expanduser())
    return write_report(folder, folder.report_file if html is None else Path(html).expanduser())


def write_report(folder: RunFolder, path: Path, *, live: bool = False) -> ReportResult:
    config = folder.config()
    check_page_name(path)
    metrics = list(folder.metrics())
    judged, without = _audit_of(folder, config)
    result, of_rewards = (judged, None) if isinstance(judged, Audit) else (None, judged)
    concision = concision_of(folder, result)
    steps = evaluated_steps(folder)
    ends = {step: pooled_tally(folder, step) for step in (*steps[:1], *steps[-1:])}
    greedy = _greedy_accuracies(folder) if config.settings["eval_greedy"] else {}
    data = RunData(config, metrics, result, greedy)
    of_methods = [section for method in METHODS for build in method.sections if (section := build(data))]
    if judged:
        found = judged.verdict.caveats
        warnings = details(found)
    else:
        found = caveats.of_run(folder, config.kept_step_or(len(metrics)))
        warnings = [" ".join(filter(None, (each.headline, each.detail))) for each in found]
    summarisers = (*SUMMARIES, *(each for method in METHODS for each in method.summaries))
    summaries = [summary for summarise in summarisers if (summary := summarise(data))]
    evaluations = (
        (name, whole_rows(file)) for name, files in folder.evaluations().items() for file in files.values()
    )
    training = [("training", whole_rows(folder.rollouts_file))]
    write_page(
        path,
        f"{config.recipe_name} on {Path(config.model.name).name}",
        _subtitle(config, len(metrics), result),
        [
            sections.verdict(judged, summaries) if judged else sections.no_verdict(without, found, summaries),
            reply_sections.replies(judged) if judged else None,
            reply_sections.drift(
                judged.drift if judged else drift_of(folder, config.kept_step_or(len(metrics)))
            ),
            sections.measures(ends, metrics),
            sections.concision(concision, metrics) if concision else None,
            *(section for section in of_methods if section.leads),
            sections.rewards(metrics, of_rewards),
            sections.learning(metrics, result),
            sections.sources(data),
            selection_section(folder),
            hints_section(data),
            *(section for section in of_methods if not section.leads),
            sections.pass_at_k(result, _exact(folder)) if result else None,
            sections.support(result) if result else None,
            sections.entropy(metrics, result),
            *_latest_trace(folder),
            sections.rollouts(
                select(evaluations, follow_problems=True), select(training, follow_problems=False)
            ),
            sections.settings(config),
        ],
        live=live,
    )
    return ReportResult(path, result, concision, warnings, summaries, of_rewards)


def _audit_of(run: RunFolder, config: RunConfig) -> tuple[Audit | RewardAudit | None, str]:
    if len(config.data) == 1:
        return None, "This run does not evaluate."
    if len(evaluated_steps(run)) < 2:
        return None, "The run has not been evaluated since training began."
    try:
        return audit(run.path), ""
    except OffleashError as error:
        ungraded = "Without a verifier, nothing says which answers are correct."
        return None, str(error) if config.verifier else ungraded


def _latest_trace(run: RunFolder) -> list[Section]:
    try:
        trace = TypeAdapter(TraceResult).validate_json(run.trace_file.read_bytes())
    except (OSError, ValidationError):
        return []
    if all(max(each.probe_rates) != max(run.checkpoints(), default=0) for each in trace.runs):
        trace.warnings.append(
            "The run has gone on since this trace. Trace it again to cover the later steps."
        )
    return trace_page.sections(trace, run.path)


def _greedy_accuracies(run: RunFolder) -> dict[str, list[float]]:
    found = {}
    for name in run.evaluations() if run.has_current_model() else ():
        ends = [tally(whole_rows(run.greedy_file(name, when))).pass_at_k for when in ("before", "after")]
        if all(ends):
            found[name] = [each[1] for each in ends]
    return found


def _exact(run: RunFolder) -> dict[int, Tally]:
    """Return the exact figures by step, if every evaluation set has them."""
    sets = run.evaluations().values()
    first_rows = (next(whole_rows(files[min(files)]), {}) for files in sets)
    if not all("solution_probabilities" in row for row in first_rows):
        return {}
    return {
        step: tally(row for files in sets for row in whole_rows(files[step])) for step in evaluated_steps(run)
    }


def _subtitle(config: RunConfig, steps: int, result: Audit | None) -> str:
    settings = config.settings
    parts = [
        config.data_name,
        f"{steps:,} steps"
        if steps == settings["steps"] or config.stopped_by
        else f"{steps:,} of {settings['steps']:,} steps so far",
    ]
    if result:
        kind = "problems, trained ones included," if settings.get("include_trained") else "unseen problems"
        parts.append(
            f"judged at step {result.history[-1].step:,} on {result.problems:,} {kind} × {result.k:,} samples"
        )
    return " · ".join(parts)


def selection_section(run: RunFolder) -> Section | None:
    config = run.config()
    if not (name := config.settings["metric_for_best_model"]):
        return None
    criterion = Highest.named(name)
    tallies = CheckpointSelector(run, criterion).tallies()
    values = [(step, value) for step, each in tallies.items() if (value := criterion.value(each)) is not None]
    series = [
        Series("evaluations", "trained", values),
        Series("kept", "gained", [point for point in values if point[0] == config.kept_step]),
    ]
    about = "These evaluations choose the model. The best of several is partly luck, so the verdict does not use it."
    chart = line_chart(name, series, shares=criterion.measure != "reward")
    return chart_section("selection", "Choosing the model", about, [chart])
