import json
from contextlib import ExitStack

import pytest

import offleash
from offleash import OffleashError
from offleash.data.formats.tables import write_rows
from offleash.data.layouts.reader import Layout
from offleash.data.problems import load_problems, without_repeats
from offleash.plan.problem_sets import read_problems, with_verifier
from offleash.settings import ProblemSettings

ASKED = "Which is a mammal?"
ANIMALS = ["Trout", "Otter", "Heron"]
SHOWN = f"{ASKED}\n\nA. Trout\nB. Otter\nC. Heron"


def pairs(source, split="train", **layout):
    problems = without_repeats(load_problems(source, Layout(**layout), split))
    return [(problem.prompt, problem.answer) for problem in problems.problems]


def said(*turns):
    return [{"role": role, "content": content} for role, content in zip(turns[::2], turns[1::2], strict=True)]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
@pytest.mark.parametrize(
    "columns",
    [
        {"choices": ANIMALS, "answer": 1},
        {"choices": ANIMALS, "answer": "Otter"},
        {"choices": ANIMALS, "answer": "(b)"},
        {"options": ANIMALS, "answer": "B", "answer_index": 1},
        {"options": ANIMALS, "answer_idx": 1},
        {"options": ["A)Trout", "B)Otter", "C)Heron"], "rationale": "It has fur.", "correct": "B"},
        {"options": "A) Trout B) Otter C) Heron", "Answer": "B"},
        {"options": "a ) Trout , b ) Otter , c ) Heron", "correct": "b"},
        {"options": "Trout | Otter | Heron", "answer": "B. Otter"},
        {"passage": None, "options": dict(zip("ABC", ANIMALS, strict=True)), "label": "B", "answer": None},
        {"choices": {"text": ANIMALS, "label": ["1", "2", "3"]}, "answerKey": "2"},
        {
            "choices": [{"label": "ABC"[at], "text": text} for at, text in enumerate(ANIMALS)],
            "answerKey": "B",
        },
        {"A": "Trout", "B": "Otter", "C": "Heron", "D": None, "answer": "B"},
        {"Option A": "Trout", "Option B": "Otter", "Option C": "Heron", "Correct Answer": "Option B"},
        {"option1": "Trout", "option2": "Otter", "option3": "Heron", "answer": "2"},
    ],
)
def test_options_are_shown_and_the_gold_is_a_letter(tmp_path, suffix, columns):
    write_rows(tmp_path / f"a{suffix}", [{"question": ASKED, **columns}])
    assert pairs(tmp_path / f"a{suffix}") == [(SHOWN, "B")]


@pytest.mark.parametrize(
    ("options", "golds", "letters"),
    [
        (ANIMALS, [0, 2], "AC"),
        (ANIMALS, [1, 3], "AC"),
        (["2", "1", "9"], ["1", "9"], "BC"),
        ([2, 1, 9], [0, 1], "AB"),
        (["B", "A", "O"], ["A", "O"], "BC"),
        (ANIMALS, ["AC", ["Otter", "Trout"]], ["A, C", "A, B"]),
        (ANIMALS, ["Otter", "Whale"], ["B", None]),
        (ANIMALS, [7], [None]),
    ],
)
def test_the_whole_file_says_how_golds_name_options(options, golds, letters):
    rows = [{"question": f"Q{at}", "options": options, "answer": gold} for at, gold in enumerate(golds)]
    assert [gold for _, gold in pairs(rows)] == list(letters)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"options": ANIMALS, "answer": 1}, "from 0 or a position counted from 1.*as a letter"),
        ({"options": [3, 9, 1], "answer": 3}, "option's text or a position"),
        ({"options": {"depth": 3}, "answer": "B"}, "`options` does not hold 2 to 26 options"),
        ({"images": [{"path": "a.png"}], "answer": "1"}, "images, audio or video in `images`"),
        ({"audio_path": "a.wav", "answer": "1"}, "in `audio_path`"),
        ({"tools": '[{"name": "lookup"', "answer": "1"}, "`tools` does not hold tools.*JSON list"),
        ({"problem": "Another question", "answer": "1"}, "both question and problem.*--prompt-column"),
    ],
)
def test_what_cannot_be_used_or_told_is_refused(columns, message):
    with pytest.raises(OffleashError, match=message):
        pairs([{"question": ASKED, **columns}])


def test_distractors_are_shuffled_by_content():
    rows = [
        {"Question": f"Twice {n}?", "Correct Answer": 2 * n}
        | {f"Incorrect Answer {k}": 2 * n + k for k in (1, 2, 3)}
        for n in range(40)
    ]
    read = pairs(rows)
    assert read == pairs(rows[::-1])[::-1]
    assert {gold for _, gold in read} == set("ABCD")
    for n, (prompt, gold) in enumerate(read):
        assert f"{gold}. {2 * n}" in prompt.splitlines()


