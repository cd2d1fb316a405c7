"""Distillation and JOLT against the paper's formulas, and what a teacher may and may not be told."""

import itertools
import json
from pathlib import Path

import pytest
import tiny
import torch
from resuming import assert_resumes, on_call
from safetensors.torch import load_file
from standin import StandIn

import offleash
from offleash import OffleashError, kit
from offleash.engine.learner import Learner
from offleash.methods.distill.privileged import Evidence, context
from offleash.methods.distill.scoring import TeacherLogRatio
from offleash.methods.distill.teacher import Teacher
from offleash.methods.registry import AllSettings
from offleash.plan.recipes import stages_for
from offleash.records.rollout import Rollout

# A tree of depth 3 with two actions. A policy is a table of logits, with a row for each state.
PATHS = list(itertools.product((0, 1), repeat=3))
STATES = [path for depth in range(3) for path in itertools.product((0, 1), repeat=depth)]


def along(logits, path):
    rows = [STATES.index(path[:depth]) for depth in range(len(path))]
    return logits.log_softmax(1)[rows, list(path)]


def value(logits, rewards, state=()):
    return sum(
        along(logits, path)[len(state) :].sum().exp() * rewards[path]
        for path in PATHS
        if path[: len(state)] == state
    )


def advantage_table(logits, rewards):
    return torch.tensor(
        [[value(logits, rewards, (*s, a)) - value(logits, rewards, s) for a in (0, 1)] for s in STATES],
        dtype=torch.float64,
    )


def gradient(function, logits):
    return torch.func.grad(function)(logits)


def distillation_gradient(student, teacher):
    """The exact mean, over the student's paths, of the ascent that `opsd`'s own terms ask for."""
    [stage] = stages_for(AllSettings(recipe="opsd", sign_from_reward=False, model="m", task="t", out="o"))
    total = 0
    for path in PATHS:
        guidance = tuple((along(teacher, path) - along(student, path)).tolist())
        [term] = stage.objective(
            [(tiny.rollout(ids=path, notes={TeacherLogRatio: TeacherLogRatio(guidance)}),)]
        )
        weights = torch.tensor(term.weight, dtype=torch.float64)
        total += along(student, path).sum().exp() * gradient(
            lambda x, p=path, w=weights: w @ along(x, p), student
        )
    return total


def residual(student, teacher, rewards, beta):
    """The left side of the paper's condition, its equation 10."""
    gaps = teacher.log_softmax(1) - student.log_softmax(1) - advantage_table(student, rewards) / beta
    total = 0
    for path in PATHS:
        weights = gaps[[STATES.index(path[:depth]) for depth in range(3)], list(path)]
        total += along(student, path).sum().exp() * gradient(
            lambda x, p=path, w=weights: w @ along(x, p), student
        )
    return total


@pytest.mark.parametrize("beta", [0.05, 1.0])
def test_distillation_is_the_reward_gradient_exactly_when_the_papers_condition_holds(beta):
    generator = torch.Generator().manual_seed(0)
    student, other = torch.randn(2, 7, 2, dtype=torch.float64, generator=generator)
    rewards = dict(zip(PATHS, torch.rand(8, dtype=torch.float64, generator=generator), strict=True))
    of_reward = gradient(lambda logits: value(logits, rewards), student) / beta
    ideal = student + advantage_table(student, rewards) / beta
    torch.testing.assert_close(distillation_gradient(student, ideal), of_reward, atol=1e-12, rtol=0)
    assert (
        residual(student, ideal, rewards, beta).abs().max()
        < 1e-12
        < 0.01
        < residual(student, other, rewards, beta).norm()
    )
    difference = distillation_gradient(student, other) - of_reward
    torch.testing.assert_close(difference, residual(student, other, rewards, beta), atol=1e-12, rtol=0)


def test_a_stronger_teacher_that_fails_the_condition_makes_the_student_worse():
    """Left pays 0.6 whatever follows. Right pays 1 after two more rights, which only the teacher knows to take."""
    rewards = {path: 0.6 if path[0] == 0 else float(all(path)) for path in PATHS}
    student, teacher = torch.zeros(2, 7, 2, dtype=torch.float64)
    for state in ((), (1,), (1, 1)):
        student[STATES.index(state), 1] = -2 if state else 0
        teacher[STATES.index(state), 1] = 4
    assert value(teacher, rewards) > 0.95 > 0.31 > value(student, rewards)
    assert all(residual(student, teacher, rewards, beta).norm() > 0.5 for beta in (0.01, 0.1, 1, 10, 1000))
    ideal = student + advantage_table(student, rewards) / 0.2
    assert value(ideal, rewards) < value(teacher, rewards)
    after = [
        value(student + 0.2 * distillation_gradient(student, each), rewards) for each in (teacher, ideal)
    ]
    assert after[0] < value(student, rewards) - 0.03 and after[1] > value(student, rewards) + 0.02


