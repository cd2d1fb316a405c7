"""These tests check what must hold for any input, on seeded random inputs."""

from collections import Counter
from random import Random

import pytest
import torch

from offleash import OffleashError
from offleash.answers import gold_text, math_answer, text_answer
from offleash.data.formats.tables import SUFFIXES, edit_rows, read_rows, write_rows
from offleash.engine.packing import Continuation, even_runs, micro_batches, pack
from offleash.overthinking_audit.patterns import BUILT_IN, flagged
from offleash.overthinking_audit.trace import ReasoningTrace
from offleash.replies.reasoning import reply_of

CELLS = [
    "007",
    "1/2",
    "1e5",
    "=1+1",
    "'=x",
    "-x",
    ",",
    ";",
    "\t",
    '"',
    "\n",
    "\r\n",
    " ",
    "é",
    "🙂",
    "NA",
    "a",
    "|",
    "\\",
]
WORDS = [
    *(
        "Wait,",
        "Hmm.",
        "Alternatively,",
        "but",
        "let me check.",
        "so",
        "the answer is",
        "Answer:",
        "or",
        "oops",
    ),
    *(
        "42",
        "42.",
        "-7",
        "1,000",
        "3/4",
        "6 * 7 = 42.",
        "6 * 7 = 41.",
        "\\boxed{",
        "}",
        "$",
        "**",
        "####",
        "\n\n",
        "İ",
        "ß",
    ),
]


def joined(random, pieces, most, between=""):
    return between.join(random.choices(pieces, k=random.randrange(most)))


def digits(text):
    return "".join(filter(str.isdigit, text))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_what_is_written_reads_back_as_typed(suffix, tmp_path):
    for seed in range(150):
        random, path = Random(seed), tmp_path / f"rows{suffix}"
        rows = [
            {"prompt": f"Q{joined(random, CELLS, 6)}", "answer": joined(random, CELLS, 4).lstrip(" ")}
            for _ in range(random.randint(1, 5))
        ]
        write_rows(path, rows)
        assert [row.values for row in read_rows(path, expected=("prompt", "answer"))] == rows, seed


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_edit_in_place_reads_back_as_just_that_edit(suffix, tmp_path):
    path, columns = tmp_path / f"rows{suffix}", ("prompt", "answer")
    for seed in range(100):
        random = Random(seed)
        rows, changes = (
            [{name: f"Q{joined(random, CELLS, 4)}" for name in names} for _ in range(3)]
            for names in (columns, (random.choice(columns), "new"))
        )
        write_rows(path, rows)
        edit_rows(path, columns, iter(changes))
        expected = [row | change for row, change in zip(rows, changes, strict=True)]
        assert [row.values for row in read_rows(path, expected=columns)] == expected, seed


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_damaged_file_gives_rows_or_a_message_that_names_it(suffix, tmp_path):
    write_rows(
        path := tmp_path / f"rows{suffix}",
        [{"prompt": f'Say "{n}", twice', "answer": str(n)} for n in range(4)],
    )
    whole, outcomes = path.read_bytes(), Counter()
    for seed in range(300):
        random = Random(seed)
        start = random.randrange(len(whole))
        junk = bytes(random.choices(b'"{}[],\n\t\0\xff:1', k=random.randrange(4)))
        path.write_bytes(whole[:start] + junk + whole[start + random.choice((0, len(junk), 9, len(whole))) :])
        try:
            outcomes["read"] += all(isinstance(row.values, dict) for row in list(read_rows(path)))
        except OffleashError as error:
            outcomes["refused"] += path.name in str(error)
    assert outcomes.total() == 300 and outcomes["refused"]


@pytest.mark.parametrize("extract", [math_answer, text_answer, gold_text])
def test_an_answer_is_never_blank_and_its_digits_come_from_the_text(extract):
    answers = set()
    for seed in range(2000):
        noise = joined(Random(seed), WORDS, 30, " ")
        if answer := extract(noise):
            assert answer.strip() and digits(answer) in digits(noise), seed
            answers.add(answer)
    assert {"42", "-7", "3/4"} <= answers


