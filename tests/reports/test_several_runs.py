import shutil
from collections import defaultdict
from statistics import fmean

import pytest
import tiny
from scipy import stats

import offleash
from offleash import OffleashError


def rates(run):
    grades = defaultdict(list)
    for row in tiny.rows(max(run.run.glob("evals/*/*"))):
        grades[row["id"]].append(row["correct"])
    return {problem: fmean(each) for problem, each in grades.items()}


def test_runs_are_paired_on_the_problems_that_they_share(options, tmp_path, cli):
    options |= {"eval_limit": 8, "eval_samples": 4}
    changes = {"a/run": {}, "b/run": {"lr": 1e-4, "eval_limit": 6}, "c/<b>": {"seed": 1, "max_new_tokens": 5}}
    runs = [
        offleash.train("grpo", **options | own | {"out": tmp_path / name}) for name, own in changes.items()
    ]
    page = tmp_path / "compared.html"
    result = offleash.report([run.run for run in runs], html=page)

    assert result.runs == list(changes) and result.shared.problems == 6
    assert result.settings.keys() == {"lr", "eval_limit", "seed", "max_new_tokens"}
    shared = sorted(rates(runs[1]))
    for name, run in list(zip(changes, runs, strict=True))[1:]:
        expected = stats.ttest_rel(*([rates(each)[problem] for problem in shared] for each in (run, runs[0])))
        assert result.shared.differences[name][1].interval == pytest.approx(
            tuple(expected.confidence_interval())
        )
    assert result.warnings == [
        "The evaluations of a/run and c/<b> differ in max_new_tokens, and not only in the model."
    ]
    assert "c/&lt;b&gt;" in page.read_text() and "c/<b>" not in page.read_text() and len(repr(result)) < 800

    unevaluated = offleash.train(
        "grpo", **options | {"out": tmp_path / "d", "no_eval": True, "eval_limit": None}
    )
    status, _, warned = cli("report", runs[0].run, unevaluated.run, "--html", page)
    assert status == 0 and "d has no graded evaluation" in warned
    with pytest.raises(OffleashError, match="--html"):
        offleash.report([run.run for run in runs])


def scoring(score):
    def verifier(completions):
        return [score] * len(completions)

    return verifier


@pytest.mark.parametrize("change", [{"verifier": scoring(1.0)}, {"verifier_threshold": 0.5}])
def test_runs_that_audit_would_refuse_are_not_compared(options, tmp_path, cli, change):
    options |= {"verifier": scoring(0.5), "steps": 1}
    runs = [offleash.train("grpo", **options | own).run for own in ({}, change | {"out": tmp_path / "b"})]
    assert cli("audit", *runs)[0] == 2
    _, shown, warned = cli("report", *runs, "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "+100.0" not in shown + page and "not graded alike" in warned and "not graded alike" in page


def test_runs_under_two_versions_of_a_built_in_verifier_are_graded_again(options, tmp_path):
    new = offleash.train("grpo", **options | {"verifier": "math", "steps": 1}).run
    old = shutil.copytree(new, tmp_path / "old")
    for file in old.glob("evals/*/*"):
        tiny.write_rows(file, [row | {"correct": True, "graded_by": None} for row in tiny.rows(file)])
    rates = offleash.report([old, new], html=tmp_path / "page.html").shared.pass_at_k
    assert rates["old"] == rates["run"] == offleash.audit(old, new).pass_at_k["base"]