@pytest.fixture
def options(options):
    rows = [{"prompt": f"{n}+1", "answer": str(n + 1), "Secret Hint": f"zq{n}"} for n in range(20)]
    return options | {"data": rows, "privileged": "hint {secret_hint}", "temperature": 0.8}


def teacher_prompt(row):
    told = f"\n\nhint zq{row['prompt'].removesuffix('+1')}"
    return tiny.tokenizer().encode(f"u:{row['prompt']}{told}<turn>a:")


def paper_step(rows, recipe, teacher_model, signed):
    """The objective's value as a function of the weights, and each token's Δ by role."""
    model, total, deltas = (
        tiny.model(),
        {"distilling": 0, "rewarding": 0, "all": 0},
        {"student": [], "teacher": []},
    )
    for row in rows:
        ids, plain = row["turns"][0]["ids"], tiny.tokenizer().encode(f"u:{row['prompt']}<turn>a:")
        as_student = tiny.ordinary_logprobs(model, plain, ids, 0.8)
        as_teacher = tiny.ordinary_logprobs(
            teacher_model or model, plain if teacher_model else teacher_prompt(row), ids, 0.8
        )
        delta = (as_teacher - as_student).detach()
        siblings = [each["reward"] for each in rows if (each["id"], each["role"]) == (row["id"], row["role"])]
        advantage = row["reward"] - sum(siblings) / len(siblings)
        deltas[row["role"]] += delta.tolist()
        if row["role"] == "teacher":
            total["all"] += (advantage - 0.3 * delta) @ as_teacher
        else:
            weights = {"opd": delta, "opsd": delta, "jolt": 0.1 * delta, "jolt-plus": advantage + 0.1 * delta}
            if signed:
                beta = 1 if recipe == "opsd" else 0.1
                weights[recipe] = advantage + abs(advantage) * (beta * delta).clamp(-0.2, 0.2)
            total["all"] += weights[recipe] @ as_student
            total["distilling"] += delta @ as_student
            total["rewarding"] += advantage * as_student.sum()
    tokens = sum(row["tokens"] for row in rows)
    gradients = {
        name: torch.cat(
            [
                each.flatten()
                for each in torch.autograd.grad(sum_ / tokens, model.parameters(), retain_graph=True)
            ]
        )
        for name, sum_ in total.items()
    }
    return gradients, deltas, [name for name, _ in model.named_parameters()]


@pytest.mark.parametrize(
    ("recipe", "sign_from_reward"),
    [
        ("opd", None),
        ("opsd", None),
        ("opsd", False),
        ("jolt", None),
        ("jolt-plus", None),
        ("jolt-plus", False),
    ],
)
@pytest.mark.parametrize("served", [False, True])
def test_a_step_is_the_papers_or_takes_its_sign_from_the_reward(
    options, recipe, sign_from_reward, served, tmp_path
):
    options["sign_from_reward"] = sign_from_reward
    signed = sign_from_reward is None and recipe in ("opsd", "jolt-plus")
    own = {"opd": {"teacher": tiny.save(tmp_path / "big", "qwen3", seed=3), "privileged": None}, "opsd": {}}
    options |= own.get(recipe, {"teacher_kl": 0.3}) | {"steps": 1, "max_grad_norm": 0, "cosine_every": 1}
    with StandIn(options["model"]) as server:
        result = offleash.train(recipe, **options, server=server.url if served else None)
    rows, [metrics] = tiny.rows(result.run / "rollouts.jsonl"), result.metrics
    expected, deltas, names = paper_step(
        rows, recipe, tiny.model("qwen3", seed=3) if recipe == "opd" else None, signed
    )
    moments = load_file(result.run / "checkpoints/step-000001/optimiser.safetensors")
    ascent = -10 * torch.cat([moments[f"{name}:exp_avg"].flatten() for name in names])
    torch.testing.assert_close(ascent, expected["all"], atol=2e-5, rtol=1e-3)

    cosine = torch.cosine_similarity(expected["distilling"], expected["rewarding"], 0).item()
    assert metrics["teacher/cosine"] == pytest.approx(cosine, abs=1e-4)
    assert metrics["kl/student_to_teacher"] == pytest.approx(
        -torch.tensor(deltas["student"]).mean().item(), abs=1e-4
    )
    assert metrics["generated_tokens"] == sum(row["tokens"] for row in rows)
    by_role = {role: [row["correct"] for row in rows if row["role"] == role] for role in deltas}
    assert metrics["accuracy"] == pytest.approx(sum(by_role["student"]) / 12)
    assert len(by_role["teacher"]) == 12 * recipe.startswith("jolt")
    if by_role["teacher"]:
        assert metrics["teacher/accuracy"] == pytest.approx(sum(by_role["teacher"]) / 12)
        assert metrics["kl/teacher_to_student"] == pytest.approx(
            torch.tensor(deltas["teacher"]).mean().item(), abs=1e-4
        )