@pytest.mark.parametrize(
    ("row", "prompt", "gold"),
    [
        (
            {"system": "Be terse.", "query": "Q", "solution": "1"},
            said("system", "Be terse.", "user", "Q"),
            "1",
        ),
        (
            {"instruction": "Q", "input": "", "history": [["P", "R"]], "answer": "1"},
            said("user", "P", "assistant", "R", "user", "Q"),
            "1",
        ),
        ({"article": "Ida has 3.", "prompt": said("user", "Q")}, said("user", "Ida has 3.\n\nQ"), None),
        ({"instruction": "Q", "context": "Ida has 3."}, "Ida has 3.\n\nQ", None),
        ({"table": [["a", "b"], [1, 2]], "question": "Q", "choices": None}, "a | b\n1 | 2\n\nQ", None),
        (
            {"question_content": "Q", "starter_code": "def f():\n  "},
            "Q\n\nStart from this code:\n```python\ndef f():\n```",
            None,
        ),
        ({"problem": "Q", "question": "Q ", "answer": 4, "gold": "4"}, "Q", 4),
        ({"prompt": "import math\nfrom heapq import *\n", "question": "Q"}, "Q", None),
        ({"prompt": "class Node: ...", "query": "Q", "entry_point": "f"}, "Q", None),
        ({"content": "Q", "answer": "1", "steps": "…"}, "Q", "1"),
        ({"question": "Q", "choice_answer": "C", "answer": ""}, "Q", "C"),
        ({"ctx": "She sat", "endings": ["down.", "red."], "label": "1"}, "She sat\n\nA. down.\nB. red.", "B"),
        # These need nothing added.
        ({"prompt": "Add 3 and 4.", "a": 3, "b": 4, "answer": 7}, "Add 3 and 4.", 7),
        ({"prompt": "Ida has 3.\nQ", "passage": "Ida has 3.", "images": []}, "Ida has 3.\nQ", None),
        ({"prompt": said("system", "S", "user", "Q"), "system": "S"}, said("system", "S", "user", "Q"), None),
        ({"prompt": "Q (A) red wine (B) red", "choices": ["red", "red wine"], "answer": 0}, ..., "B"),
        ({"prompt": SHOWN, "choices": ANIMALS, "answer": "(B)"}, SHOWN, "(B)"),
    ],
)
def test_each_part_of_a_prompt_is_in_it_once(row, prompt, gold):
    assert pairs([row]) == [(row["prompt"] if prompt is ... else prompt, gold)]


def test_one_prompt_beside_many_questions_is_their_preamble():
    rows = [{"prompt": "Be exact.", "question": question} for question in "PQ"]
    assert pairs(rows) == [("Be exact.\n\nP", None), ("Be exact.\n\nQ", None)]


def test_a_flag_that_leaves_a_part_out_says_so():
    rows = [{"context": "Ida has 3.", "question": "Q"}]
    for layout in (Layout("question"), Layout(prompt_template="{question}")):
        problems = load_problems(rows, layout)
        assert problems.problems[0].prompt == "Q"
        assert "not in it: context" in problems.notes[0]


def test_a_template_shows_options_where_it_names_them():
    rows = [{"q": ASKED, "choices": ANIMALS, "answer": 1}]
    assert (
        pairs(rows, prompt_template="{q}\n\n{choices}")
        == pairs(rows, prompt_template="{q}")
        == [(SHOWN, "B")]
    )


def test_a_column_for_the_teacher_or_the_environment_stays_out_of_the_prompt():
    class Guess:
        def reset(self, table):
            return None

        def step(self, reply):
            return None

    rows = [{"prompt": "Q", "passage": "Hint", "table": "Secret"}]
    posed = read_problems(ProblemSettings(data=rows, env=Guess), "train", ["Read: {passage}"])
    assert posed.problems[0].prompt == "Q"


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "Nine."}]},
        {"messages": json.dumps([{"from": "user", "value": "Q"}, {"from": "assistant", "value": "Nine."}])},
        {"conversation": [{"human": "Q", "assistant": "Nine."}]},
    ],
)
def test_a_conversation_is_a_prompt_and_a_reply_to_every_command(row):
    [problem] = load_problems([row], Layout()).problems
    assert (problem.prompt, problem.demonstration) == (said("user", "Q"), "Nine.")
    assert offleash.grade([row | {"answer": "nine"}], verifier="exact").correct == 1
    assert offleash.overthinking([row]).traces == 1


