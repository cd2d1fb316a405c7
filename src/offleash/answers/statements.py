"""Finding where a reply states its answer: in a box, a tag, a JSON field, a marker or a phrase.

Every scan is linear in the length of the reply, which a model may fill with anything.
"""

import json
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

from offleash.answers.qualifiers import NO_ANSWER

# A reply that states more answers than this is graded on its last ones.
_MOST_STATEMENTS = 50
_LONGEST_WHOLE = 1000

_BOX_OR_BRACE = re.compile(r"\\{1,2}(?:boxed|fbox|framebox)\s{0,3}\{|\\.|[{}]", re.DOTALL)
_BARE_BOX = re.compile(r"\\boxed +([^\s${}]{1,100})(?=[\s$])")
_BETWEEN_LISTED_BOXES = re.compile(
    r"(?:[\s$,;]|\\[()\[\] ,]|\\q?quad|\\text\{|\}|\b(?:[a-z]+\}? )?(?:or|and|maybe|perhaps|possibly)\b|[或和]"
    r"|[A-Za-z](?:_\{?\w\}?)? ?=){0,30}"
)
_TAG = re.compile(
    r"<(/?)(?:(?:final[_ -]?)?answer|solution)>|\[(/?)answer\]|<\|(?:begin|(end))_of_box\|>", re.IGNORECASE
)
_JSON_FIELD = re.compile(
    r"""(["'])(?:(?:final|correct)[_ ]?(?:answer|result|option|choice)|answer|答案|result)\1\s{0,9}:\s{0,9}"""
    r"""(?:(["'])((?:(?!\2)[^\\]|\\.){0,2000}+)\2|\[([^\[\]]{0,300})\]|([-\w.+/]{1,99})(?=\s{0,9}[,}]))""",
    re.IGNORECASE,
)
_REST_OF_OBJECT = re.compile(r'(?:[^{}"]++|"(?:[^"\\]++|\\.)*+")*+\}')
_HASHES = re.compile(r"####(?!#)[ \t]{0,9}([^\n#]{1,300}?)[ \t\r]{0,9}(\n|\Z)")
# "#### 2. Add them" and "#### Step 2" are Markdown headings.
_HEADING = re.compile(r"^\W{0,3}\d+[.):] +\w|(?<![\\A-Za-z{])(?<!\d )[A-Za-z]{3}|[\u4e00-\u9fff]{2}")
_RESULT_ABROAD = "ergebnis|resultado|résultat|risultato|результат"
_STEP = rf"(?P<step>final (?:result|value)|{_RESULT_ABROAD})"
_NOUN = rf"(?:answers?|(?:correct|right|best|final) (?:option|choice)s?|{_STEP})"
_VERB = r"(?:is|are|(?:would|should|must|will|has to) be|comes (?:out )?to)\b"
_ANSWER_ABROAD = (
    "antwort|antwoord|respuesta|resposta|risposta|réponse|răspuns|odpowiedź|odpověď|svar|vastaus|válasz|cevap|yanıt"
    "|jawaban|jawapan|jibu|đáp án|ответ|відповідь|отговор|απάντηση|תשובה|إجابة|جواب|پاسخ|उत्तर|উত্তর|คำตอบ"
    "|答え|解答|正解|정답"
)
_PHRASE = re.compile(
    rf"""(?:
        \b{_NOUN.replace(" ", "[ ]")}
        (?: [ ]to[ ](?:the|this|your|our)[ ](?:\w+[ ])?(?:question|problem) )? (?: [ ]here | [ ]\([^()\n]{{1,40}}\) )?
        [*_ ]{{0,4}} (?: (?P<verb>{_VERB.replace(" ", "[ ]")}) | [:=] | (?P<heading>\r?\n) )
      | (?:{_ANSWER_ABROAD.replace(" ", "[ ]")}) (?: [ ](?:final|corr?e[ct]|giust|akhir)\w* )? [*_ ]{{0,4}}
        (?: [:—] | (?P<verb_abroad> (?<=[ ])(?:ist|lautet|is|es|est|é|è|är|er|adalah|là)\b | [は은] ) )
      | (?:答案|正确选项|最终结果) [*\] 】]{{0,4}} (?:应该|应|就)? (?:[是为選选:]|(?<=[】\]]))
      | (?:故|应|所以|因此|本题) (?:,[ ])? 选择? | 答:
    ) (?P<gap> (?: (?![ ]\*\.?\Z) [\s:*~&] | \\[ ,;] | \\q?quad ){{0,20}} )""",
    re.IGNORECASE | re.VERBOSE,
)
# Every phrase starts with one of these.
_CUES = ["answer", "correct ", "right ", "best ", "final ", *"答正最故应", "所以", "因此", "本题"]
_CUES += f"{_RESULT_ABROAD}|{_ANSWER_ABROAD}".split("|")
_ASCII_CUES = tuple(filter(str.isascii, _CUES))
_MARKER_IN_LATEX = re.compile(r"(\\(?:text|math)[a-z]{0,6} ?\{)([^{}]{1,300})\}")
_BEFORE_HEADING = re.compile(r"(?:\A|\n)[#*_ \t\W]{0,12}(?:(?:the|final|correct) ){0,2}$", re.IGNORECASE)
_BEFORE_CHECK = re.compile(r"(?:check|verify|confirm|test)(?:ing)? (?:the|our|my|this|your) $", re.IGNORECASE)
_BEFORE_REMARK = re.compile(r"\b(?:this|that|(?:if|whether) (?:the|my)) $", re.IGNORECASE)
_BEFORE_SUPPOSITION = re.compile(r"\b(?:if|otherwise|had)\b(?:[^.\n]|\.\d)*$", re.IGNORECASE)
# These deny an answer or remark on one.
_REMARK = re.compile(
    r"(?:not|n[o']t|correct|right|wrong|incorrect|verified|confirmed|consistent|reasonable|based"
    r"|valid|unique)\b(?! *:)|不",
    re.IGNORECASE,
)
_SENTENCE = re.compile(
    r"""
    ( \$\$[^$]{1,600}\$\$ | \\\[.{1,600}?\\\]                   # a displayed formula,
    | (?: [^\n] | (?<=:)\n{1,2} | (?<=:[ ])\n{1,2} ){1,600}? )  # or a line, which goes on after a colon
    ( [.!] (?=[\s*]) (?<!\.\..) (?<!\\.)                        # A full stop ends it,
      (?<!\b[ap]\.m.) (?<!\b[SM]t.|\b[MDJ]r.)                   # but not that of "p.m." or "Dr.",
      (?![ ]?[$}]|[ ]?\\[)\]]) (?:(?<!\d!)|(?![ ][-+*/=\\]))    # one inside a formula, or a factorial.
    | 。 | (?<!:)(?<!:[ ])\n | \Z )
    """,
    re.DOTALL | re.VERBOSE,
)


