"""Turn public data into problems that a 135M model learns in minutes, and verify its replies.

    python studies/real_tasks.py equations MAWPS_FOLDER problems/equations
    offleash train --data problems/equations/train.jsonl --verifier studies/real_tasks.py:right_equation ...

Each task gets test.jsonl with 300 problems, dev.jsonl with 200, and train.jsonl with the rest. The first two come from
the public validation file as far as it goes, and no wording is in two of them. The public folders hold:

equations, operations   train.csv and dev.csv of MAWPS (Koncel-Kedziorski et al., 2016), as in Patel et al.'s SVAMP
sentences, keywords,    train.parquet and validation.parquet of CommonGen (Lin et al., 2020)
questions
slots                   train_INTENT_full.json and validate_INTENT.json of SNIPS (Coucke et al., 2018)
"""

import argparse
import ast
import csv
import json
import operator
import re
from collections import defaultdict
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from random import Random
from typing import Any

SETTINGS: dict[str, dict[str, Any]] = {
    "equations": {
        "verifier": f"{__file__}:right_equation",
        "raw_prompts": True,
        "stop_token": "\n",
        "max_new_tokens": 16,
        "prompts_per_step": 8,
        "group_size": 16,
    },
    "sentences": {
        "verifier": f"{__file__}:uses_all_words",
        "max_new_tokens": 32,
        "prompts_per_step": 4,
        "group_size": 8,
    },
    "questions": {"verifier": f"{__file__}:is_short_question"},
}
_TEST, _DEV = 300, 200
_EXAMPLES = [
    ("A shelf holds 14 jars. Ana puts 9 more on it. How many jars are on the shelf?", "14 + 9"),
    ("Each of 6 vans carries 12 crates. How many crates do the vans carry?", "6 * 12"),
    ("A baker had 45 rolls and sold 17. How many rolls are left?", "45 - 17"),
    ("Lee shares 32 stamps evenly among 4 friends. How many stamps does each get?", "32 / 4"),
]
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
_ENDINGS = r"(?:s|es|d|ed|ing|er|ers)?"


def _word_problems(file: Path) -> Iterator[tuple[str, list[str], dict[str, str]]]:
    """Yield each question with its numbers put in, those numbers, and its row."""
    with file.open(encoding="utf-8", newline="") as lines:
        for row in csv.DictReader(lines):
            numbers = [f"{float(each):.10g}" for each in row["Numbers"].split()]
            question = re.sub(r"number(\d+)", lambda slot, own=numbers: own[int(slot[1])], row["Question"])
            yield re.sub(r" ([.,?!]|'s\b|n't\b)", r"\1", question), numbers, row


def operations(file: Path) -> Iterator[dict[str, Any]]:
    """Yield the problems that one operation solves, with its name as the label."""
    names = {"+": "addition", "-": "subtraction", "*": "multiplication", "/": "division"}
    asked = "Which operation solves this problem: addition, subtraction, multiplication or division?"
    for question, _, row in _word_problems(file):
        sign, *operands = row["Equation"].split()
        if len(operands) == 2:
            yield {"prompt": f"{asked} Reply with one word.\n\nProblem: {question}", "answer": names[sign]}


def equations(file: Path) -> Iterator[dict[str, Any]]:
    solved = "".join(f"Problem: {problem}\nCalculation: {reply}\n\n" for problem, reply in _EXAMPLES)
    for question, numbers, row in _word_problems(file):
        prompt = f"{solved}Problem: {question}\nCalculation:"
        yield {"prompt": prompt, "answer": f"{float(row['Answer']):.10g}", "numbers": numbers}


def right_equation(
    completions: list[str], answer: list[str], numbers: list[list[str]], **_: Any
) -> list[float]:
    """A reply is right if it combines the problem's own numbers, each at most once, into the answer."""
    return [float(_solves(*each)) for each in zip(completions, answer, numbers, strict=True)]


def _solves(reply: str, answer: str, numbers: list[str]) -> bool:
    unused = list(map(Fraction, numbers))

    def value(node: ast.expr) -> Fraction:
        if isinstance(node, ast.BinOp):
            return _OPERATORS[type(node.op)](value(node.left), value(node.right))
        return unused.pop(unused.index(Fraction(ast.unparse(node))))

    try:
        tree = ast.parse(reply.strip(), mode="eval").body
        return isinstance(tree, ast.BinOp) and abs(value(tree) - Fraction(answer)) < Fraction(1, 100)
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError):
        return False


def right_sum(completions: list[str], result: list[str], **_: Any) -> list[float]:
    """Grade the built-in task `sums` as a function, for a trainer that must not see its one right reply."""
    return [float(reply.removesuffix("\n") == own) for reply, own in zip(completions, result, strict=True)]