def test_a_folder_gives_one_splits_shards_in_order(tmp_path):
    for name in ("data/train-10.jsonl", "data/train-2.parquet", "data/test-0.jsonl", ".cache/train.jsonl"):
        write_rows(tmp_path / name, [{"prompt": name}])
    (tmp_path / "README.md").write_text("# Sums")
    (tmp_path / "data/train_stats.json").write_text('{"rows": 2}')
    assert [prompt for prompt, _ in pairs(tmp_path)] == ["data/train-2.parquet", "data/train-10.jsonl"]
    assert pairs(tmp_path, "test") == [("data/test-0.jsonl", None)]
    assert "outside the train split, and not read: 1" in load_problems(tmp_path, Layout()).notes[0]


@pytest.mark.parametrize(
    ("names", "message"), [(["test.jsonl", "dev.jsonl"], "no train split"), ([], "holds no file of rows")]
)
def test_a_folder_without_the_split_is_refused(tmp_path, names, message):
    for name in names:
        write_rows(tmp_path / name, [{"prompt": "Q"}])
    with pytest.raises(OffleashError, match=message):
        pairs(tmp_path)


@pytest.mark.parametrize(
    "tests",
    [
        json.dumps({"inputs": ["2\n"], "outputs": ["4\n"]}),
        [{"input": "2", "output": "4"}],
        "assert double(2) == 4",
    ],
)
def test_tests_in_a_gold_are_run_only_when_the_user_asks(tests):
    row = {"prompt": said("user", "Double it."), "reward_model": {"ground_truth": tests}}
    settings = ProblemSettings(data=[row])
    with pytest.raises(OffleashError, match="--env code"), ExitStack() as stack:
        with_verifier(read_problems(settings, "train"), settings, None, stack, optional=False)
    with pytest.raises(OffleashError, match="--verifier code"):
        offleash.grade([row | {"completion": "print(4)", "verifier": "code"}])


def test_samples_are_graded_against_the_whole_prompt():
    rows = [
        {"question": ASKED, "choices": ANIMALS, "answer": 1, "completion": f"The answer is {answer}."}
        for answer in ("B", "Otter", "C")
    ]
    assert [row["correct"] for row in offleash.grade(rows).rows] == [True, True, False]
    other = [row | {"choices": ["Bat", "Wasp"], "answer": 0} for row in rows]
    assert offleash.audit(rows + other, rows + other).problems == 2


def test_a_late_row_can_show_that_samples_count_from_one(tmp_path):
    rows = [{"question": ASKED, "choices": ANIMALS, "answer": 2, "completion": "B"}] * 600
    write_rows(tmp_path / "a.jsonl", [*rows, rows[0] | {"answer": 3, "completion": "C"}])
    assert offleash.grade(tmp_path / "a.jsonl").correct == 601


def test_a_gold_in_the_column_correct_outlives_grading():
    row = {"question": ASKED, "options": ANIMALS, "correct": "B", "completion": "B"}
    [graded] = offleash.grade([row], answer_column="correct").rows
    assert (graded["answer"], graded["correct"]) == ("B", True)


def test_our_own_samples_gain_nothing_from_the_columns_that_they_carry():
    prompts = []
    row = {"id": "x", "sample": 0, "prompt": "Q", "completion": "1", "answer": 1, "outcome": "correct"}
    row |= {"history": said("assistant", "Hm", "user", "Go on"), "choices": ANIMALS, "images": ["a.png"]}
    offleash.grade([row], verifier=lambda **given: prompts.extend(given["prompts"]) or [1])
    assert (prompts, offleash.grade([row]).correct) == (["Q"], 1)


def test_a_verl_gold_with_aliases_reaches_the_verifier_whole():
    gold = {"target": ["Oslo", "Christiania"]}
    rows = [
        {"reward_model": {"ground_truth": gold}, "completion": text} for text in ("Christiania", "Bergen")
    ]
    assert [row["correct"] for row in offleash.grade(rows, verifier="exact").rows] == [True, False]


def test_rows_with_tests_among_others_are_left_ungraded():
    golds = ["assert f(1) == 2", "```python\nassert 2 + 2 == 4\n```\nSo \\boxed{4}."]
    result = offleash.grade([{"answer": gold, "completion": "4"} for gold in golds])
    assert [row["correct"] for row in result.rows] == [None, True]
    assert "--verifier code" in result.warnings[0]


def test_a_preamble_of_code_that_all_rows_share_is_no_prompt():
    rows = [{"prompt": "import math\n\nclass Node: ...", "question": question} for question in "PQ"]
    assert pairs(rows, in_turns=True) == [("P", None), ("Q", None)]


@pytest.mark.parametrize("padding", [{}, {"A": None, "B": None}])
def test_options_may_be_an_object_each(padding):
    options = [padding | {"A": "Trout"}, padding | {"B": "Otter"}]
    rows = [{"question": text, "options": options, "answer": "B"} for text in ("Q", "Q\nA: Trout\nB: Otter")]
    assert pairs(rows) == [("Q\n\nA. Trout\nB. Otter", "B"), ("Q\nA: Trout\nB: Otter", "B")]
