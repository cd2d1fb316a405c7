"""Finding where the work ends. Until then, a value that equals the final answer is not yet the answer.

The value may be one step, such as a first root that equals the sum of the roots, or one case of a search.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from offleash.overthinking_audit.arrival import Answer, is_called_the_answer
from offleash.overthinking_audit.spans import Span

_VALUE = r"-?\d[\d./]{0,9}(?<!\.)"
_NAMED_CASE = re.compile(
    rf"\b(?:for|if|when|with|at|try(?:ing)?|test(?:ing)?|check(?:ing)?|tak(?:e|ing)|suppose|about|case)\b[^.=\n]{{0,20}}?"
    rf"\b(?P<name>[a-z]) ?(?:=|is|equals) ?(?P<value>{_VALUE})"
    rf"|^\W{{0,9}}(?P<label>[a-z]) ?= ?(?P<labelled>{_VALUE})\W{{0,3}}(?::|gives|yields|works|fails)"
    r"|\bcase (?P<number>\d{1,3}|[a-z]\b|i{2,3}\b)"
)
_REMAINING = re.compile(
    r"\b(?:other|remaining|rest of the|next|further|larger|smaller|neighbou?ring) (?:\w+ )?"
    r"(?:cases?|values?|pairs?|options?|choices?|candidates?|possibilit(?:y|ies)|solutions?|roots?|endpoints?"
    r"|divisors?|factors?|combinations?|splits?|ones)\b|\bthe (?:others|rest)\b"
    r"|\b(?:does|do|is|gives?) (?:any )?better\b|\bbeats?\b"
)
_ASKS_FOR_A_SEARCH = re.compile(
    r"\b(?:largest|smallest|greatest|least|maximum|minimum|maximal|minimal|best|cheapest"
    r"|fewest|highest|lowest|longest|shortest|(?:the|at) most|which|find all)\b"
)
_GOES_OVER = (
    r"double[- ]?check|re-?check|verif|recalculat|recomput|confirm|again\b|make sure|alternatively"
    r"|(?:another|different) (?:way|method|approach)|mistake|correct"
)
_RECHECKS = re.compile(rf"\b(?:{_GOES_OVER})")
_GOES_BACK = re.compile(rf"\b(?:{_GOES_OVER}|wait\b|answer)")
# "Let me check the other factor" takes up new work.
_CHECKS = re.compile(
    rf"\b(?:{_GOES_OVER}|recap|more time|second (?:way|method|approach)|plug|substitut\w+ (?:it|back|gives)"
    r"|check(?! (?:them|those|the (?:other|remaining|second|next))))"
)
_SUPPOSES = re.compile(r"\b(?:maybe|perhaps|might|could|would|if|unless|whether|suppose)\b|\?")
_PAUSES = re.compile(r"\b(?:wait|hmm+|hold on|actually|check)\b")
_WORK_LEFT = re.compile(
    r"\bthere(?: is| are|'s) (?:(?!no )\w+ ){0,2}(?:more|others?|another|also|still|a second)\b"
    r"|\b(?:still|also) (?:need|have to|must)\b|\b(?:i|we) (?:forgot|missed|left out|haven't|have not|must also)\b"
    r"|(?:\bnot|n't) (?:yet |quite )?(?:done|finished)\b|\b(?:only|just) (?:one of|the first|part of)\b"
    r"|\b(?:remains?|left) to be\b|\bremain\.|\bmore to go\b|(?:not|n't) forget\b|\bneed\b.{0,60}\b(?:as well|too)\."
    r"|(?<!no )\b(?:more|other|remaining|second|next) (?:\w+ )?(?:factor|root|solution|zero|term|case|branch)"
)
_ADDS = re.compile(r"\b(?:also|too|then (?:he|she|they|the|there))\b")
_A_PART = re.compile(
    r"\b(?:first|second|third|one|another)(?= (?!way|method|approach)(?:[a-z]+ ){1,2}(?:is|gives|yields)\b[^,;]*$)"
    r"|\bso far\b"
)
_NOT_AN_OPERAND = r"(?![\w(]|[.,/]\d| ?[-−+*×÷/^] ?[\d$(]| (?:plus|minus|times|divided)\b)"
_RESULT = re.compile(
    r"(?:=|\b(?:is|are|that's|equals|gives?|gets?|ha(?:s|ve)|makes?|making|leaves|leaving|so))[ $*\\(]{0,4}"
    rf"(-?\d(?:[,./]?\d){{0,15}}){_NOT_AN_OPERAND}"
)
_ASSIGNED = re.compile(rf"\b([a-z]) ?= ?({_VALUE}){_NOT_AN_OPERAND}")
_CALCULATION = re.compile(r"(?<![\d.])\d[-−+*×÷/ ().\d]{2,80}+= ?")
_BEFORE_THE_LAST_SENTENCE = re.compile(r"\A.*[.!?]\s+(?=\S)", re.DOTALL)
_NUMBER = re.compile(r"\d+")
_SENTENCES_AHEAD, _LONGEST_CLAUSE = 4, 200


@dataclass(frozen=True)
class Work:
    """A trace's reasoning and its question, both in lower case, with its final answer."""

    text: str
    question: str
    answer: Answer
    sentence_at: Callable[[int, int], Span]

    def end_from(self, first: Span) -> int:
        """Return where the answer is reached, given the first span that has its value as a result."""
        value = first
        while sign := self._sign_of_more_steps(value):
            index = bisect_left(self._values, (max(sign[0], value[1]), 0))
            if index == len(self._values):
                return self._end_of_cases(sign[1])
            following = self._values[index]
            # The best case may come first, and a search's checks may precede its conclusion.
            if self._is_case(value[1]) and _RECHECKS.search(self.text, sign[1], following[0]):
                return self._end_of_cases(sign[1])
            value = following
        return self._end_of_cases(value[1])

    def _sign_of_more_steps(self, value: Span) -> Span | None:
        """Return the text which shows that this value was only a step, if there is any.

        That text calls it a part, says that work is left, works on to a new result, or builds the answer on it.
        """
        if is_called_the_answer(self.text, value[0]):
            return None
        start, end = self.sentence_at(value[1] - 1, 0)
        own = self.text[max(start, value[0] - _LONGEST_CLAUSE) : value[1]]
        if (part := _A_PART.search(own)) and part[0] not in self._asked and self._values[-1:] > [value]:
            return value[1], value[1]
        variables = {name for name, number in _ASSIGNED.findall(own) if self.answer.equals(number)}
        paused = supposing = False
        for sentence, stop in islice(self._sentences(value[1]), _SENTENCES_AHEAD + 1):
            if _CHECKS.search(sentence):
                return None
            span = stop - len(sentence), stop
            paused, supposing = (
                paused or bool(_PAUSES.search(sentence)),
                supposing or bool(_SUPPOSES.search(sentence)),
            )
            if self._builds_on_answer(sentence) and not self._builds_on_answer(own):
                return span
            if supposing:
                continue
            # "So there are 10 more shirts" only restates an answer of 10.
            if _WORK_LEFT.search(sentence) and (paused or not any(self.answer.mentions(sentence))):
                return stop, stop
            if any(
                name in variables and not self.answer.equals(to) for name, to in _ASSIGNED.findall(sentence)
            ):
                return span
            # After a "wait", a new result is the same sum done another way, unless something new goes into it.
            goes_on = not paused or _ADDS.search(sentence) or _any_within(self._givens, end, stop)
            if stop > end and goes_on and _any_within(self._new_results, *span):
                return span
        return None

    def _builds_on_answer(self, sentence: str) -> bool:
        """Return whether a calculation has the answer as an operand and as its result, as 3 - 1 + 1 = 3 has."""
        starts = {start for start, _ in self.answer.mentions(sentence)}
        return any(
            each.end() in starts and not starts.isdisjoint(range(each.start() - 1, each.end()))
            for each in _CALCULATION.finditer(sentence)
        )

    def _is_case(self, arrival: int) -> bool:
        start, end = self.sentence_at(arrival - 1, 2)[0], self.sentence_at(arrival - 1, 0)[1]
        return self._is_search or bool(_NAMED_CASE.search(self.text[start:end]))

    def _end_of_cases(self, arrival: int) -> int:
        """Return the end of the case analysis around the offset `arrival`, or `arrival` if there is none."""
        if not self._is_case(arrival):
            return arrival
        text, (start, position) = self.text, self.sentence_at(arrival - 1, 0)
        tried = _cases(text[:position])
        # A sentence in the same words with other numbers is one more case.
        shape, said = _NUMBER.sub("0", text[start:position]).strip(), {text[start:position].strip()}
        # In a search, a sentence whose last number is new is a case too, until the model starts to re-check.
        is_searching, seen = self._is_search, set(_NUMBER.findall(f"{self.question} {text[:position]}"))
        end, sentences_without = arrival, 0
        for spaced, stop in self._sentences(position):
            sentence = spaced.strip()
            new_cases = _cases(sentence) - tried
            is_parallel = sentence not in said and _NUMBER.sub("0", sentence) == shape
            is_searching = is_searching and not _GOES_BACK.search(sentence)
            is_new_case = is_searching and not seen.issuperset(_NUMBER.findall(sentence)[-1:])
            seen.update(_NUMBER.findall(sentence))
            if new_cases or is_new_case or is_parallel or _REMAINING.search(sentence):
                tried |= new_cases
                said.add(sentence)
                end, sentences_without = stop, 0
            elif (sentences_without := sentences_without + 1) == _SENTENCES_AHEAD:
                break
        return end

    def _sentences(self, position: int) -> Iterator[tuple[str, int]]:
        """Yield each sentence from this offset on, with its end."""
        while (stop := self.sentence_at(position, 0)[1]) > position:
            yield self.text[position:stop], stop
            position = stop

    @cached_property
    def _values(self) -> list[Span]:
        """Return the last span in each sentence that has the answer's value as a result, even a given one."""
        return list(
            {self.sentence_at(span[0], 0): span for span in self.answer.results(self.text, "")}.values()
        )

    @cached_property
    def _new_results(self) -> list[int]:
        """Return the offsets at which values other than the answer are first given as results."""
        firsts: dict[str, int] = {}
        for found in _RESULT.finditer(self.text):
            firsts.setdefault(found[1].replace(",", ""), found.start(1))
        return [start for number, start in firsts.items() if not self.answer.equals(number)]

    @cached_property
    def _givens(self) -> list[int]:
        """Return the offsets at which the question's numbers are first used."""
        firsts: dict[str, int] = {}
        for found in _NUMBER.finditer(self.text):
            firsts.setdefault(found[0], found.start())
        return sorted(firsts[number] for number in _NUMBER.findall(self.question) if number in firsts)

    @cached_property
    def _asked(self) -> str:
        return _BEFORE_THE_LAST_SENTENCE.sub("", self.question)

    @cached_property
    def _is_search(self) -> bool:
        return bool(_ASKS_FOR_A_SEARCH.search(self.question))


def _any_within(offsets: list[int], start: int, end: int) -> bool:
    return bisect_left(offsets, start) < bisect_left(offsets, end)


def _cases(text: str) -> set[tuple[str, str]]:
    """Return each variable with the value that a case gives it."""
    return {
        (case["name"] or case["label"] or "case", case["value"] or case["labelled"] or case["number"])
        for case in _NAMED_CASE.finditer(text)
    }
