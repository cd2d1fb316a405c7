"""Picking the answer among a sentence's values, by its grammar, the question and the working."""

import re
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from offleash.answers.equations import solved_value
from offleash.answers.notation import as_latex, in_figures, in_symbols, tidy, unwrapped
from offleash.answers.numbers import read_number
from offleash.answers.qualifiers import AFTER_A_VALUE, BEFORE_A_VALUE
from offleash.answers.units import is_direction, measure_of, split_unit
from offleash.answers.values import Value, values_in

_LONGEST_PASSAGE, _LONGEST_CONTEXT = 2000, 4000
_MOST_CANDIDATES = 12
_DIGIT = re.compile(r"\d|\\(?:pi|infty)|\bpi\b")
_LAST_DIGIT = re.compile(r"(?s:.*)[\dπ∞¼-¾⅐-⅞]")
_EMPHASIS = re.compile(r"(?<=\d)\*\*(?=\d)|\*\*|`|(?<![\w*)}])\*(?=[\w$])|(?<=[\w%])\*(?![\w*(\\]| [\d(])")
_SENTENCE_END = re.compile(
    r"(?<!\bMr)(?<!\bMs)(?<!\bMrs)(?<!\bDr)[.!?]\$? +(?![a-z])|(?:\\\]|\$\$|\}) ?(?=[A-Z][a-z])|[。\n]"
)
_AFTERWORD = re.compile(
    r"(?:^|(?<=\. ))[-#*_( \t]{0,6}(?:confidence|notes?|check|reason(?:ing)?|sources?|p\.?s\.?"
    r"|(?:expl[ai]|v[eé]rifi|comproba|prueba|kontroll|erklär|begründ|probe|провер|объясн)\w*)"
    r"(?: level| score)?\** ?:"
    r"|(?:^|(?<=\. ))\([^()\n=]*+=[^()\n]*+\)\.?\s*\Z"
    r"|^(?:let me know|i hope|hope this|feel free|to (?:check|verify|confirm)\**:"
    r"|this (?:matches|checks out)\b)",
    re.IGNORECASE | re.MULTILINE,
)
_FILLER = re.compile(
    r"(?:[\s,:\"'“]|\b(?:about|approximately|approx\.|around|roughly|exactly|precisely|just|only|simply|indeed|still"
    r"|therefore|thus|then|hence|actually|clearly|probably|likely|also|again|now|either|equal to|a total of"
    r"|the (?:number|value|point|interval|set|fraction))(?![a-z])|大?约)*",
    re.IGNORECASE,
)
_JOINED = re.compile(
    r"(?P<comma>[,;] ?| to | )|,? and | ?[或和]者? ?"
    r"|(?: [a-z]+){0,2}?,? \(?or(?: else| maybe| perhaps| possibly| even)? "
    r"|(?: [a-z]+)?,? (?:maybe|perhaps|possibly) "
)
_EXTREME = re.compile(r"\b(?:at (?:least|most)|up to)\b ?", re.IGNORECASE)
_ASKS_EXTREME = re.compile(
    r"least|most|minimum|maximum|fewest|smallest|largest|greatest|need|must", re.IGNORECASE
)