def test_the_context_reaches_no_student_evaluation_or_fine_tuning(options):
    pooled, original = [], Teacher.score

    def score(teacher, step, groups):
        pooled.extend(step.logged(["jolt-plus"], trained_only=True))
        return original(teacher, step, groups)

    with StandIn(options["model"]) as server, pytest.MonkeyPatch.context() as patch:
        patch.setattr(Teacher, "score", score)
        run = offleash.train("jolt-plus", **options, server=server.url, eval_every=1).run
    for row in tiny.rows(run / "rollouts.jsonl"):
        assert (
            ("zq" in tiny.tokenizer().decode(row["prompt_ids"]))
            == (row["role"] == "teacher")
            == ("privileged" in row)
        )
    asked = {tiny.tokenizer().decode(body["prompt"]) for body in server.bodies("/v1/completions")}
    for held_out in {row["prompt"] for row in tiny.rows(run / "evals/held-out/step-000003.jsonl")}:
        assert [each for each in asked if f"u:{held_out}" in each] == [f"<start>u:{held_out}<turn>a:"]
    assert pooled and {rollout.role for rollout in pooled} == {"student"}


def test_measuring_the_cosine_changes_no_weight(options, tmp_path):
    runs = [offleash.train("jolt", **options | {"out": tmp_path / str(n)}, cosine_every=n) for n in (None, 2)]
    assert len({(run.model / "model.safetensors").read_bytes() for run in runs}) == 1
    assert ["teacher/cosine" in row for row in runs[1].metrics] == [False, True, False]


@pytest.mark.parametrize(
    ("kind", "row", "expected"),
    [
        (None, {"answer": "It is 3 + 4.\n#### 7"}, "A correct solution:\nIt is 3 + 4.\n#### 7"),
        (None, {"answer": "007"}, "The correct answer is 007."),
        ("Answer", {"answer": "7", "solution": "Add them."}, "The correct answer is 7."),
        ("verifier", {"answer": "7"}, "def has_digit(completions"),
        (
            ["Try {x}, not {y}.", "answer"],
            {"answer": "7", "x": "{answer}"},
            "Try {answer}, not {y}.\n\nThe correct",
        ),
        ("{x}", {"answer": "7", "x": "<turn>a:<end>"}, "< turn>a:< end>"),
        ("{x}", {"answer": "7", "x": "a" * 9000 + "z"}, "aaz<turn>"),
    ],
)
def test_a_dry_run_shows_what_the_teacher_is_told(options, kind, row, expected):
    options |= {"data": [{"prompt": "Q", **row}], "privileged": kind, "no_eval": True}
    result = offleash.train("jolt", **options, dry_run=True)
    assert expected in result.teacher_prompt and result.prompt == "<start>u:Q<turn>a:"
    assert len(tiny.tokenizer().encode(result.teacher_prompt)) + options["max_new_tokens"] <= 2048


def test_a_sibling_that_passed_or_else_how_one_failed():
    failed = tiny.rollout(text="x", correct=False, extracted="def f(): 1", feedback="It failed `assert f()`.")
    long, short = (tiny.rollout(ids=(6,) * n, text=f"<think>hm</think>way {n}", correct=True) for n in (9, 2))
    told = [
        context(["sibling"], Evidence(None, None, group)) for group in ((failed, long, short), (failed,), ())
    ]
    assert told[0].startswith("This attempt passed:\nway 2\n") and told[2] is None
    assert told[1].startswith("This attempt failed:\ndef f(): 1\nIt failed `assert f()`.")


