from itertools import islice
from random import Random
from statistics import fmean

import pytest

from offleash.data.generated import generate_problems
from offleash.lab.worlds import WORLDS
from offleash.records.problem import Problem

MEDLEY = WORLDS["lab:medley"]


def worked(question):
    value, *moves = question.split()
    return " ".join(value := str(eval(value + move) % 20) for move in moves)


def is_right(question, reply):
    return MEDLEY.judge(Problem("", question, worked(question)), reply).correct


def test_golds_are_the_arithmetic_and_demonstrations_pass():
    for problem in generate_problems("lab:medley", split="test", size=200, options={}).problems:
        assert problem.answer == worked(problem.prompt) and is_right(problem.prompt, problem.demonstration)


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        ("10 10 6 answer: 14 .", True),
        ("10 11 7 answer: 15 . hmm 10 10 6 answer: 14 .", True),
        ("10 10 6 answer: 14 . wait 10 11 7 answer: 15 .", False),
        ("10 11 6 answer: 14 .", False),
        ("answer: 14 .", False),
        ("10 10 6 answer: 14 . wait", False),
    ],
)
def test_the_last_pass_decides_and_must_be_right_throughout(reply, right):
    assert is_right("7 +3 *3 -4 +8", reply) is right


def test_the_corpus_gains_from_a_hint_and_mostly_checks():
    right, texts = {False: [], True: []}, list(islice(MEDLEY.corpus(Random(0)), 5000))
    for prompt, reply in texts:
        question, hinted, _ = prompt.partition(" hint ")
        right[bool(hinted)].append(is_right(question, reply))
    assert 2 * fmean(right[False]) < fmean(right[True])
    assert fmean(reply.count("answer:") > 1 for _, reply in texts) == pytest.approx(0.65, abs=0.03)