# The words around a value show whether it is the sentence's main result, or only a detail ("in 6 hours").
_CIRCUMSTANCE = re.compile(
    r"(?:\b(?:over|in|for|after|before|within|during|per|each|every|from|at|on|across|among|between|than|into|under"
    r"|out of|all|the|these|those|his|her|their|its|a|an|first|last|next|past|original|initial|with|using"
    r"|step|day|week|month|year|part|grade|page|number|no\.)|[#每第在]|用了|经过) ?$",
    re.IGNORECASE,
)
_PREDICATE = re.compile(
    r"(?:\b(?:is|are|was|were|be|equals?|total of|totals?|makes)|[:是为共剩]|共有|剩下|等于|需要) ?$",
    re.IGNORECASE,
)
_SUBORDINATE = re.compile(
    r"(?:\b(?:because|since|after|before|if|when|given|assuming|although|though|once|while|considering|including"
    r"|as long as|compared (?:to|with)|(?:from|for|by) [a-z]+ing"
    r"|so that|in order to|rounded|to (?!be\b|a total)[a-z]+(?= ))\b|因为|如果)"
    r"(?:(?!\b(?:is|are|then|so|will)\b)[^,;:=])*$",
    re.IGNORECASE,
)
_CONSEQUENCE = re.compile(
    r"\b(?:(?<!or )(?<!do )so(?! that| far)|therefore|thus|hence|for a total|meaning"
    r"|which (?:means|gives|leaves|makes|rounds))\b|所以|因此",
    re.IGNORECASE,
)
_UNIT_LETTER = re.compile(r"((?:^|= ?)[\d.,]+)(?=[mgLlsh](?:\^\{?\d\}?|/[sh])?$)")
_CONDITION = re.compile(
    r"\b(?:when(?:ever)?|if|at(?: [a-z]+)?|after|before|for|where|given"
    r"|(?:us|substitut|plugg|[slp][eu]tt|tak)ing(?: in)?) $",
    re.IGNORECASE,
)
_ASSIGNMENT = re.compile(r"\\?[A-Za-z]+(?:_\S+)? ?= ?[^=]*")
_YIELDS = re.compile(
    r"(?:=|\\approx|(?<!that )\b(?:equals|(?:gives|yields|leaves|produces)(?: us| you| her| him| them)?(?: with)?"
    r"|results in|we (?:get|obtain)))"
    r"(?: (?:an?|the)(?: [a-z]+){1,3} of)? ?$"
)
_OPERATES = re.compile(
    r"^\W*(?:[A-Z][a-z]+ing|Add|Subtract|Multiply|Divide) (?:[^,=]*\b(?:by|from|to|and) )?$"
)
_REPORTS = re.compile(r"(?:\n|\. )\W{0,9}+(?!(?:That|This|It)\b)[^\n.]{0,200}\d")
_IS_SUBJECT = re.compile(r"(?: (?!which|that)[a-z/]+){0,2}? (?:is|are) \W{0,3}\d")
_UNIT_WORDS = re.compile(
    r"(?: (?!(?:a|an|and|as|at|because|but|by|each|for|from|if|in|is|of|on|per|since|so|than|that|to|when|which|with)\b"
    r"|or \W?\d)[A-Za-z/]+(?: per [a-z]+)?(?:\^\{?\d\}?)?){1,3}"
)
# A digit follows, and no prose or bracket does.
_MORE_FORMULA = re.compile(r" ?+(?![(\[,;])(?=.*(?<![-^{])\d)(?:\\[A-Za-z]++|(?![^\W\d_]{2}).)*+")
_GOES_ON = re.compile(r"=|\b(?:so|therefore|thus|hence)\b[^\n.]{0,200}\d|所以|因此", re.IGNORECASE)
_COMPARISON = re.compile(r"(?: [a-z]+)? (?:more|less|fewer) than\b")
_ATTRIBUTE = re.compile(r"-[A-Za-z]{2}")
_NEXT_WORD = re.compile(r" (?!(?:or|if|in|when|depending|perhaps|maybe)\b)([a-z]+)")
_PLURAL = re.compile(r" [a-z]{2,}s\b")
_ORDINAL = re.compile(r"\d(?:st|nd|rd|th)$")
_OPERATOR = r"(?:[-+*/]|\\(?:times|div|cdot)|x |plus|minus|divided by|multiplied by)"
_OPERAND_AFTER = re.compile(
    r"(?![ a-z/]* (?:when|if|at|for|where)(?: [a-z]+)? [a-z] ?=)"
    rf"(?:[ /][A-Za-z/]+){{0,4}}? ?(?:{_OPERATOR} ?[\d$(\\.]|=|equals \W?\d)"
)
_RESULT = re.compile(
    r"(?:=|\\approx|≈|equals)(?:[\s*$€£]|\\[$(]|\\(?:textbf|mathbf)\{)*+"
    r"(-?\d[\d,]*+(?:\.\d+)?+|\.\d++)(?! ?[-+*/×÷] ?[\d($]| \\(?:times|div))"
)
_NUMBER = re.compile(r"\d{1,3}(?:,\d{3})+(?:\.\d{1,30})?|\d{1,30}(?:\.\d{1,30})?|\.\d{1,30}")
_ASKED_UNIT = re.compile(r"\bhow many (?:more |fewer |less |total )?([a-z]+)(?: ([a-z]+))?|多少(\w)|几(\w)")
_ASKED_MEASURE = re.compile(r"\b(?:number of|in|to) (?=([a-z]+))")
_ASKED_SIGN = {"%": re.compile(r"percent"), "$": re.compile(r"how much|cost|price|dollars")}


