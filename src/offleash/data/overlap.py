"""Detecting duplicate problems despite their wording, so that none is both trained on and held out.

Two problems are the same if
- they have one id; or
- their questions are equal but for a system message, letter case, Unicode form and common instructions; or
- they have one gold, and one question is the other with a few more sentences, without numbers, at either end.
They must also have the same tools, and in an environment start from the same state.
Only hashes are compared, so the time is linear.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple, Protocol

from offleash.answers import gold_text
from offleash.answers.notation import tidy
from offleash.answers.numbers import read_number
from offleash.data.instructions import has_quantity, is_instruction, sentences_of
from offleash.records.problem import Problem, Schema
from offleash.records.tool_use import tool_context

_MOST_ADDED_SENTENCES = 3
_MOST_REPEATS = 3
_ROWS_SEARCHED_FOR_TEMPLATE = 1000


class ProblemHashes(NamedTuple):
    whole: tuple[int, ...]
    """Each identifies the whole problem."""
    parts: tuple[int, ...]
    """Each identifies a shorter question, which may be this one without an added instruction."""


@dataclass
class ProblemIndex:
    """Holds the problems' hashes, and none of their text."""

    whole: set[int] = field(default_factory=set)
    parts: set[int] = field(default_factory=set)

    def add(self, problems: Iterable["ProblemHashes | ProblemIndex"]) -> "ProblemIndex":
        for problem in problems:
            self.whole.update(problem.whole)
            self.parts.update(problem.parts)
        return self

    def __contains__(self, problem: ProblemHashes) -> bool:
        # Two questions that merely share a part are different problems.
        return not (
            self.whole.isdisjoint(problem.whole)
            and self.whole.isdisjoint(problem.parts)
            and self.parts.isdisjoint(problem.whole)
        )

    def __bool__(self) -> bool:
        return bool(self.whole)


def id_hashes(problem_id: str) -> ProblemHashes:
    return ProblemHashes((_hash("id", problem_id),), ())


class _Environment(Protocol):
    tools: Sequence[Schema]
    uses_seed: bool

    def initial_state(self, problem: Problem) -> str: ...


def hashes_of(problems: Sequence[Problem], environment: _Environment) -> list[ProblemHashes]:
    """Pass one file's problems together, so that their shared template is found."""
    template = _template_sentences(problems)
    hashes, questions = [], []
    variants: dict[int, set[str]] = {}
    ambiguous = set()
    for problem in problems:
        state, gold, sentences = environment.initial_state(problem), _gold(problem), _question(problem)
        if problem.tools and not environment.tools:
            state += tool_context(problem.messages, problem.tools)
        hashes.append(_hashes_with_gold(problem, state, gold, sentences, template))
        questions.append(question := _hash(state, *sentences))
        # If a file gives one question several golds, the letter case or system message must decide the answer.
        seen = variants.setdefault(question, set())
        seen.add(gold or _system_message(problem))
        if len(seen) > (1 if gold else _MOST_REPEATS):
            ambiguous.add(question)

    rows = Counter(questions)
    for index, question in enumerate(questions):
        if environment.uses_seed and rows[question] > _MOST_REPEATS:
            # The environment generates the problem from a seed, which is derived from the id.
            hashes[index] = id_hashes(problems[index].id)
        elif question not in ambiguous:
            hashes[index] = ProblemHashes((*hashes[index].whole, question), hashes[index].parts)
    return hashes


def _hashes_with_gold(
    problem: Problem, state: str, gold: str, sentences: list[str], template: set[str]
) -> ProblemHashes:
    """Return all of a problem's hashes but that of its question alone."""
    whole, parts = [_hash("id", problem.id)], []
    bare = [sentence for sentence in sentences if sentence not in template] or sentences
    numbered_template = any(map(has_quantity, template.intersection(sentences)))
    if gold:
        scope = f"{state} {gold}\0"
        whole.append(_hash(scope, *sentences))
        parts += [_hash(scope, *part) for part in _shorter_questions(problem, sentences)]
        if bare != sentences:
            # One text under two templates is one problem only if the templates add no numbers.
            if numbered_template:
                parts.append(_hash(scope, *bare))
            else:
                whole.append(_hash(scope, *bare))
    elif bare != sentences and not numbered_template:
        parts.append(_hash(state, *bare))
    return ProblemHashes(tuple(whole), tuple(parts))


def _question(problem: Problem) -> list[str]:
    """Return the sentences of the conversation, without its system message, prefilled reply and instructions."""
    if isinstance(problem.prompt, str):
        return _without_instructions(problem.prompt)
    turns = [message for message in problem.prompt if message["role"] not in ("system", "developer")]
    if len(turns) > 1 and turns[-1]["role"] == "assistant":
        turns.pop()
    return _without_instructions("\n".join(str(message["content"]) for message in turns or problem.prompt))


def _without_instructions(text: str) -> list[str]:
    sentences = sentences_of(text)
    return [sentence for sentence in sentences if not is_instruction(sentence)] or sentences


def _shorter_questions(problem: Problem, sentences: list[str]) -> Iterator[list[str]]:
    """Yield the question without sentences at its ends that could be instructions, and without worked examples."""
    before, after = _removable(sentences[:-1]), _removable(sentences[:0:-1])
    for start in range(before + 1):
        for end in range(len(sentences) - after, len(sentences) + 1):
            if 0 < end - start < len(sentences):
                yield sentences[start:end]
    asked = [message["content"] for message in problem.messages if message["role"] == "user"]
    if len(asked) > 1:
        yield _without_instructions(str(asked[-1]))


def _removable(sentences: Sequence[str]) -> int:
    count = 0
    for sentence in sentences[:_MOST_ADDED_SENTENCES]:
        if sentence.endswith("?") or has_quantity(sentence):
            break
        count += 1
    return count


def _template_sentences(problems: Sequence[Problem]) -> set[str]:
    """Return the sentences that more than half of the rows have."""
    sample = problems[:: len(problems) // _ROWS_SEARCHED_FOR_TEMPLATE + 1]
    questions = {tuple(_question(problem)) for problem in sample}
    counts = Counter(sentence for question in questions for sentence in set(question))
    return {sentence for sentence, count in counts.items() if count > max(2, len(questions) / 2)}


def _system_message(problem: Problem) -> str:
    return "\n".join(str(message["content"]) for message in problem.messages if message["role"] == "system")


def _gold(problem: Problem) -> str:
    return "" if problem.answer is None else _plain_gold(gold_text(problem.answer))


@lru_cache(maxsize=2**16)
def _plain_gold(gold: str) -> str:
    if gold.isdecimal() or len(gold) > 200:
        return gold
    tidied = tidy(gold)
    number = read_number(tidied)
    return str(number.value) if number else tidied.replace(" ", "").casefold()


def _hash(*parts: str) -> int:
    encoded = " ".join(parts).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(encoded, digest_size=8).digest())