class Form(Enum):
    BOX = auto()
    """Holds the answer and nothing else."""
    FIELD = auto()
    """A tag, a JSON field or a `####` line may wrap the answer in words."""
    MARKER = auto()
    """A marker such as "Answer:" is followed by the answer, by a sentence that holds it, or by the working."""
    SENTENCE = auto()
    """A phrase such as "the answer is" is followed by the answer, or by a remark on it."""


class Statement(NamedTuple):
    text: str
    form: Form
    start: int
    place: int
    """Where a box or field ends, or a sentence starts. The statement with the latest place wins."""
    whole: str
    """All that follows a phrase. Its `text` ends with the sentence, but a name may hold a full stop."""
    is_aside: bool = False
    """A remark or a supposition counts only where the reply states nothing else."""
    may_be_working: bool = False
    """A "final value" may be that of an investment, and the reply may go on to work out the gain."""


def statements_in(reply: str, truncated: bool = False) -> list[Statement]:
    """Return the reply's statements, the latest first. In a truncated reply, only complete ones count."""
    if "\\text" in reply or "\\math" in reply:
        reply = _MARKER_IN_LATEX.sub(_unwrapped_marker, reply)
    found = [*_hash_lines(reply, truncated), *_phrases(reply, truncated)]
    found += map(_innermost, (*_boxes(reply), *_tags(reply, truncated), *_json_fields(reply)))
    found.sort(key=_place, reverse=True)
    return [each for each in found[:_MOST_STATEMENTS] if each.text]


