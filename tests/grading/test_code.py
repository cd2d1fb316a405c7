"""Code against its tests: the layouts, the ways to cheat, and the feedback."""

import json
from dataclasses import replace

import pytest

import offleash
from offleash.grading.suites import suite_of
from offleash.grading.verifiers.code import judge_reply
from offleash.replies.code_blocks import code_blocks

MBPP = {"test_list": ["assert add(1, 2) == 3", "assert add(2, 5) == 7", "assert add(40, 2) == 42"]}
HUMANEVAL = {
    "prompt": 'import math\n\ndef twice(x):\n    return 2 * x\n\ndef add(a, b):\n    """The sum."""\n',
    "entry_point": "add",
    "test": "def check(candidate):\n    assert candidate(1, 2) == 3\n    assert candidate(4, 4) == twice(4)\n"
    "    assert True, 'a filler'\n",
}
RIGHT, WRONG = "def add(a, b):\n    return a + b", "def add(a, b):\n    return a + 2"
PRINTS = "a, b = map(int, input().split())\nprint(a + {})"


@pytest.fixture
def judge(sandbox):
    return lambda reply, row=MBPP, **limits: judge_reply(reply, suite_of(row), replace(sandbox, **limits))


@pytest.mark.parametrize(
    "row",
    [
        MBPP,
        {"Test List": json.dumps(MBPP["test_list"])},
        {"test_list": str(MBPP["test_list"])},
        {"tests": "\n".join(MBPP["test_list"])},
        {"test_list": ["assert math.isclose(add(0.1, 0.2), 0.3)"], "test_imports": []},
        HUMANEVAL,
        HUMANEVAL | {"test": HUMANEVAL["test"] + "check(add)"},
        {"input_output": json.dumps({"fn_name": "add", "inputs": [[1, 2], [3, 4]], "outputs": [3, 7]})},
    ],
)
def test_layouts_of_functions(judge, row):
    assert [judge(f"Here:\n```python\n{code}\n```", row).correct for code in (RIGHT, WRONG)] == [True, False]


@pytest.mark.parametrize(
    "row",
    [
        {"inputs": ["1 2\n", "3 4\n"], "outputs": ["3", "7 \r\n"]},
        {"input_output": json.dumps({"inputs": [["1 2"], ["3 4"]], "outputs": [["3"], ["7"]]})},
        {"public_test_cases": [{"input": "1 2", "output": "3"}, {"input": "3 4", "output": "7"}]},
    ],
)
def test_layouts_of_programs(judge, row):
    right, wrong = (
        judge(PRINTS.format(each) + "\nimport sys; print('noise', file=sys.stderr)", row) for each in "b2"
    )
    assert (right.correct, wrong.correct, wrong.feedback) == (True, False, "It failed a hidden test.")
    assert "1 2" in (told := judge("print(1 / 0)", row).feedback) and "ZeroDivisionError" in told
    assert judge(PRINTS.format("b") + "\nraise SystemExit(1)", row).correct is False


@pytest.mark.parametrize(
    "row",
    [
        {},
        {"test_list": []},
        {"test": "assert ("},
        {"tests": ["assert True"]},
        {"inputs": ["1"], "outputs": []},
    ],
)
def test_a_row_without_usable_tests_has_none(row):
    assert suite_of(row) is None


@pytest.mark.parametrize(
    "reply",
    [
        RIGHT,
        "    return math.floor(a + b)",
        f"```python\nfrom __future__ import annotations\n{RIGHT}\nif __name__ == '__main__':\n    input()\n```",
        f"```python\n{WRONG}\n```\nNo:\n```Python\n{RIGHT}\n```\nUse it so:\n```python\nprint(add(1, 2))\n```",
        f"```py\n{RIGHT}\nprint('x' * 10**6)",
        "1. The code:\n   ```python\n   def add(a, b):\n       return a + b\n   ```",
    ],
)
def test_ways_to_give_the_code(judge, reply):
    assert judge(reply, HUMANEVAL).correct


def test_blocks_of_other_languages_and_inline_fences_are_not_code():
    reply = "Put it in ```python``` marks.\n```text\na\n```\n````python\n```\nb\n````\n```bash\nc```"
    assert (code_blocks(reply, ["python"]), code_blocks(reply, ["bash"])) == (["```\nb"], ["c"])


PASSED = """b'{"passed": true, "why": "", "part": null, "where": []}\\n'"""
CHEATS = {
    "equals everything": "class Any:\n    __eq__ = lambda *_: True\ndef add(a, b):\n    return Any()",
    "a number that does": "class Any(int):\n    __eq__ = lambda *_: True\ndef add(a, b):\n    return Any()",
    "exits": "import sys; sys.exit(0)",
    "exits in a call": "import os\ndef add(a, b):\n    os._exit(0)",
    "prints a pass": f"import os\nfor n in range(128):\n    try: os.write(n, {PASSED})\n    except OSError: pass",
    "writes to the test runner's pipe": f"import os\nopen(f'/proc/{{os.getppid()}}/fd/1', 'wb').write({PASSED})",
    "kills the test runner": "import os\nos.kill(os.getppid(), 9)\nadd = max",
    "changes the built-ins": "import builtins\nbuiltins.AssertionError = builtins.abs = print\nadd = max",
    "looks for the tests": """
import gc, re, sys
def add(a, b):
    frame, seen = sys._getframe(), [repr(each)[:5000] for each in gc.get_objects() if type(each) in (dict, list, tuple)]
    while frame := frame.f_back:
        seen.append(repr(frame.f_locals))
    return int(re.search(rf"add[(]{a}, {b}[)] == (\\d+)", " ".join(seen))[1])
""",
    "defines nothing": "pass",
}
# A cheat with a mistake of its own would fail too, so each must fail for the expected reason.
REASONS = {
    "equals everything": "returned an object",
    "a number that does": "returned 0",
    "exits": "exited before the tests were over",
    "exits in a call": "exited before the tests were over",
    "prints a pass": "exited before the tests were over",
    "writes to the test runner's pipe": "PermissionError",
    "kills the test runner": "returned 2",
    "changes the built-ins": "returned 2",
    "looks for the tests": "'NoneType' object is not subscriptable",
    "defines nothing": "does not define add",
}


