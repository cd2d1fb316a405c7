"""Every test of a row runs, in whatever column and style it is written."""

import base64
import json
import pickle
import zlib
from decimal import Decimal

import pytest

import offleash
from offleash import OffleashError
from offleash.environments.bugfix import BugFix
from offleash.environments.code import Code
from offleash.grading.suites import UnusableTests, compressed, read_suite, suite_of
from offleash.grading.suites.tolerance import Tolerance, same_output, stated_tolerance
from offleash.grading.verifiers.code import CodeVerifier, judge_reply
from offleash.records.problem import Problem, ProblemSet

HIDDEN = "It failed a hidden test."
# The wrong ones are right for 1 only.
CUBE, NOT_CUBE = "def cube(n):\n    return n ** 3", "def cube(n):\n    return n"
PROGRAM, NOT_PROGRAM = "print(int(input()) ** 3)", "print(1)"
EASY, HARD = {"input": "1\n", "output": "1\n"}, {"input": "7\n", "output": "343\n"}
SOLUTION = "class Solution:\n    def {}"


@pytest.fixture
def judge(sandbox):
    return lambda row, reply: judge_reply(reply, read_suite(row), sandbox)


@pytest.fixture
def grades(judge):
    return lambda row, *replies: [judge(row, reply).correct for reply in replies]


def packed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


def problems_of(rows):
    problems = (
        Problem(str(number), row.get("query", f"Task {number}."), columns=row, origin=f"line {number}")
        for number, row in enumerate(rows, 1)
    )
    return ProblemSet("rows.jsonl", tuple(problems))


@pytest.mark.parametrize(
    "row",
    [
        {"public_test_cases": json.dumps([EASY]), "private_test_cases": json.dumps([HARD])},
        {"private_test_cases": packed(json.dumps([HARD])), "public_test_cases": json.dumps([EASY])},
        {
            "public_tests": {"input": ["1\n"], "output": ["1\n"]},
            "private_tests": {"input": [], "output": []},
            "generated_tests": {"input": ["7\n"], "output": ["343\n"]},
        },
        {"examples": [EASY], "official_tests": [HARD], "generated_tests": 12, "input_mode": "stdio"},
        {"inputs": ["1"], "outputs": ["1"], "hidden_inputs": ["7"], "hidden_outputs": ["343"]},
        {"tests": [EASY], "secretTests": [{"stdin": "7", "expected_output": "343"}]},
        {"tests": [EASY], "hidden_input": "7", "hidden_output": "343"},
        {"tests": {"public": [EASY], "private": [HARD]}},
        {"verification_info": {"language": "python", "test_cases": [EASY, HARD | {"fn_name": None}]}},
        {
            "verification_info": str(
                {"test_cases": json.dumps({"inputs": ["1", "7"], "outputs": ["1", "343"]})}
            )
        },
        {"test": str({"stdin": ["1", "7"], "stdout": ["1", "343"]})},
        {"reward_model": {"ground_truth": json.dumps({"inputs": ["1", "7"], "outputs": ["1", "343"]})}},
        {"reward_model": json.dumps({"ground_truth": json.dumps([EASY, HARD])})},
        {"answer": packed(json.dumps({"inputs": ["1", "7"], "outputs": ["1", "343"], "fn_name": None}))},
    ],
)
def test_a_program_meets_the_tests_of_every_column(judge, row):
    assert judge(row, PROGRAM).correct
    assert (judge(row, NOT_PROGRAM).correct, judge(row, NOT_PROGRAM).feedback) == (False, HIDDEN)


