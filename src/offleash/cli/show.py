"""Printing the result of each command."""

import json
import os
import sys
import webbrowser
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from offleash.answers import gold_text
from offleash.audits.caveats import details, led_by
from offleash.reports.tallies import tally_table
from offleash.reports.terminal import console, percent, table, text

if TYPE_CHECKING:
    from offleash.audits.comparison import Audit
    from offleash.audits.concision import Concision
    from offleash.audits.rewards_only import RewardAudit
    from offleash.commands.compare_runs import ComparisonResult
    from offleash.commands.demo import DemoResult
    from offleash.commands.evaluate import EvalResult
    from offleash.commands.export import ExportResult
    from offleash.commands.grade import GradeResult
    from offleash.commands.overthinking import OverthinkingResult
    from offleash.commands.plant import PlantResult
    from offleash.commands.report import ReportResult
    from offleash.commands.study import StudyResult
    from offleash.commands.train import TrainResult
    from offleash.plan.tasks import DryRun
    from offleash.reports.terminal import TextTable
    from offleash.tracing.findings import TraceResult


def say(line: object, style: str = "", stderr: bool = False) -> None:
    console(stderr).print(text(line, style), soft_wrap=True)


def as_json(result: Any) -> None:
    print(json.dumps(asdict(result), default=str))


def trained(result: "TrainResult") -> None:
    for name, ends in result.before_and_after().items():
        console().print(tally_table(name, ends))
    _conclusions(result)
    say(f"Model: {result.model}")
    say(f"Report: {result.report}")


def demonstrated(result: "DemoResult") -> None:
    from offleash.reports.audit_text import print_headline
    from offleash.reports.demo_page import demo_table

    audits = {name: run.audit for name, run in (("GRPO", result.baseline), ("MaxRL", result)) if run.audit}
    assert result.comparison, "the demo's own settings give exact figures"
    _tables(demo_table(audits))
    for name, audit in audits.items():
        print_headline(f"{name}: {audit.verdict.headline}", audit.verdict.caveats, console())
    say(f"MaxRL's model: {result.model}")
    say(f"Report: {result.comparison}")
    # Without a desktop, `webbrowser` would start a text browser and wait for it.
    has_desktop = sys.platform == "darwin" or "DISPLAY" in os.environ or "WAYLAND_DISPLAY" in os.environ
    if has_desktop and sys.stdout.isatty():
        webbrowser.open(result.comparison.resolve().as_uri())


def reported(result: "ReportResult | ComparisonResult") -> None:
    from offleash.commands.compare_runs import ComparisonResult
    from offleash.reports import runs_page
    from offleash.reports.audit_text import print_headline

    if not isinstance(result, ComparisonResult):
        _conclusions(result)
    else:
        if result.settings:
            _tables(runs_page.settings_table(result.runs, result.settings))
        if result.shared:
            _tables(runs_page.results_table(result.shared))
            say(runs_page.ABOUT_DIFFERENCES, "dim")
        print_headline(led_by(result.caveats), result.caveats, console())
    say(f"Report: {result.report}")


def _conclusions(result: "TrainResult | ReportResult") -> None:
    _verdict(result.audit or result.reward_audit)
    _concision(result.concision)
    for summary in result.summaries:
        say(summary)


def audited(result: "Audit | RewardAudit") -> None:
    from offleash.reports.audit_text import print_audit

    print_audit(result, console())


def overthought(result: "OverthinkingResult") -> None:
    from offleash.overthinking_audit import tables as overthinking_tables

    counted = f"the tokens of {result.tokenizer}" if result.tokenizer else result.unit
    say(f"Counted in {counted}." + " --tokenizer counts in tokens." * (result.unit == "words"))
    _tables(*overthinking_tables.tables(result, result.unit, result.by, result.step))
    say(overthinking_tables.KEY, "dim")
    say(overthinking_tables.headline(result, result.unit, result.step), "bold")
    for label, path in (("Markers", result.markers_file), ("Report", result.report)):
        if path:
            say(f"{label}: {path}")


def traced(result: "TraceResult") -> None:
    from offleash.tracing.terminal import print_trace

    print_trace(result, console())
    say(f"Report: {result.report}")


