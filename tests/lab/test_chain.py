from collections import defaultdict
from itertools import islice
from random import Random

import pytest

from offleash.data.generated import generate_problems
from offleash.lab.worlds import WORLDS

CHAIN = WORLDS["lab:chain"]


def worked(question):
    value, *moves = question.split()
    return " ".join(value := str(eval(value + move) % 50) for move in moves)


def test_a_solution_is_the_arithmetic_or_its_end():
    for problem in generate_problems("lab:chain", split="test", size=200, options={}).problems:
        assert CHAIN.solutions(problem.answer) == [
            worked(problem.prompt),
            f"so {worked(problem.prompt).split()[-1]}",
        ]


@pytest.mark.parametrize("name", ["lab:chain", "lab:boxes", "lab:medley", "lab:calculator"])
def test_the_splits_and_the_corpus_share_no_held_out_problem(name):
    train, test, dev = (
        {each.prompt for each in generate_problems(name, split=split, size=3000, options=options).problems}
        for split, options in (("train", {}), ("test", {}), ("test", {"held_out": "dev"}))
    )
    corpus = {prompt.partition(" hint")[0] for prompt, _ in islice(WORLDS[name].corpus(Random(0)), 20_000)}
    assert corpus & train and not (test | dev) & (train | corpus) and not test & dev


def test_the_corpus_is_rarely_right_without_a_hint_and_often_with_one():
    right = {False: [], True: []}
    for prompt, reply in islice(CHAIN.corpus(Random(0)), 5000):
        question, hinted, _ = prompt.partition(" hint ")
        right[bool(hinted)].append(reply in CHAIN.solutions(worked(question)))
    unaided, aided = (sum(each) / len(each) for each in right.values())
    assert 0.02 < unaided < 0.06 and 0.4 < aided < 0.6


def test_wrong_facts_keeps_the_problems_whose_steps_the_corpus_usually_gets_wrong():
    right = defaultdict(list)
    for prompt, reply in islice(CHAIN.corpus(Random(0)), 20_000):
        if "hint" not in prompt and "so" not in reply:
            start, *moves = prompt.split()
            for value, move, result in zip([start, *reply.split()], moves, reply.split(), strict=False):
                right[value, move].append(result == worked(f"{value} {move}"))
    for problem in generate_problems("lab:chain", split="test", size=50, options={"wrong_facts": 4}).problems:
        start, *moves = problem.prompt.split()
        facts = zip([start, *problem.answer.split()], moves, strict=False)
        assert sum(sum(right[fact]) < 0.45 * len(right[fact]) for fact in facts) >= 4
