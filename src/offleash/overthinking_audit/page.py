"""The overthinking audit's HTML page, which highlights the flagged spans of some traces."""

import heapq
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

from offleash.audits.samples import shortened
from offleash.overthinking_audit import tables
from offleash.overthinking_audit.measuring import Figures, Finding, by_precedence, is_step
from offleash.overthinking_audit.reading import Sampled
from offleash.overthinking_audit.spans import holds
from offleash.reports.page import Section, write_page
from offleash.reports.terminal import percent

_OF_EACH_KIND, _LONGEST_SHOWN = 8, 30_000
_STYLES = {
    "hedging": "truncated",
    "re-verifying": "trained",
    "switching": "unanswered",
    "looping": "gained",
    "abandoning": "lost",
}


class Gallery:
    """Samples a few traces of each pattern, and a few with none, so that the page stays small."""

    def __init__(self) -> None:
        self._kept: defaultdict[str, list[tuple[int, int, Sampled, Finding]]] = defaultdict(list)
        self._offered = 0

    def offer(self, sampled: Sampled, finding: Finding) -> None:
        self._offered += 1
        priority = zlib.crc32(finding.trace.completion.encode(errors="replace"))
        for kind in [name for name, spans in finding.spans.items() if spans] or [""]:
            push = heapq.heappush if len(self._kept[kind]) < _OF_EACH_KIND else heapq.heappushpop
            push(self._kept[kind], (priority, self._offered, sampled, finding))

    def traces(self) -> list[tuple[Sampled, Finding]]:
        """Return the sampled traces in the order of the input file."""
        kept = {
            order: (sampled, finding) for each in self._kept.values() for _, order, sampled, finding in each
        }
        return [kept[order] for order in sorted(kept)]


def write(
    path: Path,
    name: str,
    whole: Figures,
    unit: str,
    by: tables.By,
    step: int | None,
    warnings: Sequence[str],
    gallery: Gallery,
) -> None:
    figures = {
        "headline": tables.headline(whole, unit, step),
        "tables": tables.tables(whole, unit, by, step),
        "warnings": warnings,
        "key": tables.KEY,
    }
    traces = {
        "legend": [(name, _style(name)) for name in whole.patterns],
        "traces": [_shown(sampled, finding, unit, by) for sampled, finding in gallery.traces()],
    }
    sections = [Section("patterns", "Patterns", figures), Section("traces", "Traces", traces)]
    at = "" if step is None else f" at step {step:,}"
    write_page(path, "Overthinking", f"{name} · {whole.traces:,} traces{at} · counted in {unit}", sections)


def _shown(sampled: Sampled, finding: Finding, unit: str, by: tables.By) -> dict[str, Any]:
    trace = finding.trace
    facts = [
        *([] if sampled.step is None else [f"step {sampled.step:,}"]),
        *(
            f"{column} {value}"
            for column, value in sampled.labels.items()
            if column in by and not is_step(column)
        ),
        {True: "correct", False: "not correct", None: "not graded"}[trace.correct],
        *([f"gold {trace.gold[:100]}"] if trace.gold else ()),
        f"{finding.length:,} {unit}",
        sampled.origin,
    ]
    return {
        "share": percent(sum(finding.amounts.values()) / max(1, finding.reasoning)),
        "styles": [(name, _style(name)) for name, spans in finding.spans.items() if spans],
        "title": (trace.question or trace.reasoning).strip()[:200],
        "question": shortened(trace.question, 2000),
        "facts": " · ".join(facts),
        "pieces": list(_pieces(finding)),
        "left_out": max(0, len(trace.reasoning) - _LONGEST_SHOWN),
        "reply": shortened(trace.reply.strip(), 1500),
    }


def _pieces(finding: Finding) -> Iterator[tuple[str, str | None, str | None, bool]]:
    """Split the reasoning into pieces for highlighting.

    Yield each piece's text, pattern and style, and whether the final answer is first reached at its end.
    """
    text, arrival = finding.trace.reasoning[:_LONGEST_SHOWN], finding.trace.arrival
    edges = {
        0,
        len(text),
        arrival or 0,
        *(edge for spans in finding.spans.values() for span in spans for edge in span),
    }
    names = by_precedence(list(finding.spans))

    def kind(span: tuple[int, int]) -> tuple[str | None, bool]:
        pattern = next((name for name in names if holds(finding.spans[name], span[0])), None)
        is_before_answer = span[0] < (arrival or 0)
        return pattern, is_before_answer

    for (name, _), spans in groupby(pairwise(sorted(edge for edge in edges if edge <= len(text))), kind):
        start, *_, end = (edge for span in spans for edge in span)
        yield text[start:end], name, name and _style(name), end == arrival


def _style(name: str) -> str:
    return _STYLES.get(name, "ink")
