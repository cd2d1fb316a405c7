from itertools import islice
from random import Random

from offleash.data.generated import generate_problems
from offleash.lab.worlds import WORLDS

DERIVATION = WORLDS["lab:derivation"]


def worked(question):
    value, *moves = question.split()
    return [value := str(eval(value + move) % 20) for move in moves]


def test_the_hint_shows_some_of_the_arithmetic_and_never_its_end():
    for problem in generate_problems("lab:derivation", split="test", size=50, options={}).problems:
        results, hint = worked(problem.prompt), problem.columns["partial"].split()
        assert DERIVATION.solutions(problem.answer) == [" ".join(results)]
        assert all(shown in ("_", right) for shown, right in zip(hint, results, strict=True))
        assert hint[-1] == "_" and 10 < hint.count("_") < 40


def test_the_corpus_is_right_about_twice_as_often_with_a_hint():
    right = {False: [], True: []}
    for prompt, reply in islice(DERIVATION.corpus(Random(0)), 1500):
        question, hinted, _ = prompt.partition(" hint ")
        right[bool(hinted)].append(reply.split() == worked(question))
    unaided, aided = (sum(each) / len(each) for each in right.values())
    assert 0.17 < unaided < 0.28 and 0.4 < aided < 0.55