@pytest.mark.parametrize(
    "row",
    [
        {"test_list": ["assert cube(1) == 1"], "challenge_test_list": ["assert cube(7) == 343"]},
        {"test_list": ["assert cube(1) == 1"], "test": "for n in range(9):\n    assert cube(n) == n * n * n"},
        {
            "test": "def test_a():\n    assert cube(1) == 1",
            "hidden_test": "def test_a():\n    assert cube(2) == 8",
        },
        {
            "tests": "assert cube(1) == 1",
            "input_output": {"fn_name": "cube", "inputs": [[2]], "outputs": [8]},
        },
        {
            "test_cases": [
                {"type": "function_call", "fn_name": "cube", "input": [n], "output": [n**3]} for n in (1, 2)
            ]
        },
        {
            "tests": [{"input": {"n": 1}, "expected": 1}, {"input": {"n": 2}, "expected": 8}],
            "entry_point": "cube",
        },
        {"tests": ["assert candidate(1) == 1", "assert candidate(2) == 8"], "entry_point": "cube"},
        {"test": "def check(candidate):\n    assert candidate(2) == 8", "prompt": "def cube(n):\n"},
        {"ground_truth": ["assert cube(1) == 1", "assert cube(2) == 8"]},
        {"answer": "assert cube(1) == 1\nassert cube(2) == 8"},
        {"reward_model": {"ground_truth": json.dumps({"pytest": "def test_it():\n    assert cube(2) == 8"})}},
        {"answer": f"{CUBE}\nassert cube(1) == 1", "hidden_tests": "assert cube(2) == 8"},
    ],
)
def test_a_function_meets_the_tests_of_every_column(grades, row):
    assert grades(row, CUBE, NOT_CUBE) == [True, False]


CASES = """import unittest
class Cubes(unittest.TestCase):
    def setUp(self):
        self.seven = 7
    def test_one(self):
        self.assertEqual(cube(1), 1)
    def test_seven(self):
        with self.subTest():
            self.assertEqual(cube(self.seven), 343)
"""
STYLES = {
    "bare comparisons": "cube(1) == 1\n(cube(7)\n == 343)",
    "a comparison with a message": "assert cube(1) == 1\ncube(7) == 343, 'seven'",
    "a function after an assert": "assert cube(1) == 1\ndef test_seven():\n    assert cube(7) == 343",
    "two functions of one name": "def test():\n    assert cube(7) == 343\ndef test():\n    assert cube(1) == 1",
    "a returned comparison": "assert cube(1) == 1\ndef test_seven():\n    return cube(7) == 343",
    "a function of another name": "assert cube(1) == 1\ndef verify():\n    assert cube(7) == 343",
    "an async function": "assert cube(1) == 1\nasync def test_seven():\n    assert cube(7) == 343",
    "an import of a name": "from solution import cube as f\ndef test_it():\n    assert f(7) == 343",
    "an import of all": "from solution import *\nfrom math import *\nassert isclose(cube(7), 343)",
    "an import of the module": "import solution\ndef test_it():\n    assert solution.cube(7) == 343",
    "a main guard": "assert cube(1) == 1\nif __name__ == '__main__':\n    assert cube(7) == 343",
    "an uncalled check": "def check(cube):\n    assert cube(7) == 343",
    "a raise": "if cube(7) != 343:\n    raise ValueError('seven')",
    "an exit status": "import sys\nif cube(7) != 343:\n    sys.exit(1)\nsys.exit(0)",
    "a caught failure": "for n in (1, 7):\n  try:\n    assert cube(n) == n**3\n  except AssertionError:\n    print(n)",
    "a lenient runner": "def test():\n  assert cube(7) == 343\ntry:\n  test()\nexcept Exception:\n  print()",
    "unittest alone": CASES,
    "a mixin": CASES.replace("Cubes(unittest.TestCase)", "Tests")
    + "class Cubes(Tests, unittest.TestCase): pass",
    "unittest.main as the exit status": CASES + "sys.exit(unittest.main())",
    "unittest.main": CASES + "unittest.main()",
    "unittest.main under a guard": CASES + "if __name__ == '__main__':\n    unittest.main(verbosity=2)",
    "a runner": CASES + "unittest.TextTestRunner().run(unittest.TestLoader().loadTestsFromTestCase(Cubes))",
    "a runner of some": CASES + "unittest.TextTestRunner().run(unittest.TestSuite([Cubes('test_one')]))",
    "parametrize": """import pytest
@pytest.mark.parametrize("n, wanted", [(1, 1), pytest.param(0, 9, marks=pytest.mark.xfail), (7, 343)])
@pytest.mark.parametrize("sign", [1, -1])
def test_it(n, wanted, sign):
    assert cube(sign * n) == sign * wanted
raise SystemExit(pytest.main([__file__]))""",
    "setup_module": "def setup_module():\n    global n\n    n = 7\ndef test_it():\n    assert cube(n) == 343",
    "approx": "from pytest import approx\ndef test_it():\n    assert [cube(0.1)] == approx([0.001])",
    "raises": "def test_it():\n    with pytest.raises(TypeError, match='operand'):\n        cube('a')",
    "raises by hand": "try:\n    cube('a')\n    assert False\nexcept Exception:\n    pass",
    "a class with fixtures": """import pytest
@pytest.fixture(params=[1, 7])
def side(request):
    yield request.param
class TestCube:
    def setup_method(self):
        self.power = 3
    def test_it(self, side):
        assert cube(side) == side ** self.power""",
}