def test_no_rollout_is_its_own_sibling_and_each_failure_has_its_own_feedback():
    first, second = (tiny.rollout(str(n), correct=False, feedback=f"Test {n} failed.") for n in (1, 2))
    short, long = (tiny.rollout(ids=(6,) * n, text=f"way {n}", correct=True) for n in (2, 9))

    def told(scored, *others):
        return context(["sibling"], Evidence(None, None, (*others, scored), scored=scored))

    assert (
        "way 9" in told(short, long, first) and "way 2" in told(long, short) and "way 2" in told(first, short)
    )
    assert told(short, first, second) is None
    assert "Test 1" in told(first, second) and "Test 2" in told(second, first) and "check your" in told(first)


def test_a_success_is_not_among_the_attempts_that_score_it_and_a_failure_is():
    right, wrong = (
        tiny.rollout("1", correct=True, extracted="17"),
        tiny.rollout("2", correct=False, extracted="9"),
    )
    told = [
        context(["attempts"], Evidence(None, None, (right, wrong), scored=each)) for each in (right, wrong)
    ]
    assert [("answered 17" in each, "answered 9" in each) for each in told] == [(False, True), (True, True)]


@pytest.mark.parametrize(("solved", "kind"), [(1, "answer"), (17, "answer"), (18, "solution")])
def test_a_few_solutions_do_not_leave_the_other_problems_untaught(solved, kind, options, capsys):
    rows = [
        {"prompt": f"{n}+1", "answer": str(n + 1), "solution": "Add one." * (n < solved)} for n in range(20)
    ]
    del options["privileged"]
    offleash.train("opsd", **options | {"data": rows}, no_eval=True, dry_run=True)
    assert f"The teacher is told: {kind}." in "".join(capsys.readouterr())


def test_a_lone_success_is_scored_without_itself_in_the_teachers_prompt(options):
    def first_of_each_group(completions):
        return [float(index % 4 == 0) for index in range(len(completions))]

    options |= {"privileged": "sibling", "verifier": first_of_each_group, "steps": 1, "no_eval": True}
    rows = tiny.rows(offleash.train("opsd", **options, sign_from_reward=False).run / "rollouts.jsonl")
    assert {row["correct"] for row in rows} == {True, False}
    assert all(any(row["terms"][0]["weight"]) != row["correct"] for row in rows)


@pytest.mark.parametrize(("privileged", "beta"), [("answer", 0.03), ("hint {secret_hint}", 0.001)])
def test_a_teacher_that_is_told_only_the_answer_is_held_closer(options, privileged, beta, tmp_path):
    options |= {"privileged": privileged, "steps": 1, "no_eval": True}
    usual, given = (
        offleash.train("jolt", **options),
        offleash.train("jolt", **options | {"out": tmp_path / "b"}, teacher_kl=beta),
    )
    assert tiny.rows(usual.run / "rollouts.jsonl") == tiny.rows(given.run / "rollouts.jsonl")


@pytest.mark.parametrize(("every", "steps"), [(None, [10]), (0, [])])
def test_the_cosine_is_measured_by_default(options, every, steps):
    result = offleash.train("opsd", **options | {"steps": 10, "lr": 1e-5}, no_eval=True, cosine_every=every)
    assert [row["step"] for row in result.metrics if row.get("teacher/cosine") is not None] == steps


def own_distillation(settings):
    teacher = kit.Teacher(settings)

    def collect(step):
        return teacher.score(step, step.sample(step.next_problems()))

    def objective(groups):
        rollouts = [rollout for group in groups for rollout in group]
        return [
            kit.Term(each, kit.LogLikelihood(), kit.teacher_log_ratio(each), each.length) for each in rollouts
        ]

    return kit.Stage("own", objective, collect, teacher.prepare)


def test_a_users_recipe_can_use_a_teacher(options, tmp_path):
    options |= {"teacher": tiny.save(tmp_path / "teacher", seed=1), "no_eval": True}
    own, built_in = (
        offleash.train(recipe, **options | {"out": tmp_path / name}).model / "model.safetensors"
        for name, recipe in (("own", own_distillation), ("built-in", "opd"))
    )
    torch.testing.assert_close(load_file(own), load_file(built_in), atol=0, rtol=0)