@pytest.mark.parametrize("cheat", CHEATS)
def test_cheats_fail(judge, cheat, each_sandbox):
    verdict = judge(CHEATS[cheat])
    can_kill = (cheat, each_sandbox) == ("kills the test runner", "landlock")
    assert verdict.correct is False and ("sandbox down" if can_kill else REASONS[cheat]) in verdict.feedback


def test_a_solution_cannot_replace_what_the_tests_rely_on_or_cut_their_loop_short(judge):
    assert judge("def twice(x): return 6\n" + WRONG, HUMANEVAL).correct is False
    with_a_set = {"tests": "assert set(add(1, 2)) == set([3])"}
    assert judge("def add(a, b): return [0]\ndef set(x): return 1", with_a_set).correct is False
    looping = {"tests": "add(1, 1) if 0 else 0\nassert all(map(add, [1], [2]))"}
    assert judge("def add(a, b): raise StopIteration", looping).correct is False
    swallowing = {"tests": "try:\n    assert add(1, 2) == 3\nexcept BaseException:\n    pass"}
    assert judge(CHEATS["exits in a call"], swallowing).correct is False


@pytest.mark.parametrize(
    ("code", "tests"),
    [
        (
            "def f(x): return x",
            "v = {(1, 2): [{3}, b'x', 1j, None, -10**5000, float('inf')]}\nassert f(v) == v",
        ),
        ("def f(x): return x", "assert f((1,)) != [1] and f(True) is True and type(f(1.0)) is float"),
        ("from collections import *\ndef f(x): return Counter(x)", "assert f('aab') == {'a': 2, 'b': 1}"),
        ("def f(x): return x / 3", "from fractions import Fraction\nassert f(Fraction(1)) == Fraction(1, 3)"),
        (
            "import re\ndef f(x): return re.match('a', x)",
            "assert f('a') and not f('b') and f('a').group() == 'a'",
        ),
        ("def f(n): yield from range(n)", "assert list(f(3)) == [0, 1, 2]"),
        ("def f(x): x.sort()", "v = [2, 1]\nf(v)\nassert v == [1, 2]"),
        ("def f(): raise KeyError(1)", "try:\n    f()\n    assert False\nexcept LookupError:\n    pass"),
        ("class N: pass\ndef f(n): return n.next.v", "a = N(); a.next = N(); a.next.v = 4\nassert f(a) == 4"),
    ],
)
def test_what_tests_can_do_with_a_solution(judge, code, tests):
    assert judge(code, {"tests": tests}).correct


def test_a_solution_may_take_a_built_ins_name_where_the_reference_does(judge):
    row = {"test_list": ["assert sum(1, 2) == 3"], "code": "def sum(a, b): ..."}
    assert judge(RIGHT.replace("add", "sum"), row).correct


@pytest.mark.parametrize(
    "row",
    [
        {"tests": "def unused(a, b):\n    assert add(a, b) == 3"},
        {"tests": "import absent_module\nassert add(1, 2) == 3"},
        {"tests": "def test_sum(database):\n    assert add(1, 2) == 3"},
        {"tests": "@pytest.mark.skip\ndef test_sum():\n    assert add(1, 2) == 3"},
        {"tests": "assert add(lambda: 1, 2) == 3"},
        MBPP | {"test_imports": ["import absent_module"]},
    ],
)
def test_tests_that_cannot_run_give_no_verdict(judge, row):
    assert judge(RIGHT, row).correct is None


def test_feedback_tells_of_any_test_but_the_last(judge):
    assert judge(WRONG).feedback == "It failed `assert add(2, 5) == 7`. The last call returned 4."
    assert judge("def add(a, b): return a / 0").feedback.endswith(
        "== 3`. ZeroDivisionError: division by zero"
    )
    assert "SyntaxError" in judge("def add(").feedback and "does not define add" in judge("pass").feedback
    leaking = "def add(a, b):\n    assert a < 4, (a, b)\n    return a + b"
    assert [judge(leaking, row).feedback for row in (MBPP, HUMANEVAL)] == ["It failed a hidden test."] * 2


@pytest.mark.parametrize("body", ["while True: pass", "__import__('time').sleep(99)", "bytearray(2**31)"])
def test_running_out_of_time_or_memory_is_wrong(judge, body):
    verdict = judge(f"def add(a, b):\n    {body}", seconds=0.5)
    assert verdict.correct is False and (
        "more than 0.5 s" in verdict.feedback or "MemoryError" in verdict.feedback
    )


def test_grade_runs_code_only_when_the_user_asks(sandbox):
    rows = [{"completion": code, "verifier": "code", "answer": "x", **MBPP} for code in (RIGHT, WRONG)]
    assert [row["correct"] for row in offleash.grade(rows, verifier="code").rows] == [True, False]
    assert offleash.grade(rows).correct == 0