def planted(result: "PlantResult") -> None:
    from offleash.tracing import planted_tables
    from offleash.tracing.terminal import print_checklist

    print_checklist(result.trace, console())
    _tables(*planted_tables.tables(result.trace, result.siblings))
    say(planted_tables.KEY, "dim")
    say(f"\n{result.headline}\n", "bold")
    say(f"Table: {result.table}")
    say(f"Report: {result.report}")
    warn(result.trace)


def exported(result: "ExportResult") -> None:
    say(f"Wrote {result.out}: {result.format}, {result.dtype}, {result.bytes / 1e6:,.1f} MB.")
    say(f"Model card: {result.card}")
    if result.url:
        say(f"Pushed to {result.url}")


def studied(result: "StudyResult") -> None:
    from offleash.reports.audit_text import print_headline
    from offleash.studies import tables as study_tables

    say(study_tables.method(result))
    _tables(study_tables.results(result), study_tables.differences(result), study_tables.spending(result))
    say(study_tables.KEY, "dim")
    print_headline(f"\n{result.primary.headline}", result.caveats, console())
    say("")
    say(f"Table: {result.table}")
    say(f"Report: {result.report}")


def warn(result: Any) -> None:
    """Print the warnings that the result's verdict does not hold."""
    audit = getattr(result, "audit", None) or getattr(result, "reward_audit", None)
    in_the_verdict = details(audit.verdict.caveats) if audit else []
    for warning in getattr(result, "warnings", ()):
        if warning not in in_the_verdict:
            say(warning, "yellow", stderr=True)


def _tables(*tables: "TextTable") -> None:
    for figures in tables:
        console().print(table(figures.header, figures.rows))


def _verdict(audit: "Audit | RewardAudit | None") -> None:
    # It brings scipy, which `grade` need not wait for.
    from offleash.reports.audit_text import print_replies, print_verdict

    if audit:
        print_replies(audit, console())
        print_verdict(audit, console())
        warn(audit)
        say("")


def _concision(concision: "Concision | None") -> None:
    if concision:
        say(concision.headline, "bold")
        for remark in concision.remarks:
            say(remark, "yellow")
        say("")


def evaluated(result: "EvalResult") -> None:
    columns = {**result.by_source, "all" if result.by_source else "": result}
    console().print(tally_table(result.out.name, columns))
    say(f"Samples: {result.out}")


def graded(result: "GradeResult") -> None:
    if result.verifier_choice:
        say(result.verifier_choice, stderr=True)
    unknown = f", and {result.unknown:,} could not be graded" if result.unknown else ""
    say(
        f"{result.correct:,} of {result.samples - result.unknown:,} are correct ({percent(result.accuracy)}){unknown}."
    )
    say(f"Samples: {result.out}")


def dry_run(result: "DryRun") -> None:
    from offleash.reports.progress import reward_lines
    from offleash.settings import as_flags

    say(f"Model: {result.model}")
    say(f"Device: {result.device}")
    say(f"Problems: {', '.join(f'{count:,} {name}' for name, count in result.problems.items())}")
    say(f"Verifier: {result.verifier or 'none'}")
    for line in reward_lines(result.rewards):
        say(line)
    if result.stages:
        say(f"Steps: {', '.join(f'{name}: {steps:,}' for name, steps in result.stages.items())}")
    for origin, values in result.defaults.items():
        say(f"From {origin}: {as_flags(values)}")
    if memory := result.memory:
        parts = [f"{name} {size:,.1f}" for name, size in vars(memory).items() if size and name != "peak"]
        say(f"Memory: about {memory.peak:,.1f} GB a process, by calculation ({', '.join(parts)})")
    say(
        "\nThe first prompt" + f", {result.prompt_tokens:,} tokens" * bool(result.prompt_tokens) + ":", "bold"
    )
    say(result.prompt)
    say(f"Gold: {gold_text(result.answer) or 'none'}", "bold")
    if result.teacher_prompt:
        say("\nThe teacher's:", "bold")
        say(result.teacher_prompt)
    if result.demonstration:
        say(f"Demonstration: {result.demonstration}")