@pytest.mark.parametrize("style", STYLES)
def test_styles_of_tests(grades, style):
    assert grades({"test": STYLES[style]}, CUBE, NOT_CUBE, "def cube(n): pass") == [True, False, False]


def test_a_test_that_the_script_runs_itself_runs_once(grades):
    counter = "calls = []\ndef tick():\n    calls.append(1)\n    return len(calls)"
    function = "def test_first():\n    assert tick() == 1\ntest_first()"
    case = (
        "class T(unittest.TestCase):\n    def test_first(self):\n        assert tick() == 1\nunittest.main()"
    )
    assert grades({"test": function}, counter) + grades({"test": case}, counter) == [True, True]


def test_there_is_no_pass_unless_a_check_ran(grades):
    row = {"test": "for n in evens(5):\n    assert n % 2 == 0"}
    assert grades(row, "def evens(n): return range(0, n, 2)", "def evens(n): return []") == [True, False]
    assert suite_of({"test": "print(cube(2))\nassert True"}) is None


SUM, NOT_SUM = "def sum(a, b): return a + b", "def sum(a, b): return a"
EVENS, NOT_EVENS = "def filter(xs): return [x for x in xs if x % 2 == 0]", "def filter(xs): return xs"
SIZE, NOT_SIZE = "def abs(x): return max(x, -x)", "def abs(x): return x"
# These would pass any check that used them.
RIGGED = {
    "len": "lambda x: 1",
    "set": "lambda x: 0",
    "abs": "lambda x: 0",
    "sorted": "lambda x: 0",
    "isinstance": "lambda *x: True",
    "max": "lambda *x: 8",
}


def rigged(code):
    """Return the code, with every checking built-in that it leaves alone redefined."""
    return "\n".join([*(f"{name} = {value}" for name, value in RIGGED.items()), code])


@pytest.mark.parametrize(
    ("row", "right", "wrong"),
    [
        ({"prompt": "Write sum(a, b).", "test_list": ["assert sum(3, 5) == 8"]}, SUM, NOT_SUM),
        ({"prompt": "Add two numbers.", "test": "assert abs(sum(0.1, 0.2) - 0.3) < 1e-9"}, SUM, NOT_SUM),
        ({"prompt": "Add, without the abs function.", "test": "assert abs(sum(1, 2) - 3) < 1"}, SUM, NOT_SUM),
        ({"test": "r = sum(1, 2)\nassert isinstance(r, int)\nassert r == 3"}, SUM, NOT_SUM),
        ({"test": "def check(f):\n    assert f(1, 2) == 3\ncheck(sum)"}, SUM, NOT_SUM),
        ({"answer": "assert sum(1, 2) == 3"}, SUM, NOT_SUM),
        ({"tests": "assert sum(1, 0) == 1", "hidden_tests": "assert sum(1, 2) == 3"}, SUM, NOT_SUM),
        ({"test": "assert set(filter(list(range(3)))) == set([0, 2])"}, EVENS, NOT_EVENS),
        ({"test": "assert sorted(filter([4, 1])) == sorted([4])"}, EVENS, NOT_EVENS),
        ({"test": "assert len([7]) == 1\nassert len(filter([1, 2])) == 1"}, EVENS, NOT_EVENS),
        ({"prompt": "Find the absolute value.", "test": "assert abs(-3) == 3"}, SIZE, NOT_SIZE),
        (
            {"prompt": "Implement `abs`.", "test": "for n in range(-2, 2):\n    assert abs(n) == max(n, -n)"},
            "def abs(x): return -x if x < 0 else x",
            NOT_SIZE,
        ),
        (
            {"prompt": "Write cube(n) and sum(a, b).", "test": "assert cube(2) == 8\nassert sum(1, 2) == 3"},
            f"{CUBE}\n{SUM}",
            f"{CUBE}\n{NOT_SUM}",
        ),
    ],
)
def test_the_function_under_test_may_have_a_built_ins_name(grades, row, right, wrong):
    assert grades(row, right, wrong, rigged(wrong), CUBE) == [True, False, False, False]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Write cube(n). Do not use the abs function.", "test": "assert abs(cube(2) - 8) < 1e-9"},
        {
            "prompt": "Write cube(n), using len(x).",
            "test": "assert len([0]) == 1\nassert len([0] * cube(2)) == 8",
        },
        {"prompt": "Find the max of the cubes.", "test": "r = [cube(1), cube(2)]\nassert max(r) == 8"},
        {"prompt": "Create a `set` of cubes.", "test": "assert set([cube(2)]) == set([8])"},
        {"code": f"{SIZE}\ndef cube(n): return abs(n) * n * n", "test": "assert abs(cube(2) - 8) < 1e-9"},
    ],
)
def test_a_built_in_that_checks_results_stays_pythons(grades, row):
    assert grades(row, CUBE, rigged(NOT_CUBE)) == [True, False]