def test_the_last_statement_is_the_answer_whatever_came_before():
    forms = ("\\boxed{{{}}}", "The answer is {}.", "#### {}", "<answer>{}</answer>")
    for seed in range(2000):
        random = Random(seed)
        noise, value = joined(random, WORDS, 30, " "), str(random.randint(-999, 999))
        statement = random.choice(forms).format(value)
        assert math_answer(reply_of(f"<think>{noise}</think>{statement}")) == value, seed
        assert math_answer(reply_of(f"<think>{noise} {statement}")) is None, seed
        closed = noise.replace("\\boxed{", "")
        assert math_answer(f"{closed}\n\n{statement}") == value, seed


def test_packing_scores_every_token_once_after_its_own_context():
    for seed in range(300):
        random = Random(seed)
        words = range(random.choice((2, 3, 50)))  # With few, many sequences begin alike.
        prompts = [tuple(random.choices(words, k=random.randint(1, 9))) for _ in range(3)]
        sizes = [random.randint(1, 12) for _ in range(random.randint(1, 14))]
        continuations = [
            Continuation(
                random.choice(prompts),
                tuple(random.choices(words, k=size)),
                (True, *random.choices((True, False), k=size - 1)),
            )
            for size in sizes
        ]
        budget = random.randint(1, 60)
        batches = [batch for run in micro_batches(continuations, budget) for batch in run]
        assert Counter(each for batch in batches for each in batch) == Counter(continuations)
        for batch in batches:
            replies = {(each.prompt, each.ids[: end + 1]) for each in batch for end in range(len(each.ids))}
            assert len(batch) == 1 or len(replies) <= budget
            packed = pack(batch, torch.device("cpu"))
            ids, positions = packed.ids.tolist(), packed.positions.tolist()
            seen = {
                place: tuple(ids[at] for at in (*segment.prefix, *range(segment.own.start, place + 1)))
                for block in packed.layout._plan(None, False)[0]
                for merged in block.segments
                for segment in merged.parts or [merged]
                for place in segment.own
            }
            assert len(set(seen.values())) == len(ids), "no beginning comes twice"
            assert [len(seen[place]) - 1 for place in range(len(ids))] == positions
            found = (packed.predicting[packed.scored].tolist(), packed.targets[packed.scored].tolist())
            assert [(seen[place], token) for place, token in zip(*found, strict=True)] == [
                ((each.prompt + each.ids)[:place], token)
                for each in batch
                for place, (token, scored) in enumerate(
                    zip(each.ids, each.scored, strict=True), len(each.prompt)
                )
                if scored
            ]
        runs = even_runs(sizes, int, count := random.randint(1, 5))
        assert [size for run in runs for size in run] == sizes and max(map(sum, runs)) <= sum(
            sizes
        ) / count + max(sizes)


def test_detectors_stay_within_the_reasoning_and_ignore_where_its_tag_was():
    seen = Counter()
    for seed in range(600):
        random = Random(seed)
        reasoning = " ".join([joined(random, WORDS, 25, " ")] * random.choice((1, 1, 4)))
        reply = f"</think>The answer is {random.choice(('42', '41'))}."
        known = {"question": "What is 6 * 7?", "gold": "42", "correct": "42" in reply}
        tagged, prefilled = (
            ReasoningTrace(f"<think>{reasoning}{reply}", **known),
            ReasoningTrace(reasoning + reply, True, **known),
        )
        for name, detect in BUILT_IN.items():
            spans = detect(tagged)
            assert spans == detect(prefilled) and all(
                0 <= start < end <= len(reasoning) for start, end in spans
            ), seed
            seen[name] += bool(spans)
        assert not flagged(ReasoningTrace(f"<think></think>{reasoning}", **known), BUILT_IN), seed
    assert all(seen.values()), seen
