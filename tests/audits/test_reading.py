"""What people bring to an audit. The other tools' rows are as TRL 1.20, verl 0.9 and lm-eval 0.4 write them."""

import json
import math
import tracemalloc
import unicodedata

import pytest
import tiny
import worlds

import offleash
from offleash import OffleashError
from offleash.data.formats.tables import write_rows

BASE = {"Q1": ["1", "9"], "Q2": ["9", "9"], "Q3": ["3", "3"], "Q4": ["8", "9"], "Q5": ["7", "8"]}
TRAINED = {"Q5": ["5", "5"], "Q4": ["9", "9"], "Q3": ["9", "9"], "Q2": ["2", "9"], "Q1": ["1", "1"]}
EXPECTED = (1, 2, 1, 1)


def counts(result):
    return tuple(vars(result.support).values())[:4]


def each(side):
    return [
        (question, question[1], answer, answer == question[1])
        for question, answers in side.items()
        for answer in answers
    ]


def ours(side):
    return [
        {"id": q, "prompt": q, "completion": a, "answer": gold, "correct": right}
        for q, gold, a, right in each(side)
    ]


def ungraded(side):
    return [{"question": q, "response": f"It is {a}.", "gold": gold} for q, gold, a, _ in each(side)]


def lists(side):
    return [
        {
            "index": int(q[1]),
            "question": q,
            "gold": q[1],
            "responses": a,
            "answers": a,
            "scores": [int(x == q[1]) for x in a],
        }
        for q, a in side.items()
    ]


def trl(side, step=1):
    return [
        {
            "step": step,
            "prompt": [{"role": "user", "content": q}],
            "completion": [{"role": "assistant", "content": a}],
            "format_reward": 1.0,
            "accuracy_reward": float(right),
            "advantage": 0.5,
        }
        for q, _, a, right in each(side)
    ]


def verl(side, step=0):
    return [
        {
            "input": f"user\n{q}\nassistant\n",
            "output": a,
            "gts": gold,
            "score": 1.0 - right,
            "step": step,
            "acc": right,
            "pred": a,
            "index": row,
        }
        for row, (q, gold, a, right) in enumerate(each(side))
    ]


def harness(side, repeats=2):
    return [
        {
            "doc_id": int(q[1]),
            "doc": {"question": q, "level": int(q[1]) % 2},
            "target": f"work\n#### {q[1]}",
            "arguments": {"gen_args_0": {"arg_0": f"{id(side)} {q}", "arg_1": {"temperature": 0.7}}},
            "resps": [a[:repeats]],
            "filtered_resps": [a[0]],
            "filter": name,
            "metrics": ["exact_match"],
            "doc_hash": q,
            "exact_match": float(name == "flexible-extract" and a[0] == q[1]),
        }
        for name in ("strict-match", "flexible-extract")
        for q, a in side.items()
    ]


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
@pytest.mark.parametrize("layout", [ours, ungraded, lists, trl, verl, harness])
def test_each_layout(tmp_path, layout, suffix):
    for name, side in (("base", BASE), ("trained", TRAINED)):
        write_rows(tmp_path / f"{name}{suffix}", layout(side))
    result = offleash.audit(tmp_path / f"base{suffix}", tmp_path / f"trained{suffix}")
    assert counts(result) == EXPECTED
    assert [(change.trained, change.solved[-2:].strip(".")) for change in result.gained] == [
        ((2, 2), "5"),
        ((1, 2), "2"),
    ]
    assert result.base.answer_entropy == pytest.approx(3 * math.log(2) / 5)


@pytest.mark.parametrize("layout", [ours, ungraded, lists, trl, verl])
def test_a_spreadsheet(tmp_path, layout):
    write_rows(tmp_path / "base.csv", layout(BASE))
    assert counts(offleash.audit(tmp_path / "base.csv", layout(TRAINED))) == EXPECTED


def test_sides_from_different_tools_join_on_the_prompt():
    assert (
        counts(offleash.audit(ours(BASE), trl(TRAINED)))
        == counts(offleash.audit(lists(BASE), ours(TRAINED)))
        == EXPECTED
    )


@pytest.mark.parametrize("ids", [True, False])
def test_an_accent_may_be_stored_either_way(ids):
    sides = (
        [
            {"prompt": unicodedata.normalize(form, prompt), "correct": True}
            | ({"id": prompt[0]} if ids else {})
            for prompt in ("Café?", "Tea?")
        ]
        for form in ("NFC", "NFD")
    )
    result = offleash.audit(*sides)
    assert (result.problems, result.warnings) == (2, [])


