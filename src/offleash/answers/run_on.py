"""Cutting a reply down to its answer to the question asked: not to the prompt's examples, nor to one it makes up."""

import re
from itertools import islice, pairwise, takewhile

from offleash.answers.statements import statements_in
from offleash.replies.reasoning import END_TOKENS

_END = re.compile("|".join(map(re.escape, (*END_TOKENS, "<|im_start|>", "<start_of_turn>", "[INST]"))))
_LABEL = re.compile(
    r"(?:^|(?<=[.!。] )|(?<=。))[#*> \t]{0,9}"
    r"(?:(?P<role>Human|User|USER)\**:|\[(?:Question|Problem)\]"
    r"|(?i:(?:next |new |another |follow-up )?(?:(?P<prompt>question|instruction|input|Q)"
    r"|problem|exercise|example|task)"
    r"|问题?|题目)"
    r" ?#?\d{0,3}\**(?::|(?<=\d)\.|[ \t]*$))",
    re.MULTILINE,
)
_ASKS = re.compile(
    r"\?|[求多几]|\b(?:find|compute|calculate|solve|evaluate|determine|simplify|what|how|which|write)\b",
    re.IGNORECASE,
)
_UNLABELLED = re.compile(
    r"^[^\n]{0,600}?\b(?:[Hh]ow (?:many|much|long|far|old)|[Ww]hat (?:is|are|was|fraction|percent\w*))"
    r"\b[^\n?]{0,300}\?",
    re.MULTILINE,
)
_OWN_THOUGHT = re.compile(r"\b(?:I|[Ww]e|[Ww]ait|[Hh]mm|[Bb]ut|[Ll]et|[Nn]ow|[Ss]o|[Cc]heck|[Aa]ctually)\b")
_ANSWERED = re.compile(
    r"(?i:\b(?:answer|output|solution|response)|\bA|答案?)\**(?::| is)\W*\w|####|\\boxed\{\w"
)
_NUMBER, _WORD = re.compile(r"\d+"), re.compile(r"[a-z]{3,}|[\u4e00-\u9fff]")
_LONGEST_QUESTION, _MOST_TRIED = 600, 20
_SHARE_OF_A_RESTATEMENT = 0.7


def own_reply(reply: str, question: str = "") -> str:
    if "<" in reply or "[" in reply:
        start = len(reply) - len(reply.lstrip())
        end = _END.search(reply, start + 1)
        reply = reply[: end.start()] if end else reply
    if "?" in reply or ":" in reply or "[" in reply or "#" in reply:
        reply, question = _without_examples(reply, question)
        reply = reply[: _labelled_question(reply, question)]
    if "?" in reply:
        reply = reply[: _unlabelled_question(reply, question)]
    return reply


def _without_examples(reply: str, prompt: str) -> tuple[str, str]:
    """Remove the prompt's worked examples from the prompt, and from a reply that goes through them again."""
    if ":" not in prompt:
        return reply, prompt
    *earlier, (_, asked) = _blocks(prompt)
    examples = [text for _, text in earlier if _ANSWERED.search(text)]
    if not examples or not _LABEL.search(reply):
        return reply, prompt
    kept = []
    for label, text in _blocks(reply):
        closest = max(asked, *examples, key=lambda known: sum(takewhile(bool, map(str.__eq__, known, text))))
        if label and closest is not asked and text.startswith(closest.partition("\n")[0].rstrip()):
            answer = _ANSWERED.search(text)
            kept.append(text[answer.end() :].partition("\n\n")[2] if answer else "")
        else:
            kept.append(f"{label} {text}")
    return "".join(kept), asked


def _blocks(text: str) -> list[tuple[str, str]]:
    """Return what comes before the first label, and then each label with the text under it."""
    spans = [(0, 0), *(label.span() for label in _LABEL.finditer(text)), (len(text), len(text))]
    return [(text[start:end], text[end:stop].lstrip("* \n")) for (start, end), (stop, _) in pairwise(spans)]


def _labelled_question(reply: str, question: str) -> int | None:
    """Return where a label such as "Question:" follows an answer and introduces a different question."""
    for label in islice(_LABEL.finditer(reply), _MOST_TRIED):
        before = reply[: label.start()]
        asked = reply[label.end() : label.end() + _LONGEST_QUESTION].strip().partition("\n\n")[0]
        sets_a_task = _ASKS.search(asked) or (
            label["prompt"] and _NUMBER.search(asked) and statements_in(before)
        )
        if not label["role"] and (not sets_a_task or _restates(asked, question)):
            continue
        if statements_in(before) or re.search(r"= ?\W{0,2}\d|\A\W*(?:[\d.,/]+|[A-Za-z]+)\W*\Z", before):
            return label.start()
        if set(_NUMBER.findall(before)) - set(_NUMBER.findall(question or asked)):
            return label.start()
    return None


def _unlabelled_question(reply: str, question: str) -> int | None:
    """Return the start of a line that follows a stated answer and asks about new numbers."""
    for line in islice(_UNLABELLED.finditer(reply), _MOST_TRIED):
        before = reply[: line.start()]
        is_new = set(_NUMBER.findall(line[0])) - set(_NUMBER.findall(f"{question} {before}"))
        if is_new and not _OWN_THOUGHT.search(line[0]) and statements_in(before):
            return line.start()
    return None


def _restates(asked: str, question: str) -> bool:
    """Return whether the text asks the same question again, or a part of it."""
    asked = re.split(r"[?\n]", asked)[0].lower()
    words, known = _WORD.findall(asked), set(_WORD.findall(question.lower()))
    if not question or not set(_NUMBER.findall(asked)) <= set(_NUMBER.findall(question)):
        return False
    return sum(word in known for word in words) >= _SHARE_OF_A_RESTATEMENT * len(words)
