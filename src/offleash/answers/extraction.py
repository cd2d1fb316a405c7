"""Extracting a reply's final answer.

1. The reply is the text outside the reasoning, up to any end token or question that the model makes up.
2. Its latest statement decides, even if that gives no answer. Only a remark on the answer is passed over.
3. If a finished reply states nothing, the answer is alone on its first line, or else in its closing sentence.

The question and the gold's type guide the search. The gold's value never does.
"""

import re

from offleash.answers.choices import option_named, options_in, stated_letters
from offleash.answers.equations import solved_value
from offleash.answers.golds import AnswerType
from offleash.answers.notation import plain_punctuation, tidy, unwrapped
from offleash.answers.numbers import SPELLED, read_number, spelled_value
from offleash.answers.prose_choices import closing_letters, opening_letters, with_further_options
from offleash.answers.qualifiers import NO_ANSWER, RETRACTION
from offleash.answers.run_on import own_reply
from offleash.answers.sentences import Context, closing_value, goes_on, is_bound, leading_value, results_in
from offleash.answers.statements import Form, Statement, statements_in
from offleash.answers.texts import stated_readings, unstated_readings

_BARE_NUMBER = re.compile(r"-?\d{1,99}(?:\.\d{1,99})?")
_DIGIT = re.compile(r"\d")
_WRITTEN_NUMBER = re.compile(r"\$?\d+(?:[.,]\d+)*")
_CALCULATOR = re.compile(r"<<[^<>=\n]{1,200}=[^<>\n]{1,50}>>")  # GSM8K's 6 * 8 = <<6*8=48>>48
_SPELLED_COUNT = re.compile(
    rf"{SPELLED.pattern}(?!-| (?:of|that|which|half|halves|third|quarter|\w+th)s?\b)", SPELLED.flags
)
# What follows "the answer is" may describe the answer without giving it.
_DESCRIPTION = re.compile(
    r"(?:(?:\w+ly|also|always|still) )?(?:the|in|as|to|for|of|on|at|within|between|what|one|above|below|given|shown"
    r"|written|found|\w+ed|\w+ than|positive|negative|even|odd|exact|clear|\w+ble"
    r"|an? (?:\w+ )?(?:integer|number|fraction|decimal|square|prime|multiple|value|percentage|approximation))\b"
)
_POINTS_ELSEWHERE = re.compile(r"\b(?:above|below)\b")
_INSIDE_A_SENTENCE = re.compile(r"\w (?:the|my|our|your|this) (?:final )?answer")
_NUMBERED_STEP = re.compile(r"^\W{0,3}\d+\W{0,3}$", re.MULTILINE)
_YES_OR_NO = re.compile(
    r"\W*(yes|no|true|false)(?:[.!:;]|,(?! (?:or|and|yes|no|true|false)\b)|\*\*|\s*$|\n| [-–—])",
    re.IGNORECASE,
)


def readings(
    reply: str, wanted: AnswerType, truncated: bool = False, question: str = "", units: bool = False
) -> list[str]:
    """Return the reply's answer as it was written, and then with ever less around it. The last is the barest.

    With `units`, a value keeps the words that follow it.
    """
    question = plain_punctuation(question)
    reply = _own_reply(reply, question)
    statements = statements_in(reply, truncated)
    if wanted in (AnswerType.WORDS, AnswerType.YES_OR_NO):
        return _words(reply, statements, truncated, question, wanted)
    if wanted is AnswerType.LETTERS:
        return list(filter(None, [_letters(reply, statements, truncated, question)]))
    if statements and _BARE_NUMBER.fullmatch(statements[0].text) and not statements[0].may_be_working:
        return [statements[0].text]  # Most replies take this fast path.
    context = Context(question, variables=wanted is not AnswerType.DECIMAL, units=units)
    formula = _formula(reply, statements, truncated, context)
    if formula and wanted is not AnswerType.EQUATION:
        formula = solved_value(formula, question, exact=wanted is AnswerType.EXPRESSION)
    if not statements:
        return [] if truncated else [reply.strip(), formula or ""]
    latest = statements[0]
    wholes = [] if _is_working(latest, reply) else [latest.whole.strip(), latest.text]
    return [*wholes, formula or ""]


