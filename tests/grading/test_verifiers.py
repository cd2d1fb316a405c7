import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from offleash.grading.verifiers import workers
from offleash.grading.verifiers.base import Attempt
from offleash.grading.verifiers.builtin import NAMES, make_verifier
from offleash.grading.verifiers.maths import MathVerifier
from offleash.records.problem import Problem
from offleash.settings.problems import BUILT_IN_VERIFIERS

TOWER = r"\boxed{9^{9^{9^{9}}}}"


@pytest.fixture(scope="module")
def maths():
    with MathVerifier() as verifier:
        yield verifier


def verdict(verifier, gold, completion, **state):
    return verifier.verify([Attempt(Problem("", "", gold), completion, **state)])[0]


RIGHT = [
    ("41", "We start from $18$ crates.\n\nFinal answer: **41**"),
    ("75", r"**Answer:** Terry spends **\$75.00** over 30 days."),
    ("12", r"\boxed{12}" + " I hope that this helps." * 500),
    ("12", r"\boxed{12}. The answer is correct, and the answer is not 3."),
    ("9", r"First try: \boxed{7}. No.</think>The answer is \boxed{9}."),
    ("8", r"I get \boxed{6}. That was a slip. The answer is 8."),
    ("8", r"The answer is 6. No: \boxed{8}"),
    ("1250", "She pays $1,250.00 in total."),
    ("1,250", r"\boxed{\$1{,}250}"),
    ("Half of 36 is <<36/2=18>>18.\n#### 20", "#### 1. Add\nWe get 20 apples."),
    (r"So it is $\boxed{5}$.", "<answer> 2 + 3 = 5 </answer>"),
    ("-5", "The answer is −5."),
    ("7", "The answer is 7, I think."),
    ("7", "The answer is 7 (I'm fairly sure)."),
    ("7", "The answer is 7, a prime."),
    ("5", "The answer is $5 a day."),
    ("x+a", "The answer is $x + a$ for all x."),
    ("7", "The\u00a0answer\u00a0is\u202f7, after 3 tries."),
    ("2500000", "It costs 2.5\u202fmillion."),
    ("5", "Pears - 5"),
    (51.0, "The answer is 51 dollars, after 25 off."),
    (1e-07, "0.0000001"),
    ("007", "7"),
    ("2500000", "It costs $2.5 million dollars."),
    (r"\frac{3}{4}", "The answer is 0.75."),
    ("1/3", r"\boxed{0.333333}"),
    ("1.5", r"\boxed{1\frac{1}{2}}"),
    ("1.5", "The answer is 1 1/2."),
    ("40", r"\boxed{40\%}"),
    ("0.4", "The answer is 40%."),
    (r"90^\circ", r"\boxed{90 \text{ degrees}}"),
    (r"\frac{\sqrt{2}}{2}", r"So it is $\frac{1}{\sqrt{2}}$."),
    (r"1-\frac{1}{\mathrm{e}}", r"\boxed{\frac{e-1}{e}}"),
    ("x^2+2x+1", "The answer is $(x+1)^2$."),
    ("1024", r"\boxed{2^{10}}"),
    ("1, -2", r"$\boxed{-2}$ and $\boxed{1}$"),
    ("3", r"\boxed{3}, \boxed{3}"),
    (r"(-\infty, 2]", r"\boxed{\left(-\infty,2\right]}"),
    ("2:10 pm", r"\boxed{2:10 \text{ p.m.}}"),
    (r"\text{Evelyn}", "Carla ran 5 km. The answer is evelyn."),
    ("B", r"\boxed{\text{(B)}}"),
]
WRONG = [
    (r"1-\frac{1}{\mathrm{e}}", r"\boxed{1+\frac{1}{\mathrm{e}}}"),
    (r"\frac{1}{2^{60}}", r"\boxed{\frac{1}{2^{61}}}"),
    ("0", r"\boxed{2^{-70}}"),
    ("0.0000002", r"\boxed{0.0000004}"),
    ("12345678901234567890", "12345678901234567891"),
    ("1/3", r"\boxed{0.33}"),
    ("11:00", r"\boxed{2:00}"),
    ("2:10", r"\boxed{4:20}"),
    ("2:10 am", r"\boxed{2:10 pm}"),
    ("7", r"<think>It could be \boxed{7}.</think>The answer is 9."),
    ("7", r"<think>It could be \boxed{7}, but let me"),
    ("3", "The answer is 1 or 2 or 3."),
    ("1", "The answer is 1 or 2 or 3."),
    ("1", "The answer is **1** or 2."),
    ("1", "The answer is 1, 2, 3."),
    ("3", "It could be 2 or 3."),
    ("3", r"\boxed{1} or \boxed{2} or \boxed{3}"),
    ("2", r"\boxed{x=1, x=2}"),
    ("4", "The answer is 14."),
    ("4", r"So it is $\frac{3}{4}$."),
    ("5", "The answer is −5."),
    ("5", "It is 10-5"),
    ("2", r"\boxed{2x}"),
    ("2", r"\boxed{2 \text{ million}}"),
    ("2", "The answer is 2 million."),
    ("85", "The answer is 37 + 48."),
    ("(1, 2)", r"\boxed{(2, 1)}"),
    ("[1, 2]", r"\boxed{(1, 2)}"),
    ("no", r"\boxed{on}"),
    ("0", ""),
    ("0", r"\boxed{}"),
    ("1", r"\boxed{\frac{1}{0}}"),
    ("1", "1" * 10_000),
]