def _unwrapped_marker(text: re.Match[str]) -> str:
    """Take a marker out of its `\\text{…}`. Spaces fill the gaps, so that offsets hold."""
    return f"{' ' * len(text[1])}{text[2]} " if _PHRASE.search(f"{text[2]}:") else text[0]


def _innermost(outer: Statement) -> Statement:
    if outer.text.isdecimal():
        return outer
    inside = (*_boxes(outer.text), *_hash_lines(outer.text, False), *_phrases(outer.text, False))
    inner = max((each for each in inside if not each.is_aside), key=_place, default=None)
    if inner is None:
        return outer
    return outer._replace(
        text=inner.text, whole=inner.whole, form=Form.BOX if inner.form is Form.BOX else Form.FIELD
    )


def _enclosed(text: str, form: Form, start: int, end: int) -> Statement:
    return Statement(text, form, start, end, text)


def _place(statement: Statement) -> tuple[bool, int]:
    return not statement.is_aside, statement.place


def _boxes(reply: str) -> Iterator[Statement]:
    """Yield the boxed answers. Adjacent boxes form one list, so that boxing every candidate earns nothing."""
    if "box" not in reply:
        return
    listed: list[str] = []
    first_start = last_end = 0
    for start, content_start, end in _box_spans(reply):
        if listed and not _BETWEEN_LISTED_BOXES.fullmatch(reply, last_end, start):
            yield _enclosed(", ".join(dict.fromkeys(listed)), Form.BOX, first_start, last_end)
            listed = []
        if not listed:
            first_start = start
        listed.append(reply[content_start : end - 1].strip())
        last_end = end
    if listed:
        yield _enclosed(", ".join(dict.fromkeys(listed)), Form.BOX, first_start, last_end)
    for bare in _BARE_BOX.finditer(reply):
        yield _enclosed(bare[1], Form.BOX, *bare.span())


def _box_spans(reply: str) -> Iterator[tuple[int, int, int]]:
    """Yield where each innermost closed box starts, where its content starts, and where it ends."""
    box: re.Match[str] | None = None
    depth = 0
    for token in _BOX_OR_BRACE.finditer(reply):
        if len(token[0]) > 2:
            box, depth = token, 1
        elif box and token[0] in ("{", "}"):
            depth += 1 if token[0] == "{" else -1
            if depth == 0:
                yield box.start(), box.end(), token.end()
                box = None


def _tags(reply: str, truncated: bool) -> Iterator[Statement]:
    if ">" not in reply and "]" not in reply:
        return
    tags = list(_TAG.finditer(reply))
    # If the reply has an <answer> tag, its <solution> tag holds only the working.
    if any("answer" in tag[0].lower() for tag in tags):
        tags = [tag for tag in tags if "solution" not in tag[0].lower()]
    opening = None
    for tag in tags:
        if not any(tag.groups()):
            opening = tag
        elif opening:
            yield _enclosed(reply[opening.end() : tag.start()].strip(), Form.FIELD, opening.end(), tag.end())
            opening = None
    # A closing tag that served as the stop string is not in the text.
    if opening and not truncated and "\n" not in (rest := reply[opening.end() :].strip()):
        yield _enclosed(rest, Form.FIELD, opening.end(), len(reply))


