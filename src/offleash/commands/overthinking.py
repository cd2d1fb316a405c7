"""`offleash overthinking` finds and measures the patterns of overthinking in samples."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offleash.audits.layout import ReadingOptions
from offleash.audits.reading import as_run, judged_step
from offleash.data.formats.tables import Source, source_name
from offleash.data.layouts.table import batches
from offleash.errors import OffleashError
from offleash.overthinking_audit import page as overthinking_page
from offleash.overthinking_audit.counting import LengthCounter
from offleash.overthinking_audit.markers import read_markers
from offleash.overthinking_audit.measuring import Figures, TotalsByStep, examine
from offleash.overthinking_audit.mining import MarkerMiner, MinedWord, marker_file, markers_among
from offleash.overthinking_audit.reading import TraceReader
from offleash.overthinking_audit.tables import headline
from offleash.overthinking_audit.user_patterns import Choice, with_patterns
from offleash.records.display import Displayed
from offleash.records.files import explaining_disk_errors, replacing
from offleash.replies.reasoning import has_reasoning_block
from offleash.reports.page import check_page_name

_TRACES_AT_ONCE = 64


@dataclass(frozen=True, kw_only=True, repr=False)
class OverthinkingResult(Displayed, Figures):
    """The figures for all traces together, and for each `by` value."""

    step: int | None
    """If the traces are of several steps, every figure but those by step is of this one."""
    unit: str
    """Of the lengths: `tokens` or `words`."""
    tokenizer: str | None
    by: dict[str, dict[str, Figures]]
    """By column, and then by the column's value."""
    mined: list[MinedWord] | None
    markers_file: Path | None
    report: Path | None
    warnings: list[str]

    def summary(self) -> list[tuple[str, object]]:
        return [
            ("traces", f"{self.traces:,}"),
            ("finding", headline(self, self.unit, self.step)),
            ("report", self.report),
        ]


def overthinking(
    samples: Source,
    *,
    by: str | Sequence[str] | None = None,
    tokenizer: Any = None,
    markers: str | os.PathLike[str] | Iterable[str] | None = None,
    pattern: Choice | Iterable[Choice] = (),
    mine: str | os.PathLike[str] | None = None,
    html: str | os.PathLike[str] | None = None,
    completion_column: str | None = None,
    answer_column: str | None = None,
    correct_column: str | None = None,
    verifier: str | Callable[..., Any] | None = None,
    verifier_threshold: float | None = None,
) -> OverthinkingResult:
    """Find the patterns of overthinking in a file of samples, a folder of them, a run or a list of rows.

    Lengths are in words, or in tokens with a `tokenizer`. The options are the flags of `offleash overthinking`.
    `markers` may also be a list, and `pattern` functions.

    Example:
        reply = "<think>2 + 2 = 4. So the answer is 4. Wait, let me check again. Yes, it is 4.</think>4"
        result = offleash.overthinking([{"completion": reply, "answer": "4"}], html="overthinking.html")
        print(result.flagged_share, result.markers_per_trace)
    """
    page, mined_file = (None if each is None else Path(each).expanduser() for each in (html, mine))
    if page:
        check_page_name(page)
    if mined_file and mined_file.exists():
        raise OffleashError(f"{mined_file} exists, and may hold your edits. Give --mine a new name.")
    patterns, counting = with_patterns(pattern), LengthCounter(tokenizer)
    options = ReadingOptions(
        None, correct_column, completion_column, answer_column, verifier, verifier_threshold
    )
    reader = TraceReader(options, [by] if isinstance(by, str) else by, read_markers(markers))

    totals, miner, gallery = TotalsByStep(), MarkerMiner(patterns), overthinking_page.Gallery()
    blank = without_block = 0
    for batch in batches(reader.read(samples), _TRACES_AT_ONCE):
        written = [each for each in batch if each.trace.completion.strip()]
        blank += len(batch) - len(written)
        for sampled, units in zip(
            written, counting.units([each.trace.completion for each in written]), strict=True
        ):
            trace = sampled.trace
            without_block += not has_reasoning_block(trace.completion, trace.in_reasoning)
            finding = examine(trace, patterns, units)
            totals.add(finding, sampled.step, sampled.labels)
            if mined_file:
                miner.add(trace, sampled.problem)
            if page:
                gallery.offer(sampled, finding)
    run = as_run(samples)
    step = judged_step(run) if run else totals.last_of_several_steps()
    whole, parts = totals.figures(step)
    if whole is None:
        at = "" if step is None else f" at step {step:,}"
        problem = f"{source_name(samples)} holds no completions{at}. Give a file with one in each row."
        raise OffleashError(" ".join([problem, *reader.notes]))
    notes = list(reader.notes)
    steps = "" if step is None else " of any step"
    if blank:
        notes.append(f"Empty completions{steps}, which were left out: {blank:,}.")
    if without_block:
        notes.append(
            f"Completions{steps} without a reasoning block, which were searched whole: {without_block:,}."
        )
    mined = miner.words() if mined_file else None
    if mined_file and markers_among(mined or ()):
        with explaining_disk_errors(mined_file), replacing(mined_file) as draft:
            draft.write_text(marker_file(mined or ()), encoding="utf-8")
    elif mined_file:
        notes.append(f"No word sets the overthinking traces apart, so {mined_file} was not written.")
        mined_file = None
    result = OverthinkingResult(
        **vars(whole),
        step=step,
        unit=counting.unit,
        tokenizer=counting.name,
        by={column: values for column, values in parts.items() if by is not None or len(values) > 1},
        mined=mined,
        markers_file=mined_file,
        report=page,
        warnings=notes,
    )
    if page:
        overthinking_page.write(
            page, source_name(samples), result, result.unit, result.by, step, result.warnings, gallery
        )
    return result