@pytest.mark.parametrize(("gold", "completion"), RIGHT, ids=lambda value: str(value)[:30])
def test_right_answers(maths, gold, completion):
    assert verdict(maths, gold, completion).correct is True


@pytest.mark.parametrize(("gold", "completion"), WRONG, ids=lambda value: str(value)[:30])
def test_wrong_answers(maths, gold, completion):
    assert verdict(maths, gold, completion).correct is False


def test_reasoning_that_the_prompt_opened_must_close(maths):
    assert verdict(maths, "7", r"\boxed{7}", in_reasoning=True).extracted is None
    assert verdict(maths, "7", r"6</think>\boxed{7}", in_reasoning=True).correct


@pytest.mark.parametrize(
    ("completion", "correct"),
    [
        ("so we have 7", False),
        ("The answer is 7", False),
        (r"\boxed{7", False),
        ("The answer is 7. And", True),
        (r"\boxed{7} an", True),
    ],
)
def test_a_truncated_completion_counts_only_a_complete_statement(maths, completion, correct):
    assert verdict(maths, "7", completion, truncated=True).correct is correct


@pytest.mark.parametrize(
    "piece", [r"\boxed{", r"\boxed{x}", "answer is ", "<answer>", "$", "1,", " ", "(", "####", r"\["]
)
def test_a_long_degenerate_completion_is_simply_wrong(maths, piece):
    assert verdict(maths, "7", piece * 100_000).correct is False
    with make_verifier("countdown") as countdown:
        assert verdict(countdown, {"numbers": [7], "target": 7}, piece * 100_000).correct is False


def test_an_answer_that_uses_up_the_deadline_is_wrong_and_costs_those_queued_behind_it_nothing():
    completions = [TOWER, TOWER.replace("9", "8"), r"\boxed{\sqrt{4}}", r"\boxed{\sqrt[3]{8}}"]
    with MathVerifier() as verifier, ThreadPoolExecutor() as thread:
        verdicts = thread.submit(
            verifier.verify, [Attempt(Problem("", "", "2"), text) for text in completions]
        ).result()
    assert [each.correct for each in verdicts] == [False, False, True, True]


def test_a_worker_that_dies_gives_no_grade_and_is_replaced(tmp_path, monkeypatch):
    program = tmp_path / "dies.py"
    program.write_text(
        f"import os\nif 'sqrt' in input(): os.kill(os.getpid(), {signal.SIGKILL:d})\nprint('true')"
    )
    monkeypatch.setattr(workers, "_PROGRAM", program)
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    with MathVerifier() as verifier:
        assert [verdict(verifier, "2", text).correct for text in (r"\boxed{\sqrt{4}}", r"\boxed{2^1}")] == [
            None,
            True,
        ]


@pytest.mark.parametrize(
    ("completion", "correct"),
    [
        ("<answer>(8 - 2) * 4</answer>", True),
        (r"\boxed{4 \times (8 − 2) = 24}", True),
        ("8 + 2 is too small. So (8 - 2) x 4 = 24.", True),
        ("(8 - 2) * 4\n\nThe final result is 24.", True),
        (r"The answer is \([8 - 2] \times 4\), which makes 24.", True),
        ("<answer>24</answer>", False),
        ("<answer>6 * 4</answer>", False),
        ("<answer>8 * 2 + 4 + 4</answer>", False),
        ("<answer>8 * 4 - 2</answer>", False),
        ("<answer>2 ** 4 + 8</answer>", False),
        ("<answer>8(2)(4)</answer>", False),
        ("<answer>8 + 2 + 4 = 24</answer>", False),
        ("<think>(8 - 2) * 4", False),
    ],
)
def test_countdown_checks_the_numbers_as_well_as_the_value(completion, correct):
    assert (
        verdict(make_verifier("countdown"), {"numbers": [2, 4, 8], "target": 24}, completion).correct
        is correct
    )


def test_countdown_divides_exactly():
    puzzle = '{"nums": [3, 3, 8, 8], "target": 24}'
    assert verdict(make_verifier("countdown"), puzzle, "8 / (3 - 8 / 3)").correct
    assert not verdict(make_verifier("countdown"), puzzle, "8 * 8 / (3 - 3)").correct


@pytest.mark.parametrize(
    ("gold", "completion", "correct"),
    [
        ("007", "007", True),
        ("007", "7", False),
        ("New York", "The answer is new  york.", True),
        ("right angle", "The answer is right angle.", True),
        ("St", "Answer: St. Louis", False),
        ("York", r"\boxed{\text{York}} This answer is helpful.", True),
        ("York", "New York", False),
    ],
)
def test_exact_match(gold, completion, correct):
    assert verdict(make_verifier("exact"), gold, completion).correct is correct


def test_reasoning_gyms_partial_credit_is_not_correct():
    verifier = make_verifier("gym:leg_counting")
    assert [verdict(verifier, "12", f"<answer>{text}</answer>").correct for text in ("12", "112")] == [
        True,
        False,
    ]


def test_the_help_names_every_built_in_verifier():
    assert set(BUILT_IN_VERIFIERS.split(", ")) == {*NAMES, "code"}
