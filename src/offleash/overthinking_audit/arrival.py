"""Finding where reasoning arrives at an answer, as opposed to only mentioning the same number."""

import re
from collections.abc import Iterator

from offleash.answers.notation import tidy
from offleash.answers.numbers import read_number
from offleash.overthinking_audit.spans import Span

_LONGEST_ANSWER, _LOOK_BACK = 200, 48
_FORMATTING = r"(?:[\s*$€£:]|\\[$(\[,]|\\text\{)*"
_ROUGHLY = r"(?:(?:a total of|about|approximately|exactly|just|only|indeed|still|also|now|again) )?"
_STATED = re.compile(
    rf"(?:\banswer\b\**(?: is| would be| should be| must be|:| ?=)|boxed\{{){_FORMATTING}{_ROUGHLY}{_FORMATTING}$"
)
_COMPUTED = re.compile(
    rf"[\d)}}%][a-z/ ]{{0,24}}(?:=|≈|\bis\b|\bequals?\b|\bgives\b|\bmakes\b){_FORMATTING}$"
)
_OPERATION = re.compile(r"[-−+*×÷/]|\\(?:times|div|frac|cdot)|\b(?:plus|minus|times|divided|multiplied)\b")
_CONCLUDED = re.compile(
    r"(?:[=≈→]|\\approx|\b(?:is|are|be|was|were|equals?|equal to|gives?(?: us| me)?|gets?|getting|makes?"
    r"|making|has|have|had"
    r"|leaves?|leaving|totall?(?:s|ing)?|total of|results? in|resulting in|to|so|that's|it's|needs?))"
    rf"{_FORMATTING}{_ROUGHLY}{_FORMATTING}$"
)
_MINUS = re.compile(r"(?<![\w)])[-−]\$?$")
_SUMMING_UP = re.compile(r"\b(?:therefore|thus|hence)\b[^.\n]*$")
_OPERAND = re.compile(
    r" ?(?:[-−+*×÷/^] ?[\d($\\]|\\(?:times|div|cdot)|(?:plus|minus|times \d|divided|multiplied)\b)"
)
_NUMBER_WORDS = (
    "zero one,single two,twice,double,half,pair,both three,thrice,triple,third four,quarter,fourth five,fifth "
    "six seven eight nine ten eleven twelve,dozen"
)
_SPELLED = {
    word: str(value) for value, words in enumerate(_NUMBER_WORDS.split()) for word in words.split(",")
}
_SPELLED_NUMBER = re.compile(rf"\b(?:{'|'.join(_SPELLED)})\b")


class Answer:
    """Finds an answer in lower-case text, however it is spelled there."""

    def __init__(self, text: str) -> None:
        tidied = tidy(text[:_LONGEST_ANSWER]).lower()
        self.value = read_number(tidied)
        self._text = tidied.replace(" ", "")
        self._distinctive = len(self._text) > 2 and not self._text.isalpha()
        # `mentions` matches a number's minus sign separately from its digits.
        typed = self._text.removeprefix("-") if self.value else self._text
        spellings = [r"\s{0,3}".join(map(re.escape, typed)).replace(r"\\\s{0,3}f", r"\\[dt]?f")]
        if self.value:
            size = abs(self.value.value)
            spellings = [
                *(() if size.denominator == 1 else spellings),
                *_spellings(size.numerator, size.denominator),
            ]
        self._pattern = re.compile(
            rf"(?:{'|'.join(filter(None, spellings)) or '(?!)'})(?!\d|[.,/]\d|[a-z]\b)"
        )

    def equals(self, other: str) -> bool:
        tidied = tidy(other[:_LONGEST_ANSWER]).lower()
        number = read_number(tidied.rpartition("=")[2].strip())
        return self.value.matches(number) if self.value and number else tidied.replace(" ", "") == self._text

    def mentions(self, text: str) -> Iterator[Span]:
        negative = bool(self.value and self.value.value < 0)
        for found in self._pattern.finditer(text):
            start, end = found.span()
            before = text[max(0, start - 2) : start]
            inside_word = self._text[-1].isalpha() and text[end : end + 1].isalpha()
            if inside_word or re.search(r"(?:[\w/^]|\d[.,])$", before):
                continue
            sign = _MINUS.search(text, max(0, start - 2), start)
            if bool(sign) == negative or (negative and "{-" in found[0]):
                yield sign.start() if sign else start, end

    def results(self, text: str, question: str) -> Iterator[Span]:
        """Yield the mentions that present the answer as a result.

        An answer that is a word, or that occurs in the question, counts only where it is computed or called
        the answer.
        """
        spelled = _SPELLED_NUMBER.sub(lambda word: _SPELLED[word[0]], question)
        given = next(self.mentions(spelled), None) is not None or self._text.isalpha()
        for start, end in self.mentions(text):
            before = text[max(0, start - _LOOK_BACK) : start]
            if _OPERAND.match(text, end):
                continue
            if is_called_the_answer(text, start):
                yield start, end
            elif given:
                if _COMPUTED.search(before) and _OPERATION.search(before):
                    yield start, end
            elif (
                self._distinctive
                or _CONCLUDED.search(before)
                or _SUMMING_UP.search(text, max(0, start - 3 * _LOOK_BACK), start)
            ):
                yield start, end


def is_called_the_answer(text: str, start: int) -> bool:
    return bool(_STATED.search(text[max(0, start - _LOOK_BACK) : start]))


def _spellings(numerator: int, denominator: int) -> list[str]:
    if max(numerator, denominator).bit_length() > 3 * _LONGEST_ANSWER:
        return []
    whole = f"{numerator // denominator:,}".replace(",", r"(?:,|\{,\})?")
    if denominator == 1:
        return [rf"{whole}(?:\.0+)?"]
    spellings = [rf"{numerator} ?/ ?{denominator}", rf"\\[dt]?frac\{{{numerator}\}}\{{{denominator}\}}"]
    decimals, rest = divmod(numerator % denominator * 10**9, denominator)
    return spellings if rest else [*spellings, rf"{whole}\.{f'{decimals:09}'.rstrip('0')}0*"]