def test_the_harness_folder_gives_one_filters_grades(tmp_path):
    for name, side in (("base", BASE), ("trained", TRAINED)):
        write_rows(
            tmp_path / name / "org__model/samples_gsm8k_2026-01-02T03-04-05.678.jsonl",
            harness(side, repeats=1),
        )
        (tmp_path / name / "org__model/results_2026-01-02T03-04-05.678.json").write_text("{}")
    result = offleash.audit(tmp_path / "base", tmp_path / "trained", by="level")
    assert (counts(result), result.k, result.gained[0].id) == (EXPECTED, 1, "gsm8k/2")
    assert {level: part.problems for level, part in result.by["level"].items()} == {"0": 2, "1": 3}
    assert counts(offleash.audit(tmp_path / "base", tmp_path / "trained", filter="strict-match")) == (
        0,
        0,
        0,
        5,
    )


def test_verls_validation_folder_is_followed_over_its_steps(tmp_path):
    for step, side in ((0, BASE), (20, BASE), (100, TRAINED)):
        write_rows(tmp_path / f"{step}.jsonl", verl(side, step))
    result = offleash.audit(tmp_path)
    assert counts(result) == EXPECTED
    assert [(each.step, each.support.expanded) for each in result.history] == [(0, 0), (20, 0), (100, 2)]
    assert "several steps" in offleash.audit(tmp_path, tmp_path / "100.jsonl").warnings[0]


def test_in_a_folder_shards_are_pooled_and_benchmarks_that_reuse_ids_are_not(tmp_path):
    for name, side in (("base", BASE), ("trained", TRAINED)):
        write_rows(tmp_path / name / "a0.jsonl", ours(side)[0::2])
        write_rows(tmp_path / name / "a1.jsonl", ours(side)[1::2])
        write_rows(tmp_path / name / "b.jsonl", [row | {"prompt": row["prompt"] + "!"} for row in ours(side)])
    result = offleash.audit(tmp_path / "base", tmp_path / "trained")
    assert (counts(result), result.k) == ((2, 4, 2, 2), 2)


def test_problems_on_one_side_and_unknown_grades_are_named_and_left_out():
    base = [
        *ours(BASE),
        {"id": "lonely", "correct": True},
        {"id": "Q2", "correct": None},
        {"id": "ungraded", "correct": None},
    ]
    result = offleash.audit(base, [*ours(TRAINED), {"id": "ungraded", "correct": True}])
    assert (counts(result), result.base.unknown) == (EXPECTED, 1)
    assert vars(result.left_out) == {
        "base_only": ["lonely"],
        "trained_only": [],
        "too_few_samples": ["ungraded"],
    }
    assert "lonely" in result.warnings[0]


def test_one_short_problem_does_not_pull_k_down():
    short = [{"id": "short", "correct": True}]
    result = offleash.audit(worlds.samples([1] * 20, 16) + short, worlds.samples([2] * 20, 16) + short)
    assert (result.k, result.left_out.too_few_samples) == (16, ["short"])


def scored(*scores):
    return [{"id": index, "score": score} for index, score in enumerate(scores)]


def test_a_partial_score_is_never_silently_correct():
    result = offleash.audit(scored(1, 0.9, -1), scored(1, 0.1, 0))
    assert counts(result) == (1, 0, 0, 2) and "partial score" in result.warnings[0]
    assert counts(offleash.audit(scored(2, 1.2, 1), scored(2, 1, 1), verifier_threshold=1.1)) == (1, 0, 1, 1)


def test_differing_sampling_gets_a_warning():
    sides = (
        worlds.samples([1, 2], 4, temperature=t, max_new_tokens=n, top_p=1.0)
        for t, n in ((0.6, 100), (1.0, 200))
    )
    warnings = offleash.audit(*sides).warnings
    assert (
        len(warnings) == 2
        and "temperature (0.6 against 1.0)" in warnings[0]
        and "max_new_tokens" in warnings[1]
    )


def test_entropies_variety_and_the_ways_to_miss():
    texts = [
        ("we add it up to 1", False),
        ("we add it up as 1.0", False),
        ("we add it up", False),
        ("so 2", False),
        ("so 3", True),
        ("so 4", True),
    ]
    rows = [
        {"id": 0, "completion": text, "truncated": cut, "correct": index < 2, "entropy": float(index)}
        for index, (text, cut) in enumerate(texts)
    ]
    side = offleash.audit(rows, rows).base
    assert side.outcomes == pytest.approx(
        {"correct": 2 / 6, "wrong": 1 / 6, "unanswered": 1 / 6, "truncated": 2 / 6}
    )
    assert (side.token_entropy, side.distinct_answers, side.distinct_4grams) == (2.5, 2, 5 / 7)
    assert side.answer_entropy == pytest.approx(-sum(p * math.log(p) for p in (2 / 6, 1 / 6, 3 / 6)))


