"""Finding the functions under test that have a built-in's name, as `sum(a, b)` has.

Only the row decides. If a solution could claim a name by defining it, it could replace the `len` that checks it.
"""

import ast
import builtins
import re
from collections.abc import Sequence

from offleash.grading.suites.checks import checks_in
from offleash.grading.suites.syntax import Function, called_name, called_names, defined_names, used_names

BUILT_INS = frozenset(vars(builtins))
# Tests use the other built-ins to make arguments and to check results, so those need more evidence.
_EXERCISES = {
    *("sum", "min", "max", "pow", "divmod", "bin", "oct", "hex", "chr", "ord", "hash", "format"),
    *("filter", "map", "zip", "reversed", "enumerate", "slice"),
}
_OF_TESTING = {"self", "pytest", "math"}
_NAME = r"[`*'\"]*(\w+)(?:\([^()\n]{0,80}\))?[`*'\"]*"
_ASKED_FOR = re.compile(
    r"\b(?:def|write|(?:re-?)?implement|define|create|complete)"
    r"(?:[ ,:]+(?:an?|the|two|your|own|version|of|python|functions?|class|named|called)){0,8}"
    rf"[ :]+(?:(?<!\ba )(?<!\bthe )|(?=\S+ function)){_NAME}(?: and {_NAME})?"
)
_STEM = 4


def built_ins_under_test(scripts: Sequence[ast.Module], statement: str, tests_others: bool) -> set[str]:
    """Return the built-ins' names that the scripts take from the solution, or none if that is unclear.

    `tests_others` says that the row's tests take some other name from it.
    """
    nodes = [node for script in scripts for node in ast.walk(script)]
    used = (used_names(nodes) & BUILT_INS) - defined_names(nodes)
    if not used:
        return set()
    statement = statement.lower()
    asked = {name for names in _ASKED_FOR.findall(statement) for name in names}
    words = set(re.findall(r"\w+", statement))
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    around_a_call = {
        called_name(call) for call in calls if any(called_names(ast.walk(each)) for each in call.args)
    }
    # "Length" speaks of `len`, but in `len(sorted(x))` that is only the check.
    spoken_of = {
        name for name in used - around_a_call if any(word.startswith(name[:_STEM]) for word in words)
    }

    def subject(names: set[str]) -> set[str]:
        likeliest = names & asked or names & _EXERCISES or names & spoken_of
        return likeliest if len(likeliest) == 1 else set()

    # A check of nothing but built-ins and constants would test Python, unless one of them is the solution's.
    checks = (used_names(ast.walk(check)) - _OF_TESTING for script in scripts for check in checks_in(script))
    subjects = {name for names in checks if names <= used for name in subject(names)}
    certain = subjects & (asked | (_EXERCISES & words))
    if certain or tests_others:
        return certain
    if any(isinstance(node, Function) and not checks_in(node) for script in scripts for node in script.body):
        return subject(used & asked) or subject(subjects)  # The script may be testing a function of its own.
    return subject(used) or subject(subjects)