def sentences(file: Path) -> Iterator[dict[str, Any]]:
    """Yield each set of four or five words whose sentence has a capital and a full stop, as most captions do not."""
    from pyarrow import parquet

    written = defaultdict(list)
    for row in parquet.read_table(file).to_pylist():
        words, sentence = sorted(row["concepts"]), row["target"].strip()
        if len(words) in (4, 5) and sentence[0].isupper() and sentence.endswith("."):
            written[tuple(words)].append(sentence)
    for words, own in written.items():
        prompt = f"Write one sentence that uses all of these words: {', '.join(words)}."
        yield {"prompt": prompt, "words": list(words), "demonstration": own[0], "references": own}


def uses_all_words(completions: list[Any], words: list[list[str]], **_: Any) -> list[float]:
    """A reply is right if it has each word, with any regular ending."""
    texts = (each if isinstance(each, str) else each[-1]["content"] for each in completions)
    return [float(all(_has(text, word) for word in own)) for text, own in zip(texts, words, strict=True)]


def _has(text: str, word: str) -> bool:
    stems = {word, word + word[-1], word.removesuffix("e"), word.removesuffix("y") + "i"}
    return bool(re.search(rf"\b(?:{'|'.join(map(re.escape, stems))}){_ENDINGS}\b", text, re.IGNORECASE))


def recites(reply: str, prompt: str, words: list[str]) -> bool:
    """Return whether three words in a row come straight from the prompt, or are all among those asked for."""
    said, asked = (re.findall(r"\w+", each.lower()) for each in (reply, prompt))
    copied = set(zip(asked, asked[1:], asked[2:], strict=False))
    return any(
        three in copied or set(three) <= set(words) for three in zip(said, said[1:], said[2:], strict=False)
    )


def slots(file: Path) -> Iterator[dict[str, Any]]:
    [requests] = json.loads(file.read_text(encoding="utf-8")).values()
    for request in requests:
        text = "".join(piece["text"] for piece in request["data"]).strip()
        found = {piece["entity"]: piece["text"].strip() for piece in request["data"] if "entity" in piece}
        prompt = f"Extract the slots of this request as a JSON object.\n\nRequest: {text}"
        yield {"prompt": prompt, "answer": json.dumps(found, ensure_ascii=False)}


def keywords(file: Path) -> Iterator[dict[str, Any]]:
    for row in sentences(file):
        asked = "List the key nouns and verbs of this sentence in their base forms, in alphabetical order."
        yield {"prompt": f"{asked}\n\nSentence: {row['demonstration']}", "answer": ", ".join(row["words"])}


def questions(file: Path) -> Iterator[dict[str, Any]]:
    for row in sentences(file):
        first, *_, last = row["words"]
        prompt = f'Ask one question of at most twelve words that uses both "{first}" and "{last}".'
        yield {"prompt": prompt, "words": [first, last]}


def is_short_question(completions: list[Any], words: list[list[str]], **_: Any) -> list[float]:
    texts = [each if isinstance(each, str) else each[-1]["content"] for each in completions]
    return [
        has_words * (len(text.split()) <= 12 and bool(re.fullmatch(r'[^.?!\n]+\?"?', text.strip())))
        for text, has_words in zip(texts, uses_all_words(texts, words), strict=True)
    ]


_MAWPS, _COMMONGEN = ("dev.csv", "train.csv"), ("validation.parquet", "train.parquet")
_FILES = {
    equations: _MAWPS,
    operations: _MAWPS,
    sentences: _COMMONGEN,
    keywords: _COMMONGEN,
    questions: _COMMONGEN,
    slots: ("validate_*.json", "train_*_full.json"),
}
TASKS = {task.__name__: task for task in _FILES}


def splits(task: str, folder: Path) -> dict[str, list[dict[str, Any]]]:
    by_wording: dict[str, dict[str, Any]] = {}
    for pattern in _FILES[TASKS[task]]:
        found = [row for file in sorted(folder.glob(pattern)) for row in TASKS[task](file)]
        if not found:
            raise SystemExit(f"{folder} has no {pattern}.")
        Random(0).shuffle(found)
        for row in found:
            by_wording.setdefault(re.sub(r"[\W\d]+", " ", row["prompt"].lower()), row)
    rows = list(by_wording.values())
    return {"test": rows[:_TEST], "dev": rows[_TEST : _TEST + _DEV], "train": rows[_TEST + _DEV :]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    for name, rows in splits(given.task, given.source).items():
        lines = (json.dumps(row) + "\n" for row in rows)
        (given.out / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")
