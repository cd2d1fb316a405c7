"""The places where a reply states its answer: a box, an answer tag, a `####` line or "the answer is".

Every scan is linear in the length of the reply, which a model may fill with anything.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_ODD_SPACE = re.compile("[\u00a0\u2000-\u200a\u202f\u205f\u3000]")
_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox)\s{0,3}\{|\\.|[{}]", re.DOTALL)
_BARE_BOX = re.compile(r"\\boxed +([^\s${}]{1,100})(?=[\s$])")
_BETWEEN_LISTED_BOXES = re.compile(r"(?:[\s$,;]|\\[()\[\] ,]|\\q?quad|\\text\{|\}|\b(?:or|and)\b){0,30}")
_TAG = re.compile(r"</?answer>", re.IGNORECASE)
# The line must hold a number alone, since "#### 2. Add them" is a Markdown heading.
_HASHES = re.compile(r"####[ \t]{0,9}([-−+$€£]{0,2}[\d.,/]{0,99}\d%?)\.?[ \t\r]{0,9}(\n|\Z)")
_PHRASE = re.compile(r"\banswer\b[* ]{0,4}(?:is\b(?! not\b)|:|=)[\s:*]{0,20}", re.IGNORECASE)
_SENTENCE = re.compile(
    r"(\$\$[^$]{1,300}\$\$|\\\[.{1,300}?\\\]|[^\n]{1,300}?)([.!](?=[\s*])|\n|\Z)", re.DOTALL
)

# A reply that states more answers than this is judged on its last ones.
_MOST_STATEMENTS = 50


@dataclass(frozen=True)
class Statement:
    text: str
    end: int
    boxed: bool = False
    """A box holds the answer and nothing else. The other kinds may wrap it in words."""


def plain_spaces(text: str) -> str:
    """Some models, and text pasted from a page, have no-break and thin spaces between their words."""
    return _ODD_SPACE.sub(" ", text)


def final_statements(reply: str, truncated: bool = False) -> list[Statement]:
    """The reply's statements, the latest first. Of a truncated reply, only those that are complete."""
    reply = plain_spaces(reply)
    found = [*_boxes(reply), *_tags(reply), *_lines(reply, truncated)]
    found = [statement for statement in found if statement.text]
    return sorted(found, key=lambda statement: -statement.end)[:_MOST_STATEMENTS]


def _boxes(reply: str) -> Iterator[Statement]:
    """Boxes side by side are one list, so that boxing every candidate does not win on the last."""
    listed: list[str] = []
    last_end = 0
    for start, content_start, end in _box_spans(reply):
        if listed and not _BETWEEN_LISTED_BOXES.fullmatch(reply, last_end, start):
            yield Statement(", ".join(dict.fromkeys(listed)), last_end, boxed=True)
            listed = []
        listed.append(reply[content_start : end - 1].strip())
        last_end = end
    if listed:
        yield Statement(", ".join(dict.fromkeys(listed)), last_end, boxed=True)
    for bare in _BARE_BOX.finditer(reply):
        yield Statement(bare[1], bare.end(), boxed=True)


def _box_spans(reply: str) -> Iterator[tuple[int, int, int]]:
    """Where each innermost closed box starts, where its content starts, and where it ends."""
    if "\\boxed" not in reply and "\\fbox" not in reply:
        return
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


def _tags(reply: str) -> Iterator[Statement]:
    start = None
    for tag in _TAG.finditer(reply):
        if tag[0][1] != "/":
            start = tag.end()
        elif start is not None:
            content = reply[start : tag.start()].strip()
            if "\\boxed" not in content:
                yield Statement(content, tag.end())
            start = None


def _lines(reply: str, truncated: bool) -> Iterator[Statement]:
    sentences = (_SENTENCE.match(reply, phrase.end()) for phrase in _PHRASE.finditer(reply))
    for match in (*_HASHES.finditer(reply), *filter(None, sentences)):
        text, terminator = match[1], match[2]
        if (terminator or not truncated) and "\\boxed" not in text and not _TAG.search(text):
            yield Statement(text.strip(" \t\r*`").removesuffix(".").strip("*`"), match.end(1))
