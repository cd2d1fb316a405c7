import math
import shlex

import pytest
import tiny

import offleash
from offleash import OffleashError


def test_a_run_is_followed_over_its_evaluations_and_split_by_set(options):
    sets = [{"name": name, "data": [{"prompt": f"{name}{n}"} for n in range(4)]} for name in ("a", "b")]
    run = offleash.train("grpo", **options, eval_data=sets, eval_every=1)
    result = offleash.audit(run.run)
    assert result == run.audit
    for each in result.history:
        expected = sum(tallies[each.step].pass_at_k[2] for tallies in run.evaluations.values()) / 2
        assert each.pass_at_k["trained"][2] == pytest.approx(expected)
    assert [each.step for each in result.history] == [0, 1, 2, 3]
    assert result.by["benchmark"]["b"].pass_at_k["trained"] == pytest.approx(
        run.evaluations["b"][3].pass_at_k
    )


def test_two_runs_are_compared_where_they_ended(options, tmp_path):
    runs = [
        offleash.train("grpo", **options | {"out": tmp_path / str(seed), "seed": seed}) for seed in (0, 1)
    ]
    result = offleash.audit(*(run.run for run in runs))
    assert list(result.pass_at_k.values()) == [
        pytest.approx(run.evaluations["held-out"][3].pass_at_k) for run in runs
    ]


def test_a_run_without_evaluations_says_what_to_do(options):
    with pytest.raises(OffleashError, match="offleash eval"):
        offleash.audit(offleash.train("grpo", **options, no_eval=True).run)


def test_with_one_sample_it_judges_accuracy_only_and_its_commands_run(options, cli, tmp_path, monkeypatch):
    changes = {
        "verifier": None,
        "reward": tiny.has_digit,
        "eval_samples": 1,
        "system_prompt": "It's S",
        "template_option": {"enable_thinking": False},
    }
    run = offleash.train("grpo", **options | changes)
    verdict = run.audit.verdict
    assert (verdict.accuracy, verdict.coverage, verdict.discovery) == ("within noise", None, None)
    monkeypatch.chdir(tmp_path)
    for line in cli("audit", run.run)[1].splitlines():
        if line.startswith("  offleash eval"):
            assert cli(*shlex.split(line)[1:])[0] == 0
    again = offleash.audit("base-32.jsonl", "trained-32.jsonl")
    assert (again.k, again.problems, again.base.settings["prompt_style"]) == (
        32,
        2,
        run.audit.base.settings["prompt_style"],
    )


def test_rarity_is_the_sum_over_distinct_finished_solutions(model_folder, tmp_path):
    usual = {
        "id": 1,
        "prompt": "Q",
        "temperature": 0.8,
        "max_new_tokens": 4,
        "prompt_style": {"instruction": "I"},
    }
    texts = ["7", "7", "=7", "7 is too long", "8"]
    base = [usual | {"completion": "8", "correct": False}] * 5
    trained = [usual | {"completion": text, "correct": "7" in text} for text in texts]
    result = offleash.audit(base, trained, base_model=model_folder, trained_model=tiny.save(tmp_path, seed=1))

    def encode(text):
        return tiny.tokenizer().encode(text, add_special_tokens=False)

    prompt = encode("<start>u:Q\n\nI<turn>a:")
    expected = [
        math.log10(
            sum(
                tiny.ordinary_logprobs(tiny.model(seed=seed), prompt, encode(f"{text}<turn>"), 0.8)
                .sum()
                .exp()
                .item()
                for text in ("7", "=7")
            )
        )
        for seed in (0, 1)
    ]
    assert list(vars(result.gained[0].rarity).values()) == pytest.approx([2, *expected], abs=1e-4)
