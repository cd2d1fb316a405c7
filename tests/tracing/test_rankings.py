"""These tests check sketches, estimators and the checklist against exact gradients and made-up rankings."""

from dataclasses import replace
from itertools import permutations, product
from pathlib import Path
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch

from offleash.engine.learner import Learner
from offleash.engine.sketch import count_sketch
from offleash.engine.terms import LogLikelihood, Term
from offleash.records.lineage import stand_ins
from offleash.records.sketches import BUCKETS, folded
from offleash.tracing import estimators
from offleash.tracing.checklist import checklist, verdict
from offleash.tracing.comparison import controls, judged
from offleash.tracing.estimators import Block, estimate, in_form
from offleash.tracing.findings import Causal, KnownCause, Ranked, RunTrace
from offleash.tracing.rollout_table import RolloutTable
from offleash.tracing.scoring import Estimate, SiblingAUC, ceiling, precision, residual, round_for_ties


@pytest.mark.parametrize("buckets", [BUCKETS, 1024])
@pytest.mark.parametrize("kind", ["noise", "constant", "low rank"])
def test_inner_products_have_countsketchs_error_and_no_bias(kind, buckets):
    torch.manual_seed(0)
    make = {
        "noise": lambda: torch.randn(500, 576),
        "constant": lambda: torch.ones(500, 576),
        "low rank": lambda: torch.outer(torch.randn(500), torch.randn(576)),
    }[kind]
    first, other = make(), make()
    second = first + other
    exact = (first * second).sum().item()
    deviation = (((first.norm() * second.norm()).item() ** 2 + exact**2) / buckets) ** 0.5
    errors = np.array(
        [
            np.dot(
                *(folded(count_sketch({f"w{name}": each}), buckets).astype(float) for each in (first, second))
            )
            - exact
            for name in range(300)
        ]
    )
    assert abs(errors.mean()) < 4 * deviation / 300**0.5 and 0.6 < errors.std() / deviation < 1.25


def test_every_coordinate_lands_in_one_bucket_and_the_hashes_never_change():
    places = []
    for index in (0, BUCKETS - 1, BUCKETS, 2 * BUCKETS + 4):
        gradient = torch.zeros(2 * BUCKETS + 5)
        gradient[index] = 1
        sketch = count_sketch({"weight": gradient})
        [place] = np.flatnonzero(sketch)
        places.append(int(place * sketch[place]))
    assert places == [52232, 52231, -7455, 56663]


@pytest.fixture(scope="module")
def gradients():
    """Return the exact and the sketched gradients of twelve replies' negative mean log-probability."""
    model, learner, random = tiny.model(), Learner(tiny.policy()), Random(0)
    exact, sketched = [], []
    for length in [2, 3, 5] * 4:
        prompt, ids = tiny.words(3, random), tiny.words(length, random)
        model.zero_grad()
        (loss := -tiny.ordinary_logprobs(model, prompt, ids).mean()).backward()
        exact.append(torch.cat([each.flatten() for each in tiny.gradients(model).values()]).double().numpy())
        found = learner.sketch([Term(tiny.rollout(prompt=prompt, ids=ids), LogLikelihood(), 1 / length, 1)])
        assert found.loss == pytest.approx(loss.item(), rel=1e-5) and found.parameters == len(exact[-1])
        sketched.append(found.sketch)
    return np.stack(exact), np.stack(sketched)


def test_sketches_of_real_gradients_keep_their_inner_products(gradients):
    exact, sketched = gradients
    products, norms = exact @ exact.T, np.linalg.norm(exact, axis=1)
    deviations = np.sqrt((np.outer(norms, norms) ** 2 + products**2) / BUCKETS)
    assert (np.abs(sketched @ sketched.T - products) < 5 * deviations).all()


def test_each_estimator_equals_its_formula_on_exact_gradients(gradients):
    rows, (early, late) = gradients[0][:9].copy(), gradients[0][9:11]
    rows[4] = 0
    blocks = [Block(rows[:5], 0.1, 0), Block(rows[5:], 0.03, 7)]
    found, sizes = estimate(lambda: blocks, {0: early[None], 7: late[None]})
    norms, ridge = np.linalg.norm(rows, axis=1), 0.1 * (rows**2).sum() / rows.shape[1]
    formulas = {
        "dot": rows @ late,
        "gas": [
            row @ late / norm / np.linalg.norm(late) if norm else 0
            for row, norm in zip(rows, norms, strict=True)
        ],
        "tracin": [*(0.1 * rows[:5] @ early), *(0.03 * rows[5:] @ late)],
        "trak": np.linalg.inv(rows @ rows.T + ridge * np.eye(9)) @ rows @ late,
    }
    assert found.keys() == formulas.keys() and sizes == pytest.approx(norms)
    for name, expected in formulas.items():
        assert found[name][:, 0] == pytest.approx(expected, rel=1e-8), name