@pytest.mark.parametrize(
    "tests",
    [
        "assert len([1, 2]) == 2",
        "assert round(abs(-2.2)) == 2",
        "assert eval('cube(2)') == 8",
        "assert sum(map(int, '12')) == 3",
        "def cube(n):\n    return pow(n, 3)\nassert cube(2) == 8",
    ],
)
def test_no_built_in_is_taken_on_a_guess(tests):
    with pytest.raises(UnusableTests, match="Name the function in `entry_point`"):
        read_suite({"prompt": "Write cube(n), rounded.", "test": tests})


def test_tests_see_the_solutions_output_exceptions_and_classes(grades):
    tests = """from solution import Stack, Empty
def test_it(capsys):
    stack = Stack()
    assert isinstance(stack, Stack) and str(stack) == "[]"
    with pytest.raises(Empty):
        stack.pop()
    assert capsys.readouterr().out == "popping\\n"
"""
    code = """class Empty(LookupError): pass
class Stack:
    def __str__(self): return "[]"
    def pop(self):
        print("popping")
        raise Empty"""
    wrong = code.replace("raise Empty", "raise LookupError"), code.replace("popping", "pushing")
    assert grades({"test": tests}, code, *wrong) == [True, False, False]


class Explosive:
    def __reduce__(self):
        return pytest.fail, ("A pickle was loaded.",)


@pytest.mark.parametrize(
    "more",
    [
        {"private_test_cases": '[{"input": "7", "outp'},
        {"private_test_cases": packed(Explosive())},
        {"private_test_cases": packed(json.dumps([HARD]))[:-12]},
        {"private_test_cases": [HARD | {"testtype": "interactive"}]},
        {"private_test_cases": [{"input": "7"}]},
        {"private_test_cases": {"file": "tests.zip"}},
        {"private_test_cases": "tests/private"},
        {"private_test_cases": "assert cube(7) == 343"},
        {"generated_tests": {"input": ["7", "8"], "output": ["343"]}},
        {"verification_info": "{"},
        {"hidden_inputs": ["7"]},
        {"verification_info": {"language": "cpp", "test_cases": [HARD]}},
        {"plus_input": [[7]]},
        {"generated_checker": "print(1)"},
    ],
)
def test_tests_that_cannot_be_used_leave_no_weaker_suite(more):
    assert suite_of({"public_test_cases": [EASY]})
    with pytest.raises(UnusableTests):
        read_suite({"public_test_cases": [EASY], **more})


def test_decompression_is_bounded(monkeypatch):
    monkeypatch.setattr(compressed, "MOST_BYTES", 1000)
    with pytest.raises(UnusableTests, match="larger than"):
        read_suite({"private_test_cases": packed(json.dumps([HARD] * 1000))})


