"""Where the user names no verifier, a file's golds decide. Every command decides here."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from offleash.answers.golds import AnswerType, answer_type, gold_items
from offleash.answers.labels import LabelSet, label_key
from offleash.answers.puzzles import read_puzzle
from offleash.grading.suites import holds_tests
from offleash.grading.verifiers.golds import IFEVAL_KEYS
from offleash.grading.verifiers.json_value import json_in_gold
from offleash.grading.verifiers.label import as_label
from offleash.records.problem import Problem
from offleash.replies.tool_calls import calls_in_gold

Kind = Literal["puzzles", "tool calls", "no calls", "JSON", "text", "options", "numbers or formulas", "other"]

_VERIFIERS = {"puzzles": "countdown", "tool calls": "tool-call", "JSON": "json"}
_NEARLY_ALL = 0.9
"""A few broken rows do not make a file mixed."""
_MOST_LABELS, _MOST_SEEN_ONCE = 200, 0.2
"""The share of golds that occur once estimates how often a new problem's gold would be a new one."""
_ENOUGH_FOR_MATH, _MOST_WORDS, _SHOWN_LABELS = 300, 12, 6
_WORD = re.compile(r"[^\W\d_]{2}|[^\W\d_a-zA-Z\u0370-\u03ff]")
_FORMULA = re.compile(
    r"[\\^={}<>]|^\W*\d[\d.,]*(?:$|\W|[a-z]{1,2}\b)|\w\(|\w ?[+*] ?\w|/\d|\b[a-z]{1,2} ?[-/] ?[a-z]\b"
    r"|\b(?:pi|ln|log|sin|cos|tan|sqrt)\b(?![ _]?[a-z]{2})"
)
# These objects hold a gold and its spellings, and are no reply to give.
_WRAPPER_KEYS = {"target", "targets", "answer", "answers", "value", "text", "ground_truth", "style"}
_ONLY_IN_WRAPPERS = {"aliases", "answer_start", "spans"}


@dataclass(frozen=True)
class Choice:
    verifier: str
    reason: str

    def sentence(self, name: str) -> str:
        return f"The verifier of {name} is {self.verifier}, since {self.reason}."


def choose_verifier(problems: Iterable[Problem]) -> Choice:
    kinds, labels, questions = _survey(problems)
    if not kinds:
        return Choice("math", "there are no golds")
    [(kind, count)], nearly_all = kinds.most_common(1), _NEARLY_ALL * kinds.total()
    if kind in _VERIFIERS and count >= nearly_all:
        return Choice(_VERIFIERS[kind], f"its golds are {kind}")
    if labels.total() >= nearly_all and _are_labels(labels, questions):
        found = list(LabelSet(labels).by_key.values())
        shown = ", ".join(found[:_SHOWN_LABELS]) + ", …" * (len(found) > _SHOWN_LABELS)
        return Choice("label", f"its golds are {len(found)} labels ({shown})")
    if kinds.keys() == {"text"}:
        return Choice("exact", "its golds are free text")
    return Choice(
        "math", f"its golds are {kind if len(kinds) == 1 and kind != 'other' else 'of mixed kinds'}"
    )


def _survey(problems: Iterable[Problem]) -> tuple[Counter[Kind], Counter[str], list[str]]:
    """Count the kinds of gold and the possible labels, once for each distinct problem, and keep the first prompts."""
    kinds, labels, seen = Counter[Kind](), Counter[str](), set[int]()
    questions: list[str] = []
    for problem in problems:
        asked = problem.prompt or problem.columns.get("id", problem.origin)
        if problem.answer is None or (key := hash(str((asked, problem.answer)))) in seen:
            continue
        seen.add(key)
        kinds[_kind_of(problem)] += 1
        if (label := as_label(problem.answer)) and (label in labels or len(labels) <= 10 * _MOST_LABELS):
            labels[label] += 1
        if len(seen) <= _ENOUGH_FOR_MATH:
            questions.append(_text_of(problem))
        elif 2 * kinds["numbers or formulas"] > len(seen) and not 0 < len(labels) <= _MOST_LABELS // 2:
            break  # A large file of maths need not be read twice. A few numbers may yet be among labels.
    # A gold that calls nothing says so only beside golds that do.
    if without_calls := kinds.pop("no calls", 0):
        kinds["tool calls" if kinds["tool calls"] else "JSON" if kinds["JSON"] else "other"] += without_calls
    return kinds, labels, questions


def labels_among(problems: Iterable[Problem]) -> Iterator[str]:
    return filter(None, (as_label(problem.answer) for problem in problems))


def _kind_of(problem: Problem) -> Kind:
    gold = problem.answer
    if read_puzzle(gold):
        return "puzzles"
    if holds_tests(gold):
        return "other"
    held = json_in_gold(problem.ground_truth if isinstance(problem.ground_truth, list) else gold)
    asks_for_json = held is not None and "json" in _text_of(problem).lower()
    if (calls := calls_in_gold(gold)) is not None and not (asks_for_json and not held):
        return "tool calls" if calls or problem.tools else "no calls"
    if held is not None and (kind := _kind_of_json(held, asks_for_json)):
        return kind
    kinds = set(map(_kind_of_text, gold_items(gold)[0]))
    # Among a name's aliases there may be a code or a number.
    return "text" if "text" in kinds else kinds.pop() if len(kinds) == 1 else "other"


def _kind_of_json(held: Any, asks_for_json: bool) -> Kind | None:
    """Return None for a list or an object that only holds a gold's parts or spellings."""
    objects = [each for each in (held if isinstance(held, list) else [held]) if isinstance(each, dict)]
    keys = {str(key).lower() for each in objects for key in each}
    if keys.intersection(IFEVAL_KEYS):
        return "other"
    is_wrapper = keys & _ONLY_IN_WRAPPERS or (keys and keys <= _WRAPPER_KEYS and gold_items(held)[0])
    return "JSON" if asks_for_json or (objects and not is_wrapper) else None


def _kind_of_text(gold: str) -> Kind:
    if answer_type(gold) in (AnswerType.LETTERS, AnswerType.YES_OR_NO):
        return "options"
    if _FORMULA.search(gold) or not _WORD.search(gold):
        return "numbers or formulas"
    return "text" if len(gold.split()) <= _MOST_WORDS else "other"


def _are_labels(golds: Counter[str], questions: Sequence[str]) -> bool:
    """Labels are a few words that recur, or that every prompt lists. One of them may be `404` or `C++`."""
    counts = Counter[str]()
    for gold, count in golds.items():
        counts[label_key(gold)] += count
    if not 2 <= len(counts) <= _MOST_LABELS:
        return False
    kinds = Counter(map(_kind_of_text, LabelSet(golds).by_key.values()))
    if not kinds["text"] or kinds["numbers or formulas"] > kinds.total() / 3:
        return False
    seen_once = sum(count == 1 for count in counts.values())
    are_listed = all(key in text for text in map(label_key, questions) for key in counts)
    return are_listed or seen_once <= _MOST_SEEN_ONCE * counts.total()


def _text_of(problem: Problem) -> str:
    return "\n".join(str(message["content"]) for message in problem.messages)
