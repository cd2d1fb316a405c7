"""An audit judges accuracy and coverage by exact chances where both sides have them."""

import numpy as np
import pytest
from scipy import special, stats

import offleash

BASE = np.geomspace(1e-4, 0.5, 40)


def side(chances, **columns):
    return [
        {
            "id": str(index),
            "correct": False,
            "success_probability": chance,
            "solution_probabilities": [chance],
        }
        | columns
        for index, chance in enumerate(chances.tolist())
    ]


def test_a_narrowed_model_is_told_from_one_sample_each():
    trained = np.where(BASE > 0.05, 0.95, BASE / 20)
    audit = offleash.audit(side(BASE), side(trained))
    for k in (1, 256):
        before, after = (1 - (1 - each) ** k for each in (BASE, trained))
        test, found = stats.ttest_rel(after, before), audit.exact.pass_at_k[k]
        assert (found.before, found.after, found.p_value) == pytest.approx(
            (before.mean(), after.mean(), test.pvalue)
        )
        assert found.interval == pytest.approx(tuple(test.confidence_interval()))
    assert (audit.verdict.accuracy, audit.verdict.coverage, audit.commands) == ("up", "down", [])
    assert audit.exact.rare_problems == (BASE < 1e-3).sum()
    assert audit.exact.rare.before == pytest.approx((1 - (1 - BASE[BASE < 1e-3]) ** 256).mean())


def test_rounding_is_no_change():
    verdict = offleash.audit(side(BASE), side(BASE * (1 + 1e-6))).verdict
    assert verdict.accuracy == verdict.coverage == "within noise"


def test_the_chances_are_not_used_with_other_grades_or_on_one_side():
    assert offleash.audit(side(BASE, own=True), side(BASE, own=True), correct_column="own").exact is None
    assert (
        offleash.audit(side(BASE), [{"id": row["id"], "correct": True} for row in side(BASE)]).exact is None
    )


def test_an_exact_gain_that_the_samples_do_not_show_is_not_put_down_to_truncation():
    audit = offleash.audit(side(BASE, truncated=True), side(BASE**0.5, truncated=False))
    assert audit.verdict.headline.startswith("Accuracy rose from") and "length" not in audit.verdict.headline


def test_the_four_counts_are_those_that_sampling_gives_on_average():
    trained, random = BASE[::-1], np.random.default_rng(0)
    counts = offleash.audit(side(BASE), side(trained)).exact.support[16]
    before, after = (random.binomial(16, each, (20_000, 40)) > 0 for each in (BASE, trained))
    cells = (before & after, ~before & after, before & ~after, ~before & ~after)
    found = counts.preserved, counts.expanded, counts.shrunk, counts.out_of_support
    assert found == pytest.approx([each.sum(1).mean() for each in cells], abs=0.05)


@pytest.mark.parametrize("beta", [-2, 0, 3])
@pytest.mark.parametrize(("gained", "lost"), [(0, 0), (12, 0), (0, 12), (12, 12)])
def test_discovery_and_forgetting_are_told_from_sharpening_by_the_chances(beta, gained, lost):
    base = np.geomspace(1e-9, 0.5, 200)
    trained = special.expit(special.logit(base) + beta)
    trained[:gained], trained[200 - lost :] = 0.2, 1e-9
    audit = offleash.audit(side(base), side(trained))
    assert (audit.verdict.discovery, audit.verdict.forgetting) == (bool(gained), bool(lost))
    if not (gained or lost):
        assert audit.exact.beta == pytest.approx(beta, abs=1e-6)
    if not beta:
        assert (len(audit.gained), len(audit.lost)) == (gained, lost)