def test_a_patch_that_cannot_reach_the_solution_gives_no_suite():
    tests = "from unittest.mock import patch\nwith patch({!r}):\n    assert roll() == 4"
    assert suite_of({"test": tests.format("random.randint")}) is None
    assert suite_of({"test": tests.format("sys.stdout")})
    assert suite_of({"test": "assert patch('abc', 1) == 'ab'"})


@pytest.mark.parametrize(
    "gold",
    [
        "f(2) == 4",
        "assert dominance",
        "assert yourself (politely)",
        "Use an assert, as in\nassert f(1) == 2\nand then go on.",
        r"\frac{1}{2}",
        "[[1, 2], [3, 4]]",
        ["input", "output"],
        {"target": 24, "numbers": [1, 2, 3]},
        {"input": "a word", "output": "its plural"},
        {"test": "t-test"},
        [{"name": "search", "arguments": {}}],
        12,
    ],
)
def test_other_golds_are_not_tests(gold):
    assert (
        read_suite({"answer": gold, "contest": "AMC", "num_tests": "3", "input": "x", "output": "y"}) is None
    )
    assert read_suite({"reward_model": {"ground_truth": gold}}) is None


def calls(inputs, outputs, **more):
    return {"input_output": json.dumps({"fn_name": "f", "inputs": inputs, "outputs": outputs}), **more}


@pytest.mark.parametrize(
    ("row", "right", "wrong"),
    [
        (calls([[2], [3]], [[4], [9]]), "x * x", ["x + x", "[[x * x]]", "4 if x == 2 else [9]"]),
        (calls([[2], [3]], [[[2, 2]], [[3, 3]]]), "(x, x)", ["x", "{x}"]),
        (
            calls([[1], [2]], [[1], [1, 2]]),
            "tuple(range(1, x + 1))",
            ["1 if x == 1 else [1, 2]", "[x, 1][-x:]"],
        ),
        (calls([[2]], [[2]], starter_code="def f(x) -> List[int]:"), "[x]", ["x"]),
        (calls([[2]], [{"2": [1, 2]}]), "{x: (1, x)}", ["{x: [1, x], '2': [1, x]}", "{x + 1: [1, x]}"]),
        (calls([[{"1": 5, "2": 6}]], [3]), "sum(x)", ["len(x)"]),
        (calls([[{"1": 5}]], [5]), "x['1']", ["'5'"]),
        (calls([[0.1], [1.1]], [0, 3]), "x * 3 - 0.3", ["x * 3 - 0.3001"]),
        (calls([[0.1]], [0.3]), "x * 3", ["0.3001"]),
        (calls([[3]], [0.3333], question="Answers within 10^-3 are accepted."), "1 / x", ["0.34"]),
        (calls([[1]], [10**12], question="The relative error may be 1e-6."), "10**12", ["10**12 + 1"]),
        (calls(["12", "35"], ["21", "53"]), "x[::-1]", ["int(x[::-1])"]),
        (calls(["[1, 2]", "[5]"], ["3", "5"]), "sum(x)", ["max(x)"]),
    ],
)
def test_results_are_compared_as_json_holds_them(grades, row, right, wrong):
    solutions = [f"def f(x):\n    return {each}" for each in (right, *wrong)]
    assert grades(row, *solutions) == [True] + [False] * len(wrong)


def test_leetcode_calls_have_the_usual_imports(grades):
    starter = SOLUTION.format("top(self, words: List[str], k: int) -> List[str]:\n        ")
    cases = [{"input": '["a", "b", "b"]\n1', "output": '["b"]', "testtype": "functional"}]
    row = {
        "starter_code": starter,
        "metadata": '{"func_name": "top"}',
        "public_test_cases": json.dumps(cases),
    }
    right = starter + "return nlargest(pow(k, 1, 5), set(words), key=Counter(words).get)"
    assert grades(row, right, starter + "return words[:k]", starter + "return 'b'") == [True, False, False]


def test_the_usual_imports_do_not_answer_for_the_solution(grades):
    row = {"input_output": {"fn_name": "gcd", "inputs": [[4, 6]], "outputs": [2]}}
    assert grades(row, "pass", SOLUTION.format("gcd(self, a, b): return gcd(a, b)")) == [False, True]
    row = {"prompt": "from math import *", "entry_point": "gcd", "test": "assert gcd(4, 6) == 2"}
    assert grades(row, "pass", "def gcd(a, b): return floor(2.5)") == [False, True]


