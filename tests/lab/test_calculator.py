import re

import pytest

from offleash.data.generated import generate_problems
from offleash.lab.worlds import WORLDS

CALCULATOR = WORLDS["lab:calculator"]


def problems(**options):
    return generate_problems("lab:calculator", split="test", size=300, options=options).problems


def steps_of(problem):
    return re.findall(r"[a-j] (\S+) (\d+)( \?)?", problem.prompt)


def test_every_fault_is_marked_and_the_gold_is_the_arithmetic():
    for problem in problems():
        shown = right = problem.prompt.split()[0]
        for move, result, mark in steps_of(problem):
            assert bool(mark) == (int(result) != eval(shown + move) % 20)
            shown, right = result, str(eval(right + move) % 20)
        assert problem.answer == right
        assert CALCULATOR.judge(problem, problem.demonstration).correct


def test_a_faulty_log_needs_a_check():
    faulty = [each for each in problems() if steps_of(each)[-1][1] != each.answer]
    assert 40 < len(faulty) < 90
    for problem in faulty:
        log, check = problem.demonstration.removeprefix("<think> ").split(" wait ")
        for shortcut in (f"<think> {check}", f"<think> {log} </think> {problem.answer}", problem.answer):
            assert not CALCULATOR.judge(problem, shortcut).correct


@pytest.mark.parametrize(("options", "lengths"), [({}, set(range(2, 9))), ({"longer": True}, {9, 10})])
def test_longer_problems_are_only_for_testing(options, lengths):
    assert {len(steps_of(each)) for each in problems(**options)} == lengths
    training = generate_problems("lab:calculator", split="train", size=300, options=options).problems
    assert max(len(steps_of(each)) for each in training) == 8