def _json_fields(reply: str) -> Iterator[Statement]:
    """Yield the answers in JSON fields.

    Each is placed at the end of its object, so that an explanation in a later field does not override it.
    """
    if "{" not in reply:
        return
    for field in deque(_JSON_FIELD.finditer(reply), maxlen=_MOST_STATEMENTS):
        text = field[3] or (field[4] or "").replace('"', "") or field[5] or ""
        # Models leave the backslash of \frac or \times single, which JSON would read as a control character.
        with suppress(ValueError):
            text = json.loads('"' + re.sub(r'\\(\\|"|u[0-9a-fA-F]{4})?', _escaped, text) + '"')
        rest = _REST_OF_OBJECT.match(reply, field.end())
        end = (rest or field).end()
        # Tool outputs have a "result" field too, so it counts only in an object that ends the reply.
        is_result = field[0][1:].lower().startswith("result")
        if not is_result or not reply[end:].strip("`\n "):
            yield _enclosed(text.strip(), Form.FIELD, field.start(), end - is_result)


def _escaped(backslash: re.Match[str]) -> str:
    return backslash[0] if backslash[1] else "\\\\"


def _hash_lines(reply: str, truncated: bool) -> Iterator[Statement]:
    if "####" not in reply:
        return
    last = len(reply.rstrip())
    for line in deque(_HASHES.finditer(reply), maxlen=_MOST_STATEMENTS):
        ends_reply = line.end(1) >= last and not truncated
        is_answer = ends_reply or (line[2] and not _HEADING.search(line[1]))
        if is_answer and not (_has_statement(line[1]) or _PHRASE.search(f"{line[1]}\n")):
            yield _enclosed(_stripped(line[1]), Form.FIELD, *line.span(1))


def _phrases(reply: str, truncated: bool) -> Iterator[Statement]:
    for phrase in deque(_phrase_matches(reply), maxlen=_MOST_STATEMENTS):
        start = phrase.start()
        if phrase["heading"] and not _BEFORE_HEADING.search(reply, max(0, start - 40), start):
            continue
        if not phrase["verb"] and _BEFORE_CHECK.search(reply, max(0, start - 40), start):
            continue
        sentence = _SENTENCE.match(reply, phrase.end())
        if not sentence or (truncated and not sentence[2]) or _has_statement(sentence[1]):
            continue
        text = _stripped(sentence[1])
        if not text.startswith("不是"):
            form = Form.SENTENCE if phrase["verb"] or phrase["verb_abroad"] else Form.MARKER
            end, whole = phrase.end(), reply[phrase.start("gap") : phrase.end() + _LONGEST_WHOLE]
            yield Statement(text, form, end, end, whole, _is_aside(phrase, text), bool(phrase["step"]))


def _is_aside(phrase: re.Match[str], text: str) -> bool:
    if not phrase["verb"]:
        return False
    reply, start = phrase.string, phrase.start()
    if phrase["verb"] == "would be" and _BEFORE_SUPPOSITION.search(reply, max(0, start - 200), start):
        return True
    is_remark = _REMARK.match(text) and not NO_ANSWER.match(text)
    return bool(is_remark or _BEFORE_REMARK.search(reply, max(0, start - 20), start))


def _phrase_matches(reply: str) -> Iterator[re.Match[str]]:
    """Try the regex only at the cues, since finding those is much faster."""
    lowered = reply.replace("İ", "i").lower()  # In lower case, İ would be two characters.
    cues = [cue for cue in (_ASCII_CUES if reply.isascii() else _CUES) if cue in lowered]
    end = 0
    for start in sorted([found.start() for cue in cues for found in re.finditer(cue, lowered)]):
        if start >= end and (phrase := _PHRASE.match(reply, start)):
            end = phrase.end()
            yield phrase


def _has_statement(text: str) -> bool:
    return "\\boxed" in text or _TAG.search(text) is not None


def _stripped(text: str) -> str:
    if text.strip(" .") == "*":
        return "*"
    text = text.strip(" \t\r*`")
    return text if text.endswith("...") else text.removesuffix(".").removesuffix("。").strip("*`")
