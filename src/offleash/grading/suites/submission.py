"""Picking the solution out of a reply, which may also hold drafts, usage and sample output."""

import ast
import re

from offleash.grading.suites.syntax import parsed
from offleash.grading.suites.types import Suite
from offleash.replies.code_blocks import labelled_blocks

_PYTHON = ("python", "python3", "py", "py3")
_READS_INPUT = r"\binput\s*\(|\bstdin\b(?!\s*=)|\bopen\(0\b|\bread\(0\b|\bfileinput\b"
_TAGS = ("answer", "code", "solution")


def code_in(reply: str, suite: Suite | None) -> str:
    """Return the last block that defines what the tests call or that reads input, or else the last with code."""
    blocks = [(label, text) for label, text in labelled_blocks(reply) if label in (*_PYTHON, "")]
    if not blocks:
        return _without_tags(reply).rstrip()
    if len(blocks) == 1:
        return blocks[0][1]
    sign = _sign_of_solution(suite)

    def rank(block: tuple[str, str]) -> tuple[bool, bool, bool]:
        label, text = block
        tree = parsed(text)
        # A labelled block that does not parse is a faulty solution, or the body of a function.
        is_code = _does_something(tree) if tree else bool(label) and not text.lstrip().startswith(">>>")
        has_sign = bool(sign and (label or tree) and re.search(sign, text, re.MULTILINE))
        return has_sign, is_code, bool(label) and not is_code

    return max(reversed(blocks), key=rank)[1]


def _sign_of_solution(suite: Suite | None) -> str:
    """Return a regular expression that matches a line which only the solution is likely to have."""
    if suite is None:
        return ""
    if suite.uses_stdin:
        return rf"^[^#\n]*?(?:{_READS_INPUT})"
    names = "|".join(map(re.escape, filter(None, (*suite.names, suite.entry_point.rpartition(".")[2]))))
    return rf"^[ \t]*+(?:async def|def|class) (?:{names})\b|^(?:{names}) = lambda\b"


def _does_something(tree: ast.Module) -> bool:
    """Return whether the code is a program, rather than sample input or output that parses as Python."""
    acting = (ast.Call, ast.FunctionDef, ast.Lambda, ast.ClassDef, ast.Import, ast.ImportFrom, ast.Return)
    return any(isinstance(node, acting) for node in ast.walk(tree))


def _without_tags(reply: str) -> str:
    for tag in _TAGS:
        before, closed, after = reply.rpartition(f"</{tag}>")
        if closed and not after.strip() and f"<{tag}>" in before:
            reply = before.rpartition(f"<{tag}>")[2]
    return reply