def find_answer(reply: str, wanted: AnswerType, truncated: bool = False, question: str = "") -> str | None:
    """The reply's reasoning must have been removed."""
    *_, barest = None, *readings(reply, wanted, truncated, question)
    return barest or None


def math_answer(reply: str, truncated: bool = False, question: str = "") -> str | None:
    """Return the number or formula that the reply answers with, where the gold's type is unknown."""
    return find_answer(reply, AnswerType.DECIMAL, truncated, question)


def text_answer(reply: str, truncated: bool = False, question: str = "") -> str | None:
    """Return the latest statement verbatim. If a finished reply has none, return the whole reply."""
    reply = _own_reply(reply, plain_punctuation(question))
    if statements := statements_in(reply, truncated):
        return statements[0].text
    return None if truncated else reply.strip() or None


def _own_reply(reply: str, question: str) -> str:
    return own_reply(plain_punctuation(_CALCULATOR.sub("", reply)), question)


def _formula(reply: str, statements: list[Statement], truncated: bool, context: Context) -> str | None:
    start = 0
    for statement in statements:
        if NO_ANSWER.match(statement.text) and not statement.is_aside:
            return statement.text if statement.form is Form.BOX else None
        is_working = _is_working(statement, reply)
        if not is_working and (value := _stated_formula(statement, reply, context)):
            return value
        if statement.form is Form.FIELD:
            return None
        if is_working or not _is_remark(statement, reply):
            # The prose before it is out of reach. Only a box or the like outlasts "the answer is helpful".
            start = max(start, statement.start)
            is_terse = statement.form is Form.MARKER and len(statement.text.split()) < 4
            if is_working or is_terse or _DIGIT.search(reply, start):
                break
    if truncated:
        return None
    if not start and (value := _opening_value(reply, context)):
        return value
    working, rest = reply[:start], reply[start:]
    # Any single letter could be a variable, so a closing formula without a digit is the last resort.
    with_digit = closing_value(rest, context._replace(variables=False), working)
    if not context.variables:
        return with_digit
    formula = closing_value(rest, context, working) or ""
    ends_the_reply = re.search(r"(?:\$|\\[)\]])\W{0,3}$", reply[-9:])
    is_better = not with_digit or ends_the_reply or ("=" in formula and with_digit in formula)
    return formula if formula and is_better else with_digit


def _stated_formula(statement: Statement, reply: str, context: Context) -> str | None:
    text = statement.text
    if not _DIGIT.search(text):
        text = _SPELLED_COUNT.sub(spelled_value, text)
    if _BARE_NUMBER.fullmatch(text):
        return text
    if statement.form is Form.BOX:
        words = unwrapped(tidy(text))
        is_sentence = "\\text" in text[:6] and re.match(r"[A-Za-z']{2,}:? ", words) and "=" not in words
        if not is_sentence or context.variables or is_bound(words):
            return text
        return closing_value(words, context) or text
    is_one_sentence = not re.search(r"\n|\. +\S", text)
    value = leading_value(text, context) if is_one_sentence else None
    working = reply[: statement.start]
    if value and (statement.form is Form.SENTENCE or not _is_subject(value, text, context.question, working)):
        return value
    if is_bound(text):
        return text
    if statement.form is Form.SENTENCE and not text.startswith("that "):
        return None  # "The answer is rounded to 2 places" states nothing.
    return closing_value(text, context._replace(variables=False), working) or leading_value(text, context)


def _is_subject(value: str, text: str, question: str, working: str) -> bool:
    """Return whether the value only opens a sentence, as the 6 of "Answer: 6 hours give 240 posters" does."""
    rest = text.partition(value)[2]
    if not re.match(r" [a-z]|[\u4e00-\u9fff]", rest):
        return False
    if value in _WRITTEN_NUMBER.findall(question) or re.match(r"[\u4e00-\u9fff]+[共有是]\d", rest):
        return True
    results = results_in(working)
    if not results or value.lstrip("$") in results:
        return False
    return results[-1] in _WRITTEN_NUMBER.findall(rest.replace("$", ""))


