"""What a model sees of a suite: an example, a failure, or the tests for a teacher."""

import ast
from collections.abc import Sequence

from offleash.grading.suites.checks import checks_in, last_line_shown
from offleash.grading.suites.syntax import parse
from offleash.grading.suites.types import Calls, Runs, Script, Suite

HIDDEN = "It failed a hidden test."
LONGEST_SHOWN = 300


def example_test(suite: Suite) -> str | None:
    """Return the first test, if it is self-contained and may be shown."""
    part = suite.parts[0]
    if isinstance(part, Calls):
        return part.as_assert(0) if part.shows(0, len(part.cases)) else None
    if isinstance(part, Script):
        simple = (each for each in checks_in(parse(part.text)) if isinstance(each, ast.Assert | ast.Expr))
        checks = [each for each in simple if any(isinstance(node, ast.Call) for node in ast.walk(each))]
        if checks and checks[0].col_offset == 0 and part.shows(0, len(checks)):
            return ast.get_source_segment(part.text, checks[0])
    return None


def suite_source(suite: Suite | None) -> str | None:
    """Return the tests that are not private, as text."""
    texts = []
    for part in suite.parts if suite else ():
        if part.private:
            continue
        if isinstance(part, Runs):
            texts += [f"Input:\n{given}\nOutput:\n{wanted}" for given, wanted in part.cases]
        elif isinstance(part, Calls):
            texts += map(part.as_assert, range(len(part.cases)))
        else:
            texts.append(part.text.strip())
    return "\n".join(texts) or None


def call_failure(part: Calls, index: int, why: str) -> str:
    return _failed(part.as_assert(index), why) if part.shows(index, len(part.cases)) else HIDDEN


def script_failure(script: Script, lines: Sequence[int], why: str) -> str:
    """Describe a failure in the statements that start at these lines, which are ordered innermost first."""
    tree = parse(script.text)
    last_shown = last_line_shown(script, tree)
    by_line = {check.lineno: check for check in checks_in(tree)}
    failed = [by_line[line] for line in lines if line in by_line]
    if not lines or lines[0] > last_shown or any(check.lineno > last_shown for check in failed):
        return HIDDEN
    if not failed or (failed[0].end_lineno or 0) > last_shown:
        return why
    return _failed(ast.get_source_segment(script.text, failed[0]) or "", why)


def _failed(test: str, why: str) -> str:
    return f"It failed `{test[:LONGEST_SHOWN]}`. {why}"