def test_what_the_samples_cannot_tell_is_null():
    side = offleash.audit(worlds.samples([1, 2], 4), worlds.samples([1, 2], 4)).base
    assert {
        side.token_entropy,
        side.answer_entropy,
        side.distinct_4grams,
        *list(side.outcomes.values())[1:],
    } == {None}


@pytest.mark.parametrize(
    ("base", "trained", "options", "message"),
    [
        (
            ours(BASE),
            [row | {"prompt": "other"} for row in ours(TRAINED)],
            {},
            "'Q1' has one prompt in .*row 1 and another",
        ),
        (
            [*ours(BASE), {"id": "Q1", "prompt": "other", "correct": True}],
            ours(TRAINED),
            {},
            "'Q1' has one prompt.*row 11",
        ),
        (scored(1), [{"id": "x", "score": 1}], {}, "no problem in common"),
        (scored(1, 2), scored(1, 1), {}, "row 2 has the score 2.*--verifier-threshold"),
        (scored("maybe"), scored(1), {}, "'maybe' is not a grade"),
        (scored(None), scored(1), {}, "No problem has a graded sample"),
        ([{"id": 1}], scored(1), {}, "no grade column"),
        ([{"correct": True}], scored(1), {}, "--id-column"),
        ([{"id": 1, "correct": True}, {"correct": True}], scored(1), {}, "row 2 has no id"),
        ([{"id": 1, "responses": ["a"], "scores": [1, 0]}], scored(1), {}, "2 grades and a list of 1"),
        (
            [{k: v for k, v in row.items() if k != "accuracy_reward"} for row in trl(BASE)],
            scored(1),
            {},
            "--correct-column.*format_reward",
        ),
        ([], scored(1), {}, "holds no samples"),
        (scored(1), None, {}, "Give BASE and TRAINED"),
        (scored(1), scored(1), {"by": "level"}, "no column 'level'"),
        (scored(1), scored(1), {"html": "base.jsonl"}, "ends in .html"),
        (scored(0), scored(1), {"rarity": True}, "Give --base-model"),
    ],
)
def test_a_mistake_is_named(base, trained, options, message):
    with pytest.raises(OffleashError, match=message):
        offleash.audit(base, trained, **options)


def test_memory_does_not_grow_with_the_samples():
    def peak(samples):
        sides = (
            ({"id": n % 5, "correct": n % 3 == 0, "completion": f"{n:05} " * 100} for n in range(5 * samples))
            for _ in range(2)
        )
        tracemalloc.start()
        offleash.audit(*sides)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    small = peak(400)
    assert peak(4000) < 1.5 * small


def test_the_command_gives_the_promised_json_without_torch(tmp_path, cli, imported_by):
    files = [
        tiny.write_rows(tmp_path / name, ours(side))
        for name, side in (("a.jsonl", BASE), ("b.jsonl", TRAINED))
    ]
    result = json.loads(cli("audit", *files, "--json")[1])
    assert list(result["support"]) == [
        "preserved",
        "expanded",
        "shrunk",
        "out_of_support",
        "srr",
        "ndr",
        "sds",
        "nscr",
    ]
    assert result["pass_at_k"] == {"base": {"1": 0.3, "2": 0.4}, "trained": {"1": 0.5, "2": 0.6}}
    assert [result["verdict"][name] for name in ("accuracy", "coverage", "discovery")] == [
        "within noise",
        "within noise",
        False,
    ]
    assert not {"torch", "transformers"} & imported_by("audit", *files, "--html", tmp_path / "a.html")


def test_model_output_in_the_terminal_is_only_text(tmp_path, cli):
    rows = [
        {"id": "\x1b[31m", "prompt": "[/bold]", "completion": "\x1b]0;x\x07[red]", "correct": correct}
        for correct in (False, True)
    ]
    out = cli(
        "audit", *(tiny.write_rows(tmp_path / f"{index}.jsonl", [row] * 2) for index, row in enumerate(rows))
    )[1]
    assert "\x1b" not in out and "\\x1b]0;x\\x07[red]" in out and "[/bold]" in out