class Context(NamedTuple):
    """What extraction knows apart from the reply. It never holds the gold's value."""

    question: str = ""
    variables: bool = False
    """Whether the answer may be a formula without a digit."""
    units: bool = False
    """Whether the gold has words after its value, so that those of the answer are wanted too."""


def leading_value(text: str, context: Context) -> str | None:
    """Return the value that the text starts with, as it does after "the answer is"."""
    passage = _Passage(text[:_LONGEST_PASSAGE], "", context)
    filler = _FILLER.match(passage.text)
    start = filler.end() if filler else 0
    if (extreme := _EXTREME.match(passage.text, start)) and _ASKS_EXTREME.search(context.question):
        start = extreme.end()
    first = next(iter(passage.as_lists(passage.values)), None)
    if first is None or first.start > start:
        return None
    if qualifier := AFTER_A_VALUE.match(passage.text, first.end):
        return first.text + qualifier[0]
    if _OPERAND_AFTER.match(passage.text, first.end):
        return None
    if _MORE_FORMULA.fullmatch(passage.text, first.end):
        return _content(passage.text[first.start :])
    return passage.worded(first)


def goes_on(after: str, readily: bool = False) -> bool:
    """Return whether the text after a statement works towards another result, and does not just explain it.

    `readily`, a plain sentence such as "The gain is 45" is enough.
    """
    afterword = _AFTERWORD.search(after)
    after = after[: afterword.start() if afterword else None][-_LONGEST_PASSAGE:]
    return bool(_GOES_ON.search(after) or (readily and _REPORTS.search(after)))


def results_in(working: str) -> list[str]:
    """Return the numeric results of the equations in the working, in order."""
    return _RESULT.findall(working[-_LONGEST_CONTEXT:])


def is_bound(text: str) -> bool:
    """Return whether a stated answer only limits the value, as "more than 5" does."""
    return bool(
        _EXTREME.match(text) or re.match(r"(?:no |not )?\w+ than |between |over |under |above |below ", text)
    )