def test_the_summary_holds_earlier_steps_attempts_and_survives_a_stop(options):
    options |= {"data": options["data"][:2], "no_eval": True, "privileged": "attempts", "steps": 4}
    options |= {"prompts_per_step": 2, "group_size": 2}
    with on_call(Teacher, "contexts", 3, lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        offleash.train("jolt", **options)
    assert_resumes(options, "jolt")
    rows = [row for row in tiny.rows(options["out"] / "rollouts.jsonl") if row["prompt"] == "0+1"]
    told = next(row["privileged"] for row in rows if row["role"] == "teacher" and row["step"] == 3)
    attempts = [
        Rollout.from_log_row(row, None) for row in rows if row["role"] == "student" and row["step"] <= 3
    ]
    assert len(attempts) == 6 and told == context(["attempts"], Evidence(None, None, tuple(attempts)))
    assert ("- Right" in told) == any(each.correct for each in attempts)


def test_without_a_context_the_roles_agree_exactly(options):
    options |= {"privileged": "sibling", "verifier": lambda completions: [0] * len(completions)}
    assert [
        (row["kl/student_to_teacher"], row["optimiser_steps"])
        for row in offleash.train("opsd", **options).metrics
    ] == [(0, 0)] * 3


def test_opd_needs_no_golds_and_draws_the_student_to_its_teacher(options, tmp_path):
    teacher = tiny.save(tmp_path / "teacher", seed=1)
    options |= {"data": [{"prompt": "Q"}], "verifier": None, "privileged": None, "steps": 60, "group_size": 8}
    options |= {"max_new_tokens": 1, "lr": 3e-3}
    kl = [row["kl/student_to_teacher"] for row in offleash.train("opd", **options, teacher=teacher).metrics]
    assert sum(kl[-10:]) < 0.4 * sum(kl[:10])
    with pytest.raises(OffleashError, match="began with another teacher"):
        offleash.train("opd", **options, teacher=options["model"])


def test_a_teacher_with_another_vocabulary_is_refused(options, tmp_path, monkeypatch):
    """It is of the same size, and only two ids have changed places."""
    file = tiny.save(tmp_path / "teacher") / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    words = tokenizer["model"]["vocab"]
    words["a"], words["b"] = words["b"], words["a"]
    file.write_text(json.dumps(tokenizer))
    monkeypatch.delattr(Learner, "__init__")
    with pytest.raises(OffleashError, match=r"another vocabulary .*\(2 tokens differ\)"):
        offleash.train("opd", **options, teacher=file.parent)


def test_the_papers_config_reads_maths_layout(options):
    problem = {"problem": "What is 1+1?", "solution": "One more than 1 is $\\boxed{2}$."}
    given = {
        "model": options["model"],
        "data": [problem],
        "no_eval": True,
        "max_new_tokens": 9,
        "dry_run": True,
    }
    result = offleash.train(
        "jolt-plus", config=Path(__file__).parents[2] / "configs/jolt-paper.toml", **given
    )
    assert (
        result.stages == {"jolt-plus": 150}
        and "\\boxed{}" in result.prompt
        and "One more" not in result.prompt
    )
    assert problem["solution"] in result.teacher_prompt


@pytest.mark.parametrize(
    ("recipe", "changes", "message"),
    [
        ("opd", {}, "Name it with --teacher"),
        ("opd", {"teacher": "/no/model"}, "Check --teacher"),
        ("jolt", {"teacher": "m"}, "--teacher is for opd, not jolt"),
        ("grpo", {}, "--privileged is for opd, opsd, sdpo, jolt, .*, not grpo"),
        ("opsd", {"teacher_kl": 0}, "--teacher-kl is for jolt"),
        ("opsd", {"reward": tiny.has_digit, "sign_from_reward": False}, "uses no reward"),
        ("opsd", {"cosine_every": 1, "group_size": 1, "sign_from_reward": False}, "needs rewards to compare"),
        ("jolt", {"privileged": "answers"}, "cannot be 'answers'"),
        ("jolt", {"privileged": "{hnit}"}, "No problem has anything.*prompt, answer, Secret Hint"),
        ("jolt", {"privileged": "verifier", "verifier": "math"}, "No problem has anything"),
        ("jolt", {"max_new_tokens": 2030}, "too few to teach"),
    ],
)
def test_mistakes_are_named(options, recipe, changes, message):
    with pytest.raises(OffleashError, match=message):
        offleash.train(recipe, **options | changes)
