"""Selecting the rollouts for the report's browser, within a size limit however long the run is."""

import heapq
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any

from offleash.answers import gold_text
from offleash.audits.prose import shared_openings, without_opening
from offleash.audits.samples import shortened
from offleash.records.problem import prompt_text
from offleash.records.rollout import TEACHER

BUDGET_BYTES = 3_000_000
"""The training rollouts may take this many bytes, and the evaluations as many again."""
_MOST_IN_A_GROUP, _MOST_MESSAGES = 16, 40
_LONGEST_TEXT, _LONGEST_TITLE, _ROOM_FOR_A_TITLE = 4000, 100, 200

Rows = Iterable[Mapping[str, Any]]


@dataclass(frozen=True)
class Selection:
    groups: list[str]
    """Each as JSON that is safe inside a script element."""
    shown: int
    total: int


def select(sources: Iterable[tuple[str, Rows]], *, follow_problems: bool) -> Selection:
    """Choose whole groups, by a hash of their problem and step, until the size limit is reached.

    With `follow_problems`, keep the same problems at every step.
    """
    kept: list[tuple[int, int, str, int, str]] = []
    size = total = 0
    threshold = -(2**64)
    for order, (source, step, rows) in enumerate(_groups(sources)):
        first = list(islice(rows, _MOST_IN_A_GROUP))
        total += len(first) + sum(1 for _ in rows)
        of_problem, of_group = (
            zlib.crc32(ascii(parts).encode()) for parts in (first[0]["id"], (first[0]["id"], step))
        )
        priority = -((of_problem << 32) + of_group if follow_problems else of_group)
        if priority > threshold:
            encoded = _encoded(source, step, first)
            heapq.heappush(kept, (priority, order, encoded, len(first), prompt_text(first[0]["prompt"])))
            size += len(encoded) + _ROOM_FOR_A_TITLE
            while size > BUDGET_BYTES:
                threshold, _, dropped, *_ = heapq.heappop(kept)
                size -= len(dropped) + _ROOM_FOR_A_TITLE
    kept.sort(key=lambda entry: entry[1])
    openings = shared_openings([entry[4] for entry in kept])
    titles = (_as_json(without_opening(prompt, openings[prompt])[:_LONGEST_TITLE]) for *_, prompt in kept)
    groups = [f'{{"title":{title},{entry[2][1:]}' for title, entry in zip(titles, kept, strict=True)]
    return Selection(groups, sum(entry[3] for entry in kept), total)


def _groups(sources: Iterable[tuple[str, Rows]]) -> Iterator[tuple[str, int, Iterator[Mapping[str, Any]]]]:
    for source, rows in sources:
        for (step, *_), group in groupby(
            rows, lambda row: (row.get("step", 0), row["id"], row.get("key", "").rpartition("-")[0])
        ):
            yield source, step, group


def _episode(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return the messages before an episode's last reply, and any feedback.

    Each message is a pair of whether the model wrote it and its text.
    """
    # In any other row, `opening`, `history` and `feedback` would be the user's own columns.
    if not ("played_in" in row or "turns" in row):
        return {}
    messages = [{"role": "user", "content": row.get("opening") or _hint(row)}, *row.get("history", ())]
    each = max(200, _LONGEST_TEXT // len(messages))
    before = [
        [one["role"] == "assistant", shortened(one["content"], each)] for one in messages if one["content"]
    ]
    extras = {"before": before[-_MOST_MESSAGES:], "feedback": shortened(row.get("feedback") or "", 600)}
    return {name: value for name, value in extras.items() if value}


def _hint(row: Mapping[str, Any]) -> str:
    """Return the start that a training rollout was given, which is shown apart from what the model wrote."""
    return str(row.get("hint", "")) if "turns" in row else ""


def _encoded(source: str, step: int, rows: list[Mapping[str, Any]]) -> str:
    group = {
        "source": source,
        "step": step,
        "stage": "teacher" if rows[0].get("role") == TEACHER else rows[0].get("stage"),
        "told": shortened(rows[0].get("privileged") or "", _LONGEST_TEXT) if "role" in rows[0] else "",
        "id": rows[0]["id"],
        "prompt": shortened(prompt_text(rows[0]["prompt"]), _LONGEST_TEXT),
        "gold": gold_text(rows[0]["answer"])[:200],
        "rollouts": [
            {
                "text": shortened(row["completion"].removeprefix(_hint(row)), _LONGEST_TEXT),
                **_episode(row),
                **{name: row.get(name) for name in ("outcome", "reward", "tokens")},
            }
            for row in rows
        ],
    }
    return _as_json(group)


def _as_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")