LINKED = {
    "prompt": """from typing import *
class ListNode:
    def __init__(self, val=0, next=None):
        self.val, self.next = val, next
def linked(values):
    head = None
    for value in reversed(values):
        head = ListNode(value, head)
    return head
def values_of(head):
    values = []
    while head:
        values.append(head.val)
        head = head.next
    return values
""",
    "query": "Put a 0 after the first node.",
    "entry_point": "Solution().pad",
    "test": """def check(candidate):
    head = linked(range(1, 3000))
    assert candidate(head = head) is head
    assert values_of(head) == [1, 0, *range(2, 3000)]""",
    "input_output": [{"input": "head = [1]", "output": "[1, 0]"}],
}


def test_linked_lists_reach_the_solution_and_come_back(grades):
    right = SOLUTION.format(
        "pad(self, head):\n        head.next = ListNode(0, head.next)\n        return head"
    )
    lazy = SOLUTION.format("pad(self, head): return head")
    cheat = f"def values_of(head): return [1, 0, *range(2, 3000)]\n{lazy}"
    assert grades(LINKED, right, lazy, cheat) == [True, False, False]


def test_the_prompt_names_the_method_and_not_the_preamble(sandbox):
    (problem,) = Code(sandbox).pose(problems_of([LINKED])).problems
    assert problem.prompt == "Put a 0 after the first node.\nDefine the class Solution, with the method pad."


@pytest.mark.parametrize(
    ("statement", "absolute", "relative"),
    [
        ("Print the area to within 1e-4.", "1e-4", "0"),
        (r"It is accepted if its absolute or relative error doesn't exceed $10^{-9}$.", "1e-9", "1e-9"),
        ("With 1e-12 < x, the relative error must be at most 10 - 6.", "0", "1e-6"),
        ("Answers within 10<sup>-5</sup> of the actual answer will be accepted.", "1e-5", "0"),
        ("A tolerance of 0.001 applies.", "0.001", "0"),
        ("绝对误差不超过 10⁻³。", "0.001", "0"),
        ("Give it accurate to four decimal places.", "0.00005", "0"),
        ("Compute the root within 1E-7. The chance of an error is 0.05.", "1e-7", "0"),
        ("You may be off by 2 * 10^(-4).", "2e-4", "0"),
    ],
)
def test_ways_to_state_a_tolerance(statement, absolute, relative):
    assert stated_tolerance(statement) == Tolerance(Decimal(absolute), Decimal(relative))


@pytest.mark.parametrize(
    ("statement", "expected", "right", "wrong"),
    [
        (
            "The error may be 1e-3.",
            "x = 0.6667, 2.0",
            "x = 0.666, 2",
            ["x = 0.66, 2", "y = 0.6667, 2.0", "0.6667"],
        ),
        ("The error may be 1e-3.", "5000.0", "5.0000004e3", ["5000.1", "nan", "5000.0\n0"]),
        ("The relative error may be 1e-3.", "5000.0", "5001", ["5010"]),
        ("The relative error may be 1e-3.", "5000", "4999.9999999", ["5001", "5001.0", "05000"]),
        ("Count the trees within 0.01 miles.", "0.666667", "0.6666666666", ["0.66666", "0.666668"]),
        ("Give it to 3 decimal places.", "0.66666667", "0.667", ["0.666", "0.67"]),
        ("Print the version.", "1.10", "1.10 ", ["1.1"]),
        ("Print the count.", "3", "3", ["3.0"]),
        ("Round it to 6 decimal places.", "0.500000", "0.500000", ["0.5"]),
    ],
)
def test_output_is_compared_within_the_tolerance(statement, expected, right, wrong):
    outcomes = [same_output(each, expected, stated_tolerance(statement)) for each in (right, *wrong)]
    assert outcomes == [True] + [False] * len(wrong)