def closing_value(text: str, context: Context, working: str = "") -> str | None:
    """Return the answer in the last sentence that has a value. Adjacent values form one list."""
    for afterword in _AFTERWORD.finditer(text):
        if _DIGIT.search(text, 0, afterword.start()):
            text = text[: afterword.start()]
            break
    last_digit = _LAST_DIGIT.match(text)
    if not (last_digit or context.variables):
        return None
    anchor = last_digit.end() if last_digit and not context.variables else len(text.rstrip())
    start = max(text.rfind("\n\n", 0, anchor), anchor - _LONGEST_PASSAGE, 0)
    return _Passage(text[start : anchor + _LONGEST_PASSAGE // 4], working + text[:start], context).answer()


class _Passage:
    """A piece of a reply, with the values in it that could be the answer."""

    def __init__(self, text: str, working: str, context: Context) -> None:
        self._working, self._context = working[-_LONGEST_CONTEXT:], context
        text = in_figures(re.sub(" +", " ", as_latex(text)))
        if context.variables:
            text = in_symbols(text)
        self.text, self._bold = _without_emphasis(text)
        found = values_in(self.text, context.variables)
        self.values = [each for each in map(self._trimmed, found) if self._is_candidate(each)]

    def answer(self) -> str | None:
        if not self.values:
            return None
        start = self._sentence_start()
        candidates = self.as_lists([value for value in self.values if value.start >= start], steps_apart=True)
        candidates = [value for value in candidates[-_MOST_CANDIDATES:] if not self._is_excluded(value)]
        # What follows "so" is the conclusion, and what comes before it is the reason.
        for consequence in _CONSEQUENCE.finditer(self.text, start):
            candidates = [value for value in candidates if value.start >= consequence.end()] or candidates
        if len(candidates) > 1:
            candidates = self._in_asked_measure(candidates)
            # A tie goes to the last candidate.
            candidates = [max(reversed(candidates), key=lambda value: self._score(value, start))]
        return self.worded(candidates[0]) if candidates else None

    def worded(self, value: Value) -> str:
        """Return the value, and its unit and direction if the gold has one: "a loss of $60" gives "$60 loss"."""
        content = _content(value.text).rstrip()
        if self._context.units:
            before = re.search(r"(\w+) (?:of|by) $", self.text[max(0, value.start - 40) : value.start])
            after = _UNIT_WORDS.match(self.text, value.end)
            worded = (
                content
                + (after[0] if after else "")
                + (f" {before[1]}" if before and is_direction(before[1]) else "")
            )
            if split_unit(tidy(worded))[1]:
                return worded
        return content

    def _in_asked_measure(self, values: list[Value]) -> list[Value]:
        """Of "180 minutes, which is 3 hours", keep the hours if the question asks for hours."""
        counted = _ASKED_UNIT.search(self._asked)
        words = filter(None, counted.groups()) if counted else _ASKED_MEASURE.findall(self._asked)
        asked = next(filter(None, map(measure_of, words)), None)
        measures = [measure_of(self._unit(value) or "") for value in values]
        if not asked or asked not in measures:
            return values
        return [
            value
            for value, measure in zip(values, measures, strict=True)
            if measure == asked or not (measure or _PLURAL.match(self.text, value.end))
        ]

    def _trimmed(self, value: Value) -> Value:
        """Remove a list's bullet, and the operator that joins a value to words before it."""
        joint = re.match(r"(?:=>|->|[=+*/⇒→]|\\(?:approx|times|div|cdot)|x(?= [$\d])) ?", value.text)
        if value.text.startswith("- ") and value.start:
            joint = re.match("- ", value.text)
        elif (
            value.text.startswith("-")
            and self.text[value.start - 1 : value.start].isalpha()
            and self.text[value.start - 1].isascii()
        ):
            joint = re.match("-", value.text)
        cut = joint.end() if joint else 0
        text = value.text[cut:]
        # In prose, 8m is a length, whereas in a formula it is a product.
        return Value(_UNIT_LETTER.sub(r"\1 ", text), value.start + cut, value.end)

    def _is_candidate(self, value: Value) -> bool:
        if _DIGIT.search(re.sub(r"(?<=[A-Za-z])_\{?\d+\}?|^\^.*", "", value.text)):
            return True
        return self._context.variables and bool(re.search("[A-Za-z]", value.text))

    def as_lists(self, values: list[Value], steps_apart: bool = False) -> list[Value]:
        """Join adjacent values into one list, so that a reply that names several candidates matches none.

        With `steps_apart`, an equation that continues from the value before it is a separate step of the
        working.
        """
        joined: list[Value] = []
        for value in values:
            last = joined[-1] if joined else None
            is_step = last and steps_apart and _is_next_step(last.text, value.text, self._context.variables)
            if last and not is_step and self._are_side_by_side(last, value):
                same = _same_number(last.text, value.text)
                text = last.text if same else f"{_content(last.text)}, {_content(value.text)}"
                joined[-1] = Value(text, last.start, value.end)
            else:
                joined.append(value)
        return joined

    def _are_side_by_side(self, first: Value, second: Value) -> bool:
        joint = _JOINED.fullmatch(self.text, first.end, second.start)
        if not joint:
            return False
        if joint[0] == " " and (_ATTRIBUTE.match(self.text, second.end) or _is_count_of(first, second)):
            return False
        if joint[0] == " " and re.fullmatch(r"\([^,]*\d [^,]*\)", second.text):
            return False  # This is the working of "54 (6 x 9)".
        if joint["comma"]:  # The comma of "On day 3, 15 people came" makes no list.
            return not (self._precedes(_CIRCUMSTANCE, first) or self._precedes(_SUBORDINATE, first))
        # "90 minutes, or 1.5 hours" is one amount in two units.
        units = {self._unit(first), self._unit(second)}
        return not (joint[0].endswith(", or ") and len(units) == 2 and None not in units)

    def _unit(self, value: Value) -> str | None:
        if value.text.endswith("%"):
            return "%"
        if re.search(r"\$[\d,.]+$", value.text):
            return "dollar"
        word = _NEXT_WORD.match(self.text, value.end)
        return word[1].removesuffix("s") if word else None

    def _sentence_start(self) -> int:
        """Return where the sentence of the last value starts. No sentence ends inside a formula."""
        gaps = zip([0, *(value.end for value in self.values)], self.values, strict=False)
        for gap_start, value in reversed(list(gaps)):
            if ends := list(_SENTENCE_END.finditer(self.text, max(0, gap_start - 3), value.start + 1)):
                return min(ends[-1].end(), value.start)
        return 0

    def _precedes(self, pattern: re.Pattern[str], value: Value) -> bool:
        return pattern.search(self.text, max(0, value.start - 40), value.start) is not None

    def _is_excluded(self, value: Value) -> bool:
        return bool(self._precedes(BEFORE_A_VALUE, value) or AFTER_A_VALUE.match(self.text, value.end))

    def _score(self, value: Value, sentence_start: int) -> int:
        before, after = self.text[sentence_start : value.start], self.text[value.end : value.end + 80]
        content = _content(value.text)
        solved = solved_value(content)
        number = read_number(tidy(solved))
        size = abs(number.value) if number else None
        is_condition = _ASSIGNMENT.fullmatch(content) and (
            _CONDITION.search(before[-40:]) or _IS_SUBJECT.match(after)
        )
        is_result = not is_condition and (solved != content or bool(_YIELDS.search(before[-80:])))
        is_last_result = not is_condition and size is not None and self._results[-1:] == [size]
        is_new = (
            bool(self._context.question)
            and size not in self._question_numbers
            and not self._is_repeated(size, value)
        )
        is_operand = _OPERAND_AFTER.match(after) or re.search(rf"\w {_OPERATOR} ?$", before)
        in_brackets = before.count("(") > before.count(")") or re.fullmatch(r"\([^,]*\)", value.text)
        cues = (
            (4, any(start <= value.start < end for start, end in self._bold)),
            (4, is_result and "=" not in self.text[value.end : self.values[-1].end]),
            (4, re.match(r" is the (?:\w+ )?answer", after)),
            (3, is_last_result),
            (3, is_new and not is_result),
            (2, self._has_asked_unit(solved, after)),
            (1, size in self._results),
            (1, _PREDICATE.search(before)),
            (-2, size in self._question_numbers and not is_result and not is_last_result),
            (-2, _CIRCUMSTANCE.search(before)),
            (-3, _SUBORDINATE.search(before[-200:])),
            (-3, re.search(r", which is $", before) and _COMPARISON.match(after)),
            (-4, is_condition),
            (-3, _OPERATES.match(before) and not is_result),
            (-2, _IS_SUBJECT.match(after)),
            (-4, _ATTRIBUTE.match(after) or _ORDINAL.search(value.text)),
            (-5, is_operand and not (is_result and not _OPERAND_AFTER.match(after))),
            (-5, in_brackets),
        )
        return sum(weight for weight, holds in cues if holds)

    def _is_repeated(self, size: Fraction | None, value: Value) -> bool:
        return size in set(map(_magnitude, set(_NUMBER.findall(self._working + self.text[: value.start]))))

    def _has_asked_unit(self, value: str, after: str) -> bool:
        asked = self._asked
        if unit := _ASKED_UNIT.search(asked):
            written = f"{unwrapped(value)} {after}".lower()
            following = re.findall(
                r"[a-z]+|[\u4e00-\u9fff]",
                re.split(r"[\d.,;]", re.sub(r"^[^a-z\u4e00-\u9fff]+", "", written))[0],
            )[:2]
            stems = {word.removesuffix("s") for word in unit.groups() if word}
            return any(word.removesuffix("s") in stems for word in following) or (
                "dollar" in stems and "$" in value
            )
        return any(sign in value and pattern.search(asked) for sign, pattern in _ASKED_SIGN.items())

    @cached_property
    def _asked(self) -> str:
        """Return the sentence that ends at the question's last "?", or else its last one, in lower case."""
        question = self._context.question[-_LONGEST_CONTEXT:].lower()
        question = question[: question.rfind("?")] if "?" in question else question.strip()
        return re.split(r"[.!] ", question)[-1]

    @cached_property
    def _question_numbers(self) -> set[Fraction]:
        return set(map(_magnitude, _NUMBER.findall(self._context.question[-_LONGEST_CONTEXT:])))

    @cached_property
    def _results(self) -> list[Fraction]:
        working = re.sub(r"\{,\}|,\\!", ",", self._working + self.text[: self.values[-1].end + 9])
        return [
            _magnitude(found[0]) for result in _RESULT.findall(working) if (found := _NUMBER.search(result))
        ]


def _magnitude(digits: str) -> Fraction:
    return Fraction(digits.replace(",", ""))


def _is_count_of(first: Value, second: Value) -> bool:
    """Return whether the first value is a count and the second a price, as in "2 $5 bills"."""
    return (
        first.text[-1].isdigit() and "$" not in first.text.rpartition("=")[2] and second.text.startswith("$")
    )


def _is_next_step(first: str, second: str, variables: bool) -> bool:
    """Return whether the second is a further calculation, and not another solution ("x = 1 or x = 2")."""
    (name, _, _), (other, equals, _) = (
        _content(each).replace(" ", "").partition("=") for each in (first, second)
    )
    return bool(equals) and name != other and not (variables and other.isalpha())


def _same_number(first: str, second: str) -> bool:
    """Return whether these are two spellings of one number, as in "1/2, or 50%"."""
    one, other = (read_number(tidy(solved_value(_content(each)))) for each in (first, second))
    return bool(one and other and one.matches(other))


def _content(formula: str) -> str:
    inner = re.fullmatch(r"\$\$(.*)\$\$|\$(.*)\$|\\[(\[](.*)\\[)\]]", formula, re.DOTALL)
    return re.sub(r"(?<![.\\])[.,]$", "", (inner[inner.lastindex or 0] if inner else formula).strip())


def _without_emphasis(text: str) -> tuple[str, list[tuple[int, int]]]:
    """Return the text without Markdown's marks, and the spans that were bold."""
    plain, marks, position = "", [], 0
    for mark in _EMPHASIS.finditer(text):
        plain += text[position : mark.start()]
        position = mark.end()
        if mark[0] == "**" and plain[-1:].isdigit() and text[position : position + 1].isdigit():
            plain += "^"
        elif mark[0] == "**":
            marks.append(len(plain))
    plain += text[position:]
    if len(marks) % 2:  # Extracting the statement removed the ** at one of its ends.
        opens = plain[marks[0] - 1 : marks[0]].isspace()
        marks = [*marks, len(plain)] if opens else [0, *marks]
    return plain, list(zip(marks[::2], marks[1::2], strict=True))
