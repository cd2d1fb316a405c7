from collections import Counter

import pytest
import tiny
from resuming import assert_resumes

import offleash
from offleash import OffleashError
from offleash.records.problem import Problem
from offleash.settings import Mixture
from offleash.settings.sources import as_mixture
from offleash.training.order import ProblemOrder


@pytest.fixture
def letters(tmp_path):
    return tiny.write_rows(
        tmp_path / "letters.jsonl", [{"question": f"Say {c}", "answer": c} for c in "abcdefghijkl"]
    )


def has_letter(completions, **_):
    return [float(any(character in "abcdefghij" for character in text)) for text in completions]


def test_weights_set_each_stretch_of_draws_and_a_source_is_used_up_before_it_repeats():
    problems = [Problem(str(n), "?", source="small" if n < 7 else "large") for n in range(100)]
    order = ProblemOrder(problems, {"small": 3, "large": 1})
    drawn = [order.index(5, draw) for draw in range(800)]
    assert sum(index < 7 for index in drawn) == 600
    assert all(
        14 <= sum(index < 7 for index in drawn[start : start + 20]) <= 16 for start in range(0, 800, 20)
    )
    for members in (range(7), range(7, 100)):
        own = [index for index in drawn if index in members]
        passes = [
            own[start : start + len(members)] for start in range(0, len(own) - len(members), len(members))
        ]
        assert len(passes) > 1 and all(sorted(each) == list(members) for each in passes)


@pytest.mark.parametrize(
    ("data", "is_mixture"),
    [
        (["a.jsonl", "b.csv=2"], True),
        ([{"task": "countdown", "weight": 2}, {"data": "b.csv"}], True),
        ([[{"prompt": "1"}], ([{"prompt": "2"}], 3)], True),
        ([{"task": "Write a poem."}], False),
        ([{"task": "echo", "instruction": "Say 1."}], False),
        ([{"data": "1 2", "instruction": "Sum them."}], False),
        ([{"data": __file__, "input": "How long is it?"}], False),
        ([{"task": "add", "answer": "4", "prompt": "2+2"}], False),
        ([{"data": "1 2 3", "question": "Sum them."}], False),
    ],
)
def test_sources_are_told_from_rows(data, is_mixture):
    assert isinstance(as_mixture(data), Mixture) == is_mixture


def test_each_source_has_its_own_verifier_environment_metrics_and_evaluation(options, letters):
    sources = [
        {"data": options["data"], "weight": 2},
        {"data": letters, "verifier": has_letter, "instruction": "Go."},
        {
            "data": [{"prompt": f"game {n}"} for n in range(10)],
            "name": "echo",
            "env": tiny.Echo,
            "verifier": None,
        },
    ]
    options |= {"data": sources, "prompts_per_step": 8, "max_new_tokens": 120, "steps": 2, "group_size": 2}
    run = offleash.train("grpo", **options)
    rows = tiny.rows(run.run / "rollouts.jsonl")
    counts = Counter(row["data_source"] for row in rows)
    assert counts["problems"] == pytest.approx(16, abs=2) and counts["letters"] == pytest.approx(8, abs=2)
    for row in rows:
        prompt = tiny.tokenizer().decode(row["prompt_ids"])
        assert ("Go." in prompt, "opening" in row) == (
            row["data_source"] == "letters",
            row["data_source"] == "echo",
        )
        if check := {"problems": tiny.has_digit, "letters": has_letter}.get(row["data_source"]):
            assert row["correct"] == check([row["completion"]])[0]
    for name in counts:
        own = [row["correct"] for row in rows if (row["step"], row["data_source"]) == (1, name)]
        assert run.metrics[0][f"sources/{name}/accuracy"] == pytest.approx(sum(own) / len(own))
    assert run.evaluations.keys() == run.audit.by["benchmark"].keys() == counts.keys()
    held_out = {row["id"] for file in run.run.glob("evals/*/*") for row in tiny.rows(file)}
    assert not held_out & {row["id"] for row in rows}
    assert "problems + letters + echo" in run.report.read_text()