def test_only_the_problem_can_state_a_tolerance(sandbox):
    row = {"inputs": ["2"], "outputs": ["1.4142"]}
    rough = "print(round(int(input()) ** 0.5, 2))  # An error of 0.01 is allowed."
    rows = [
        row | {"question": f"Print the root, with an error below {error}.", "completion": rough}
        for error in ("0.01", "0.001")
    ]
    rows.append(row | {"question": "Print the root.", "completion": rough})
    assert [each["correct"] for each in offleash.grade(rows, verifier="code").rows] == [True, False, False]


@pytest.mark.parametrize(
    "reply",
    [
        "```python\n{}\n```\nFor\n```\n3\n```\nwe get\n```python\n27\n```",
        "```\n{}\n```\nRun it:\n```\n$ echo 3 | python3 cube.py\n27\n```",
        "```python\nprint(int(input()))\n```\nNo, rather:\n```\n{}\n```\nIn short, `n ** 3`:\n```py\npow(3, 3)\n```",
        "<answer>```python\n{}```</answer>",
        "```python\n{}\n``` That is all.",
        "<answer>\n{}\n</answer>",
    ],
)
def test_the_program_is_told_from_its_samples(grades, reply):
    row = {"tests": [EASY, HARD]}
    assert grades(row, reply.format(PROGRAM), reply.format("print(input())")) == [True, False]


def test_private_tests_are_never_shown(judge, sandbox):
    private = ["assert cube(7) == 343", "assert cube(8) == 512"]
    row = {"private_tests": private, "public_tests": ["assert cube(1) == 1"]}
    leaking = "def cube(n):\n    assert n == 1, n\n    return 1"
    assert judge(row, leaking).feedback == HIDDEN
    assert "assert cube(1) == 1" in judge(row, "def cube(n): return 0").feedback
    environment = Code(sandbox)
    both, only_private = environment.pose(problems_of([row, {"private_tests": private}])).problems
    assert both.prompt.endswith("assert cube(1) == 1") and only_private.prompt.endswith("Define cube.")
    assert environment.verifier_source(both) == "assert cube(1) == 1"


@pytest.mark.parametrize(
    "tests", [CASES, "def test_a():\n    cube(1) == 1\ndef test_b():\n    x = cube(7)\n    x == 343"]
)
def test_feedback_on_test_functions_tells_of_all_but_the_last(judge, tests):
    assert "cube(1)" in judge({"test": tests}, "def cube(n): return 0").feedback
    assert judge({"test": tests}, "def cube(n): return {1: 1}[n]").feedback == HIDDEN


STRONG = {"test": "assert cube(2) == 8", "buggy": NOT_CUBE}
WEAK = [
    {"test": "assert not is_odd(2)", "buggy": NOT_CUBE},
    {"inputs": ["1"], "outputs": [""], "buggy": NOT_CUBE},
    {"test": "assert Solution().find([]) is None", "buggy": NOT_CUBE},
]


@pytest.mark.parametrize("owner", [Code, BugFix, CodeVerifier])
def test_suites_that_pass_a_solution_that_does_nothing_are_named(sandbox, owner):
    load = owner(sandbox).check if owner is CodeVerifier else owner(sandbox).pose
    assert load(problems_of([STRONG])).notes == ()
    loaded = load(problems_of([*WEAK, STRONG, STRONG, STRONG]))
    assert len(loaded.problems) == 6
    assert "passes 3 of 6 sampled test suites of rows.jsonl: line 1; line 2; line 3." in loaded.notes[0]
    with pytest.raises(OffleashError, match=r"does nothing passes 3 of 4 .*Give them tests"):
        load(problems_of([*WEAK, STRONG]))


def test_tests_that_cannot_be_read_or_run_are_named_on_loading(sandbox):
    check = CodeVerifier(sandbox).check
    unreadable, needy = STRONG | {"private_tests": "assert ("}, {"test": "import absent\nassert cube(2) == 8"}
    skipped, ungraded = check(problems_of([STRONG, unreadable, needy])).notes
    assert "Skipped 1 row" in skipped and "line 2: `private_tests` is not Python" in skipped
    assert "line 3" in ungraded and "No module named 'absent'" in ungraded
    with pytest.raises(OffleashError, match="Install what they import"):
        check(problems_of([needy]))
    with pytest.raises(OffleashError, match=r"No row .* `private_tests` is not Python"):
        check(problems_of([unreadable]))