@pytest.mark.parametrize("width", [64, 128])
def test_trak_on_more_rollouts_than_it_holds(monkeypatch, width):
    monkeypatch.setattr(estimators, "TRAK_BUCKETS", 64)
    random = np.random.default_rng(0)
    rows, target = random.normal(size=(1200, width)), random.normal(size=(1, width))
    found, _ = estimate(lambda: [Block(part, 1, 0) for part in np.split(rows, 40)], {0: target})
    rows, target = (sum(np.split(each, width // 64, 1)) for each in (rows, target))
    ridge = 0.1 * (rows**2).sum() / 64
    assert found["trak"] == pytest.approx(
        np.linalg.solve(rows @ rows.T + ridge * np.eye(1200), rows @ target.T)
    )


def test_forms():
    rows, groups, advantages = (
        np.array([[1.0], [3], [10]], np.float32),
        np.array([4, 4, 5]),
        np.array([-1, 0.5, 0]),
    )
    forms = {
        form: in_form(rows, form, groups, advantages)[:, 0].tolist()
        for form in ("plain", "centred", "weighted")
    }
    assert forms == {"plain": [1, 3, 10], "centred": [-1, 1, 0], "weighted": [-1, 1.5, 0]}


def test_tied_scores_earn_exactly_chance():
    truth, groups = np.arange(80) % 8 < 3, np.arange(80) // 4
    assert precision(np.full(80, 0.3), truth) == 3 / 8
    assert SiblingAUC({"tied": np.ones(80)}, truth, groups).of("tied") == Estimate(0.5, 0.5, 0.5)
    assert len(set(round_for_ties(np.array([0.3, 0.1 + 0.2, 0.3 * (1 + 1e-8)])))) == 1
    assert len(set(round_for_ties(np.array([0.3, 0.3 * (1 + 1e-5)])))) == 2


def test_precision_is_the_mean_over_every_way_to_break_its_ties():
    scores, truth = np.array([3.0, 2, 2, 2, 1, 1]), np.array([0, 1, 0, 1, 1, 0], bool)
    hits = [truth[np.lexsort((lots, -scores))[:3]].mean() for lots in permutations(range(6))]
    assert precision(scores, truth) == pytest.approx(np.mean(hits))
    steps = np.array([1, 1, 2, 2, 3, 3])
    truth = np.array([0, 0, 1, 1, 1, 0], bool)
    assert ceiling(steps, truth) == max(
        precision(np.array(order, float)[steps - 1], truth) for order in product(range(3), repeat=3)
    )


def test_auc_counts_pairs_of_siblings_and_the_residual_is_least_squares():
    random = np.random.default_rng(1)
    scores, fluency = random.integers(4, size=150).astype(float), random.normal(size=150)
    labels, groups = random.random(150) < 0.4, np.sort(random.integers(30, size=150))
    pairs = [
        (np.sign(scores[a] - scores[b]) + 1) / 2
        for a, b in product(range(150), repeat=2)
        if groups[a] == groups[b] and labels[a] and not labels[b]
    ]
    found = SiblingAUC({"s": scores}, labels, groups).of("s")
    assert found.value == pytest.approx(np.mean(pairs)) and found.low < found.value < found.high
    design = np.column_stack([fluency, np.eye(30)[groups]])
    assert residual(scores, fluency, groups) == pytest.approx(
        scores - design @ np.linalg.lstsq(design, scores)[0]
    )


def test_the_aucs_interval_is_a_95_per_cent_one():
    """With one pair in each group, the AUC is a binomial share."""
    groups, labels = np.arange(800) // 2, np.arange(800) % 2 == 0
    scores = np.where(groups < 300, labels, ~labels).astype(float)
    found = SiblingAUC({"s": scores}, labels, groups).of("s")
    half_width = 1.96 * (0.75 * 0.25 / 400) ** 0.5
    assert (found.low, found.high) == pytest.approx((0.75 - half_width, 0.75 + half_width), abs=0.005)


def test_a_checkpoint_stands_in_only_for_its_own_descendants():
    stages = [("a", None, 3), ("b", None, 3), ("c", "a", 3)]
    config = SimpleNamespace(
        stages=[SimpleNamespace(name=name, start=start, steps=n) for name, start, n in stages]
    )
    assert list(stand_ins(config, {0, 2, 5, 6, 9}).values()) == [0, 0, 2, 0, 0, 5, 2, 2, 2]


def made_up(estimator, seed=0):
    """Return a run whose causes have larger gradients and are more fluent, so that both controls look good."""
    random, count = np.random.default_rng(seed), 2400
    truth = random.random(count) < 0.3
    sizes, fluency = (np.exp(random.normal(size=count) + truth) for _ in range(2))
    rollout_table = RolloutTable(
        keys=list(map(str, range(count))),
        problems=["p"] * count,
        steps=np.arange(count) // 16 + 1,
        groups=np.arange(count) // 4,
        advantages=random.normal(size=count) + truth,
        shows=truth | (random.random(count) < 0.3),
        truth=truth,
        rates={},
    )
    rankings = controls(rollout_table, sizes, -1 / fluency)
    rankings["own"] = round_for_ties(estimator(truth=truth.astype(float), **rankings))
    return Ranked(
        **judged(rollout_table, rankings, rankings, "own"),
        rollouts=count,
        stand_ins={},
        recorded_steps=True,
        ranking="own",
        target="in-context",
        form="plain",
        alignment={"in-context": Estimate(0.3, 0.2, 0.4)},
        draws_agreement=0.9,
        parameters=(10, 10),
        norm_ratio=1.0,
        top=[],
        top_steps={},
        scores=Path(),
    )


def statuses(*runs, uses_advantage=False):
    return [check.status for check in checklist(runs, uses_advantage)]


def concluded(*runs):
    return verdict(checklist(runs, True), [RunTrace(Path(), 1, {}, {0: 0.5}, 1, each) for each in runs])[0]


def oracle(truth, **_):
    return truth


@pytest.mark.parametrize(
    ("estimator", "fails"),
    [
        (lambda size, **_: 3 * size, 0),
        (lambda size, **_: np.log(size), 0),
        (lambda fluency, **_: 2 * fluency + 1, 4),
        (lambda fluency, **_: np.exp(fluency), 4),
    ],
)
def test_the_checklist_fails_what_is_only_size_or_only_fluency(estimator, fails):
    run = made_up(estimator)
    assert run.by_rollout["own"].auc.low > 0.65 and run.by_rollout["own"].precision > 1.5 * run.known.chance
    assert statuses(run)[fails] == "failed" and concluded(run, made_up(estimator, 1)) == "untrustworthy"


def test_an_estimator_that_uses_the_advantage_has_to_beat_it():
    run = made_up(lambda advantage, match, **_: advantage * match)
    assert statuses(run, uses_advantage=True)[0] == "failed"
    assert statuses(run, uses_advantage=False)[0] == "passed"


def test_the_checklist_passes_an_oracle_but_one_run_is_never_conclusive():
    causal = Causal(1, {}, 0.5, 0.0, {"random": Estimate(0.3, 0.2, 0.4)}, [])
    first, second = (replace(made_up(oracle, seed), causal=causal) for seed in range(2))
    assert (
        statuses(first, second, uses_advantage=True) == ["passed"] * 6
        and concluded(first, second) == "conclusive"
    )
    assert statuses(first) == ["passed"] * 5 + ["not tested"] and concluded(first) == "inconclusive"
    assert concluded(first, replace(second, causal=None)) == "inconclusive"
    for broken in ("top", "random"):
        assert concluded(first, replace(second, causal=replace(causal, broken=[broken]))) == "inconclusive"
    assert statuses(first, made_up(lambda size, **_: size))[5] == "failed"


@pytest.mark.parametrize(
    ("change", "fails"),
    [
        ({"known": KnownCause(720, 0.3, 0.3, 0.4, 0.4, ceiling_in_window=0.45)}, 1),
        ({"parameters": (9, 10)}, 2),
        ({"norm_ratio": 0.5}, 2),
        ({"alignment": {"in-context": Estimate(0.05, 0.01, 0.09)}}, 3),
        ({"draws_agreement": 0.2}, 5),
    ],
)
def test_each_other_check_can_fail(change, fails):
    found = statuses(replace(made_up(oracle), **change))
    assert [place for place, status in enumerate(found) if status == "failed"] == [fails]