@pytest.mark.parametrize("recipe", ["dapo", "jolt", "expdis"])
def test_a_mixed_run_resumes_exactly_and_notices_another_weight(options, letters, recipe):
    def stop(metrics):
        if metrics["step"] == 2:
            raise KeyboardInterrupt

    options |= {
        "data": [f"{options['data']}=3", letters, "arithmetic=0.5"],
        "eval_limit": 2,
        "steps": 4,
        "task_size": 30,
    }
    with pytest.raises(KeyboardInterrupt):
        offleash.train(recipe, **options, callbacks=[stop])
    with pytest.raises(OffleashError, match="letters/weight was 1"):
        offleash.train(recipe, **options | {"data": [options["data"][0], f"{letters}=2", "arithmetic=0.5"]})
    assert_resumes(options, recipe)


def test_eval_gives_each_sources_figures_and_extends_its_file(options, letters, tmp_path):
    sources = [options["data"], {"data": letters, "verifier": has_letter}]
    asked = {
        "model": options["model"],
        "data": sources,
        "max_new_tokens": 6,
        "limit": 5,
        "out": tmp_path / "s.jsonl",
    }
    offleash.evaluate(**asked, samples=2)
    result = offleash.evaluate(**asked, samples=4)
    rows = tiny.rows(result.out)
    assert Counter((row["data_source"], row["verifier"]) for row in rows) == {
        ("problems", "math"): 20,
        ("letters", "has_letter"): 20,
    }
    of_letters = has_letter([row["completion"] for row in rows if row["data_source"] == "letters"])
    assert result.by_source["letters"].pass_at_k[1] == pytest.approx(sum(of_letters) / 20)
    assert result.pass_at_k[1] == pytest.approx(sum(row["correct"] for row in rows) / 40)
    with pytest.raises(OffleashError, match="--verifier was 'has_letter'"):
        offleash.evaluate(**asked | {"data": [options["data"], {"data": letters, "verifier": "exact"}]})


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("{letters}=0", "weight: Input should be greater than 0"),
        ({"data": "{letters}", "verifer": "exact"}, "verifer: Extra inputs"),
        ({"data": "{problems}", "name": "again"}, "is in an earlier source"),
        ({"data": "{letters}", "verifier": "none"}, "letters.jsonl has no verifier"),
    ],
)
def test_a_mistake_in_a_source_is_named(options, letters, second, message):
    def filled(text):
        return text.format(letters=letters, problems=options["data"])

    second = filled(second) if isinstance(second, str) else second | {"data": filled(second["data"])}
    with pytest.raises(OffleashError, match=message):
        offleash.train(
            "grpo", **options | {"data": [options["data"], second], "reward": has_letter}, dry_run=True
        )


def test_a_sources_own_settings_are_neither_changed_nor_dropped_in_silence(options, letters, tmp_path):
    named = letters.rename(tmp_path / "training.jsonl")
    sources = [options["data"], {"data": named, "instruction": "Go.", "verifier_threshold": 0.5}]
    run = offleash.train("grpo", **options | {"data": sources, "steps": 1})
    assert run.evaluations.keys() == {"problems", "training-set"}
    with pytest.raises(OffleashError, match=r"--verifier-threshold was 0\.5 and is now 0\.9"):
        offleash.train("grpo", **options | {"data": [sources[0], sources[1] | {"verifier_threshold": 0.9}]})
    assert "Go." in offleash.evaluate(model=run.run, data=named, dry_run=True).prompt
    assert (
        offleash.evaluate(model=run.run, data=sources, dry_run=True).problems.keys() == run.evaluations.keys()
    )

    asked = {"model": options["model"], "max_new_tokens": 2, "out": tmp_path / "samples.jsonl"}
    offleash.evaluate(**asked, data=options["data"])
    with pytest.raises(OffleashError, match="other sources of --data"):
        offleash.evaluate(**asked, data=[options["data"], named])
