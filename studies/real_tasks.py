"""Turn public data into problems that a 135M model learns in minutes, and verify its replies.

    python studies/real_tasks.py equations MAWPS_TRAIN.csv equations.jsonl
    python studies/real_tasks.py sentences COMMONGEN_TRAIN.parquet sentences.jsonl
    offleash train maxrl --data equations.jsonl --verifier studies/real_tasks.py:right_equation ...

MAWPS is by Koncel-Kedziorski et al. (2016), in the CSV layout of Patel et al.'s SVAMP.
CommonGen is by Lin et al. (2020).
"""

import argparse
import ast
import csv
import json
import operator
import re
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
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
}
_EXAMPLES = [
    ("A shelf holds 14 jars. Ana puts 9 more on it. How many jars are on the shelf?", "14 + 9"),
    ("Each of 6 vans carries 12 crates. How many crates do the vans carry?", "6 * 12"),
    ("A baker had 45 rolls and sold 17. How many rolls are left?", "45 - 17"),
    ("Lee shares 32 stamps evenly among 4 friends. How many stamps does each get?", "32 / 4"),
]
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
_ENDINGS = r"(?:s|es|d|ed|ing|er|ers)?"


def equations(file: Path) -> Iterator[dict[str, Any]]:
    solved = "".join(f"Problem: {problem}\nCalculation: {reply}\n\n" for problem, reply in _EXAMPLES)
    with file.open(encoding="utf-8", newline="") as lines:
        for row in csv.DictReader(lines):
            numbers = [f"{float(each):.10g}" for each in row["Numbers"].split()]
            question = re.sub(r"number(\d+)", lambda slot, own=numbers: own[int(slot[1])], row["Question"])
            question = re.sub(r" ([.,?!]|'s\b|n't\b)", r"\1", question)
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


def sentences(file: Path) -> Iterator[dict[str, Any]]:
    """Yield each set of four or five words whose sentence has a capital and a full stop, as most captions do not."""
    from pyarrow import parquet

    seen = set()
    for row in parquet.read_table(file).to_pylist():
        words, sentence = sorted(row["concepts"]), row["target"].strip()
        if (
            len(words) in (4, 5)
            and sentence[0].isupper()
            and sentence.endswith(".")
            and tuple(words) not in seen
        ):
            seen.add(tuple(words))
            prompt = f"Write one sentence that uses all of these words: {', '.join(words)}."
            yield {"prompt": prompt, "words": words, "demonstration": sentence}


def uses_all_words(completions: list[Any], words: list[list[str]], **_: Any) -> list[float]:
    """A reply is right if it has each word, with any regular ending."""
    texts = (each if isinstance(each, str) else each[-1]["content"] for each in completions)
    return [float(all(_has(text, word) for word in own)) for text, own in zip(texts, words, strict=True)]


def _has(text: str, word: str) -> bool:
    stems = {word, word + word[-1], word.removesuffix("e"), word.removesuffix("y") + "i"}
    return bool(re.search(rf"\b(?:{'|'.join(map(re.escape, stems))}){_ENDINGS}\b", text, re.IGNORECASE))


TASKS = {"equations": equations, "sentences": sentences}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    given = parser.parse_args()
    rows = TASKS[given.task](given.source)
    given.out.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
