import json
from random import Random

import numpy as np
import pytest

import offleash


def samples(seed, cut_off, right):
    """Problems have different numbers of samples, and a few cut-off ones are right all the same."""
    random, rows = Random(seed), []
    for problem in range(60):
        for _ in range(8 + problem % 5):
            truncated = random.random() < cut_off
            correct = random.random() < (0.02 if truncated else right)
            rows.append({"id": problem, "correct": correct, "truncated": truncated})
    return rows


def mean_over_problems(rows, condition):
    return np.mean([np.mean([condition(row) for row in rows if row["id"] == n]) for n in range(60)])


@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        ((0.8, 0.7), (0.0, 0.7), "%, but finishing within the length limit can explain"),
        ((1.0, 0.0), (0.0, 0.7), "%, but finishing within the length limit can explain all of it"),
        ((0.5, 0.4), (0.0, 0.8), ". But finishing within the length limit can explain about"),
        ((0.0, 0.7), (0.8, 0.7), "%, but running into the length limit can explain"),
        ((0.78, 0.0), (0.0, 1.0), None),
        ((0.3, 0.2), (0.3, 0.9), None),
        ((0.0, 0.2), (0.3, 0.9), None),
    ],
)
def test_the_headline_names_the_length_limit_where_it_can_explain_the_change(before, after, said):
    sides = samples(0, *before), samples(1, *after)
    result = offleash.audit(*sides)
    right = [mean_over_problems(rows, lambda row: row["correct"]) for rows in sides]
    cut = [mean_over_problems(rows, lambda row: row["truncated"] and not row["correct"]) for rows in sides]
    assert result.truncation.cut_off == pytest.approx(cut)
    assert result.truncation.accuracy_of_the_rest == pytest.approx(np.divide(right, np.subtract(1, cut)))
    # Had the additional cut-off samples been right as often as their side's others, accuracy would differ by this.
    finished = [
        row["correct"] for row in sides[bool(cut[1] > cut[0])] if row["correct"] or not row["truncated"]
    ]
    change, freed = right[1] - right[0], (cut[0] - cut[1]) * (sum(finished) + 1) / (len(finished) + 1)
    assert result.truncation.explains == pytest.approx(np.clip(freed, min(0, change), max(0, change)))
    headline = result.verdict.headline
    if said:
        assert said in headline and f"{cut[0]:.0%} of samples were cut off before" in headline
    else:
        assert (
            headline.startswith(f"Accuracy rose from {right[0]:.1%} to {right[1]:.1%}")
            and "length limit" not in headline
        )


def test_a_run_that_never_stepped_says_so_in_the_terminal_the_json_and_the_page(options, cli):
    def never(completions, **_):
        return [0.0] * len(completions)

    result = offleash.train("dr-grpo", **options | {"verifier": never})
    said = "No optimiser step was taken"
    assert said in cli("audit", result.run)[1]
    audit = json.loads(cli("audit", result.run, "--json")[1])
    assert audit["verdict"]["headline"].startswith(said) and audit["optimiser_steps"] == 0
    assert f'class="headline">{said}' in result.report.read_text()

    unevaluated = options | {"verifier": never, "out": result.run.with_name("b"), "no_eval": True}
    assert said in offleash.train("dr-grpo", **unevaluated).warnings[0]
    stepped = offleash.train("dr-grpo", **options | {"out": result.run.with_name("c")}).audit
    assert stepped.optimiser_steps and said not in stepped.verdict.headline
