"""Comparing several runs in one page, for `offleash report`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offleash.audits.across_runs import SharedProblems, aligned, differing_settings, on_shared_problems
from offleash.audits.caveats import Caveat, led_by
from offleash.audits.graded_alike import REGRADED, corrected_verifier, grading_alike
from offleash.audits.layout import ReadingOptions
from offleash.audits.reading import Note, judged_step, read_evaluation
from offleash.audits.samples import Side
from offleash.commands import caveats
from offleash.errors import OffleashError
from offleash.methods.registry import AllSettings
from offleash.records.display import Displayed
from offleash.records.run import RunFolder
from offleash.reports.page import check_page_name
from offleash.reports.runs_page import results_table, write_runs_page


@dataclass(frozen=True, repr=False)
class ComparisonResult(Displayed):
    report: Path
    runs: list[str]
    shared: SharedProblems | None
    settings: dict[str, dict[str, Any]]
    """Each setting that differs, with its value in each run."""
    warnings: Sequence[str]
    caveats: Sequence[Caveat] = ()

    def summary(self) -> list[tuple[str, object]]:
        results = []
        if self.shared:
            table = results_table(self.shared)
            for name, _, *cells in table.rows:
                figures = zip(table.header[2:], cells, strict=True)
                results.append((name, ", ".join(f"{heading} {cell}" for heading, cell in figures if cell)))
        return [
            ("report", self.report),
            ("caveats", led_by(self.caveats)),
            *results,
            ("settings that differ", ", ".join(self.settings)),
        ]


def compare_runs(
    folders: Sequence[str | os.PathLike[str]], html: str | os.PathLike[str] | None
) -> ComparisonResult:
    if html is None:
        raise OffleashError("The page for several runs belongs to none of them. Name it with --html FILE.")
    page = Path(html).expanduser()
    check_page_name(page)
    paths = [Path(os.path.normpath(Path(each).expanduser().absolute())) for each in folders]
    if len(set(paths)) < len(paths):
        raise OffleashError("One of the runs is given twice. Give each once.")
    runs = dict(zip(_short_names(paths), map(RunFolder, paths), strict=True))
    settings = differing_settings(runs, AllSettings)
    notes: dict[str, None] = {}
    shared, found = _results(runs, notes.setdefault)
    write_runs_page(page, runs, shared, settings, list(notes), found)
    return ComparisonResult(page, list(runs), shared, settings, list(notes), found)


def _results(runs: Mapping[str, RunFolder], note: Note) -> tuple[SharedProblems | None, list[Caveat]]:
    steps = {name: step for name, run in runs.items() if (step := judged_step(run)) is not None}

    def read(options: ReadingOptions) -> dict[str, Side]:
        return {name: read_evaluation(runs[name], step, options, note) for name, step in steps.items()}

    sides = read(options := ReadingOptions())
    if verifier := sides and corrected_verifier(list(sides.values())):
        note(REGRADED.format(verifier))
        sides = read(options := grading_alike(list(sides.values()), verifier, options))
    own: dict[str, list[Caveat]] = {}
    for name, run in runs.items():
        if name not in sides or not any(each.graded for each in sides[name].problems.values()):
            note(f"{name} has no graded evaluation to compare.")
        step = steps.get(name, run.logged_steps())
        own[name] = caveats.of_run(run, step, options, {step: sides[name]} if name in sides else {})
    found = [each.of(name) for name in runs for each in own[name]]
    if not (compared := aligned(sides, note)):
        return None, found
    first, *others = compared
    of_pairs = [
        each.of(f"{name} against {first}")
        for name in others
        for each in caveats.of_samples(compared[first], compared[name], [*own[first], *own[name]])
    ]
    return on_shared_problems(compared, steps), [*of_pairs, *found]


def _short_names(paths: Sequence[Path]) -> list[str]:
    """Name the runs by as few of their last folders as tell them apart."""
    for depth in range(1, max(len(path.parts) for path in paths) + 1):
        names = ["/".join(path.parts[-depth:]) for path in paths]
        if len(set(names)) == len(names):
            break
    return names