def _is_working(statement: Statement, reply: str) -> bool:
    """Return whether the reply goes on past a "final value", or past an "Answer:" that only opens it."""
    is_long = len(statement.text.split()) > 3 or "=" in statement.text
    opens = statement.form is Form.MARKER and is_long and "=" not in reply[: statement.start]
    end = statement.start + len(statement.text)
    return (opens or statement.may_be_working) and goes_on(reply[end:], readily=statement.may_be_working)


def _is_remark(statement: Statement, reply: str) -> bool:
    """Return whether a statement without an answer only speaks of one, as "the answer is in metres" does."""
    if statement.form in (Form.BOX, Form.FIELD):
        return False
    if statement.is_aside or statement.may_be_working:
        return True
    if statement.form is Form.SENTENCE:
        return _DESCRIPTION.match(statement.text) is not None
    before = reply[max(0, statement.start - 60) : statement.start].rstrip().rpartition("\n")[2]
    return bool(_POINTS_ELSEWHERE.search(statement.text) or _INSIDE_A_SENTENCE.search(before))


def _opening_lines(reply: str) -> tuple[str, str]:
    """Return the first line and the next, if the rest of the reply explains the first and does not take it back."""
    first, _, rest = reply.strip().partition("\n")
    following = rest.lstrip().partition("\n")[0]
    is_explained = len(first) < 100 and re.search(r"[^\W\d_]{3}", following) and not RETRACTION.search(rest)
    return (first.strip(), following) if is_explained and not _NUMBERED_STEP.search(rest) else ("", "")


def _opening_value(reply: str, context: Context) -> str | None:
    line, following = _opening_lines(reply)
    value = line.strip("*`# ")
    if not value or line == "1." or "=" in line:
        return None
    if number := read_number(tidy(value)):
        # "3 apples" may head a list of what there is.
        return None if number.unit and re.match(r"\W*\d|[a-z]", following) else value
    formula = leading_value(value, context) if context.variables and value not in context.question else None
    return formula if formula and tidy(formula) == tidy(value) else None


def _letters(reply: str, statements: list[Statement], truncated: bool, question: str) -> str | None:
    for statement in statements:
        text, rest = statement.text, reply[statement.start :]
        is_phrase = statement.form in (Form.MARKER, Form.SENTENCE)
        line = statement.whole.strip().partition("\n")[0].strip(" *.")
        if line != text and (letter := option_named(line, question)):
            return letter  # The full stop of "E. coli" ended no sentence.
        listed = with_further_options(text, statement.whole, question) if is_phrase else text
        if letters := stated_letters(listed, question):
            return letters
        if NO_ANSWER.match(text) and not statement.is_aside:
            return None
        # Where no options are listed, a value cannot contradict the letter that came before it.
        if not _is_remark(statement, reply) and (options_in(question) or not re.search(r"[\d\\]", text)):
            passage = rest if is_phrase and not truncated else text
            letters = closing_letters(passage, question)
            return letters or _letter_of_value(reply, [statement], truncated, question)
        if statement.form is not Form.SENTENCE and (letters := closing_letters(text, question)):
            return letters
    if truncated:
        return None
    return (
        opening_letters(*_opening_lines(reply), question)
        or closing_letters(reply, question)
        or _letter_of_value(reply, statements, truncated, question)
    )


def _letter_of_value(reply: str, statements: list[Statement], truncated: bool, question: str) -> str | None:
    """A reply may work the problem out and leave the letter unsaid."""
    if not options_in(question):
        return None
    value = _formula(reply, statements, truncated, Context(question, units=True))
    return option_named(solved_value(value), question) if value else None


def _words(
    reply: str, statements: list[Statement], truncated: bool, question: str, wanted: AnswerType
) -> list[str]:
    # "The answer is valid" is no remark where the question offers that word.
    offered = (
        each for each in statements if not each.is_aside or f" {each.text.lower()}" in question.lower()
    )
    statement = max(offered, key=lambda each: each.place, default=statements[0] if statements else None)
    if truncated and not statement:
        return []
    if wanted is AnswerType.YES_OR_NO and (word := _YES_OR_NO.match(statement.text if statement else reply)):
        return [word[1]]
    if statement:
        return list(dict.fromkeys([reply, *stated_readings(statement, question)]))
    return list(dict.fromkeys(unstated_readings(reply, question)))
