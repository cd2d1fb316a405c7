"""No hint may hold the answer of its problem, in any notation."""

import pytest

from offleash.grading.verifiers.base import Verdict, Verifier
from offleash.grading.verifiers.maths import MathVerifier
from offleash.methods.hints.cutting import hints_for
from offleash.records.problem import Problem

START = "We take it step by step, with care:"
REST = " and so on" * 30
OPTIONS = "Which city?\nA. Rome\nB. Paris\nC. Oslo"


@pytest.fixture(scope="module")
def verifier():
    with MathVerifier() as made:
        yield made


def hints(verifier, gold, solution, question="Q"):
    return hints_for(Problem("id", question, gold, solution), verifier)


@pytest.mark.parametrize(
    ("gold", "telling"),
    [
        ("So 9*2=18.\n#### 18", "$<<9*2=18>>18"),
        (18, "18.00"),
        ("18", "Eighteen"),
        ("42", "forty-two"),
        ("18", "18 100"),
        ("-18", "18"),
        ("1000", "$1,000."),
        ("1,000", "1000"),
        ("1000", "1{,}000"),
        ("10,\\!080", "10080"),
        ("0.5", "1/2"),
        ("0.25", "25%"),
        ("\\frac{3}{4}", ".75"),
        ("\\frac{3}{4}", "¾"),
        ("\\frac{14}{3}", "4\\dfrac23"),
        ("x = 5", "5"),
        ("90^\\circ", "90"),
        ("18 \\text{ apples}", "18kg"),
        ("\\frac{\\pi}{2}", "\\dfrac\\pi2"),
        ("2\\sqrt{3}", "$y=\\sqrt{12}$"),
        ("1+x^2", "\\[x^2+1\\]"),
        ("3, 7", "7or3"),
        ("\\text{Evelyn}", "evelyn's"),
        (["Bombay", "Mumbai"], "Mumbai"),
        ("B", "(B)"),
        ("B", "Paris"),
        ("7", "\\boxed{99}"),
    ],
)
def test_the_hints_are_shares_of_the_words_before_the_answer(verifier, gold, telling):
    found = hints(verifier, gold, f"{START} {telling}{REST}", OPTIONS if gold == "B" else "Q")
    assert found == ["We take", "We take it step", "We take it step by step,"]


@pytest.mark.parametrize(
    ("gold", "other"), [("18", "180"), ("18", "1.18"), ("100", "1,100"), ("Eve", "every"), ("A", "a")]
)
def test_what_only_looks_like_the_answer_does_not_end_a_hint(verifier, gold, other):
    assert other in hints(verifier, gold, f"Take {other} first{REST}, so {gold}")[0]


@pytest.mark.parametrize("solution", [None, "18", "#### 18", "\\boxed{18}", f"18 it is,{REST}", "It's 18."])
def test_a_solution_that_opens_with_the_answer_gives_no_hint(verifier, solution):
    assert hints(verifier, "18", solution) == []


def test_text_without_spaces_is_cut_at_its_punctuation(verifier):
    assert hints(verifier, "18", "先算鸡，再算鸭，再算鹅，然后相加。共18只。")[0] == "先算鸡，"


def test_a_start_that_the_verifier_passes_is_no_hint():
    class Tests(Verifier):
        def accepts(self, gold):
            return True

        def verify(self, attempts):
            return [Verdict("return x" in attempt.completion) for attempt in attempts]

    assert hints(Tests(), None, "def f(x):\n    return x\n# That is all there is") == ["def f(x):"]
