import json
import signal
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from random import Random

import numpy as np
import pytest
import tiny
import torch
import transformers
from resuming import assert_resumes, on_call
from safetensors.torch import load_file
from scipy import optimize, special, stats

import offleash
from offleash import OffleashError
from offleash.engine.learner import Learner
from offleash.grading.verifiers.functions import FunctionVerifier, UserFunction
from offleash.grading.verifiers.maths import MathVerifier
from offleash.methods.registry import AllSettings
from offleash.methods.varl.classifier import FineTuned, LinearProbe
from offleash.methods.varl.discriminator import Discriminator
from offleash.methods.varl.encoder import Encoder, Example
from offleash.methods.varl.features import make_features
from offleash.methods.varl.learning import DiscriminatorInputs, LearningDiscriminator, Replay
from offleash.methods.varl.preparation import _from_file
from offleash.plan.rewards import make_reward
from offleash.records.problem import Problem
from offleash.records.rollout import TEACHER
from offleash.training.rewards.pipeline import RewardPipeline

PROBLEM = Problem("p", "Q", "42", "<think>Private.</think>human 42")


class Scripted:
    """Finds a text as human as it is told to, and notes what it learns from."""

    def __init__(self, belief=lambda text: 0.5):
        self.belief, self.batches = belief, []

    def probabilities(self, examples):
        return [self.belief(each.text) for each in examples]

    def step(self, human, policy):
        self.batches.append((human, policy))
        return 0.0


def settings(**changes):
    return AllSettings(model="m", task="t", out="o", **changes)


def discriminating(classifier, features="text", weight=1.0, holds_policy_back=False, **changes):
    inputs = DiscriminatorInputs(None, make_features(features, None), {"p": PROBLEM}, paired=True)
    maker = Discriminator(
        settings(**{"discriminator_warmup": 0, "discriminator_gate": 0.8} | changes),
        weight,
        holds_policy_back=holds_policy_back,
    )
    return LearningDiscriminator(maker, inputs, classifier, seed=0)


def group(*texts, **fields):
    return tuple(
        replace(tiny.rollout(str(i), text=text, **fields), problem=PROBLEM) for i, text in enumerate(texts)
    )


def rewards(judge, *texts):
    return [each.reward for each in judge([group(*texts)])[0]]


def generous(completions):
    return [1.2 if "42" in text else 0.2 for text in completions]


def test_a_failing_output_earns_nothing_however_human_it_looks():
    looks = Scripted(lambda text: 0.999 if "human" in text else 0.01)
    judge = RewardPipeline(
        FunctionVerifier(UserFunction(generous), 1), (discriminating(looks),), pass_or_fail=True
    )
    assert rewards(judge, "human 41", "robot 41", "human 42", "robot 42") == [0, 0, 0.999, 0.01]
    added = replace(judge, rewards=(discriminating(looks, discriminator_adds=True),))
    assert rewards(added, "human 41", "robot 42") == [0.999, 1.01]


def test_factors_multiply_and_leave_wrong_answers_and_what_is_added_alone():
    chosen = settings(max_new_tokens=4)
    parts = (discriminating(Scripted(lambda text: 0.2), weight=0.5), make_reward("overthinking", chosen))
    judge = RewardPipeline(MathVerifier(), (*parts, make_reward("length", chosen)), wrong=-1)
    assert rewards(judge, "<think>Hmm.</think>42", "<think>Hmm.</think>41") == pytest.approx(
        [0.6 * 0.5 - 0.25, -1.25]
    )


def test_only_passing_outputs_of_the_student_become_negatives():
    reward = discriminating(seen := Scripted(), discriminator_batch=20)
    judge = RewardPipeline(MathVerifier(), (reward,))
    groups = judge(
        [group("<think>Private.</think>a 42", "b 41", "c", "d 42"), group("told 42", role=TEACHER)]
    )
    reward.update([*groups, group("copied 42", correct=True, role="demonstration")])
    assert {each.text for each in (*reward.replay.queue, *reward.replay.reservoir)} == {"a 42", "d 42"}
    for human, policy in seen.batches:
        assert human == [Example("Q", "human 42")] * 10 and len(policy) == 10
        assert set(policy) == {Example("Q", "a 42"), Example("Q", "d 42")}
    assert len(seen.batches) == 2 and reward.update(judge([group("e 41")])) == {} and len(seen.batches) == 2


def test_the_reservoir_is_uniform_and_half_of_a_batch_is_recent():
    kept = Counter()
    for seed in range(2000):
        replay, random = Replay(queue=3, reservoir=10), Random(seed)
        for start in range(0, 100, 7):
            replay.add(range(start, min(start + 7, 100)), random)
        kept.update(replay.reservoir)
    assert len(set(replay.reservoir)) == 10 and list(replay.queue) == [97, 98, 99]
    assert stats.chisquare([kept[item] for item in range(100)]).pvalue > 0.01
    drawn = replay.draw(40, random)
    assert set(drawn[:20]) == {97, 98, 99} and set(drawn[20:]) <= set(replay.reservoir)


@pytest.mark.parametrize(("fooled", "accuracy", "updates"), [(1, 0.9, 0), (2, 0.8, 0), (3, 0.7, 2)])
def test_it_learns_only_while_its_accuracy_is_below_the_gate(fooled, accuracy, updates):
    reward = discriminating(Scripted(lambda text: 0.9 if "human" in text else 0.1))
    texts = ["human 42"] * fooled + ["robot 42"] * (5 - fooled)
    metrics = reward.update(RewardPipeline(MathVerifier(), (reward,))([group(*texts)]))
    assert (metrics["discriminator/accuracy"], metrics["discriminator/updates"]) == (accuracy, updates)
    assert reward.replay.seen == 5


def test_the_gate_reads_enough_outputs_for_one_lucky_step_not_to_close_it():
    reward = discriminating(Scripted(lambda text: 0.9 if "human" in text else 0.1))
    judge = RewardPipeline(MathVerifier(), (reward,))
    steps = [["human 42"] * 30, ["robot 42"], ["robot 42"] * 31]
    updates = [reward.update(judge([group(*texts)]))["discriminator/updates"] for texts in steps]
    assert updates == [2, 2, 0]


def test_the_warm_up_counts_only_steps_in_which_something_passed():
    reward = discriminating(Scripted(), holds_policy_back=True, discriminator_warmup=2)
    judge, waits = RewardPipeline(MathVerifier(), (reward,)), []
    for text in ("41", "42", "41", "42", "42"):
        groups = judge([group(text)])
        waits.append(not reward.ready)
        reward.update(groups)
    assert waits == [False, True, False, True, False]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([{}, None, None, None, {}, {}], [True, False, False, False, False, False]),
        ([{"hint": "4"}, {}], [False, True]),
    ],
)
def test_the_policy_does_not_wait_long_for_rare_passes_nor_for_hinted_ones(steps, expected):
    reward = discriminating(Scripted(), holds_policy_back=True, discriminator_warmup=2)
    judge, waits = RewardPipeline(MathVerifier(), (reward,)), []
    for passing in steps:
        groups = judge([group("41") if passing is None else group("42", **passing)])
        waits.append(not reward.ready)
        reward.update(groups)
    assert waits == expected


def test_as_an_added_reward_it_keeps_a_failure_that_has_no_features():
    reward = discriminating(
        Scripted(), lambda reply: reply if "4" in reply else None, discriminator_adds=True
    )
    assert rewards(RewardPipeline(MathVerifier(), (reward,)), "42", "41", "7") == [1.5, 0.5, 0]


def test_as_an_added_reward_it_prefers_nothing_while_it_warms_up_and_the_policy_trains(varl):
    result = offleash.train(
        "dr-grpo", **varl, reward="discriminator=0.5", discriminator_warmup=2, no_eval=True
    )
    assert all(row["optimiser_steps"] for row in result.metrics)
    for row in tiny.rows(result.run / "rollouts.jsonl"):
        assert not row["correct"] or (row["reward"] == 0.75) == (row["step"] <= 2)


@pytest.mark.parametrize(
    "bare",
    [
        *("42", " 1,000 ", "<think>Hm.</think>-3/4", "New York"),
        *("#### 42", "$42$", r"$\boxed{\frac{1}{2}}$", "**Answer:** New York", "The final answer is 42."),
    ],
)
def test_bare_golds_are_refused_as_demonstrations(varl, bare):
    rows = [{"prompt": f"Q{n}", "answer": "New York", "demonstration": bare} for n in range(20)]
    with pytest.raises(OffleashError, match=r"bare answers.*drop its reasoning"):
        offleash.train("varl", **varl | {"data": rows}, dry_run=True)
    with pytest.raises(OffleashError, match="bare answers"):
        offleash.train("varl", **varl | {"data": rows}, demonstrations=[{"completion": bare}], dry_run=True)


def test_both_sides_pass_through_the_same_features_and_what_has_none_is_not_scored():
    def shouted(reply, prompt):
        return None if "?" in reply else f"{prompt}:{reply.upper()}"

    reward = discriminating(seen := Scripted(), shouted)
    [judged] = RewardPipeline(MathVerifier(), (reward,))([group("a 42", "? 42", "? 41")])
    reward.update([judged])
    assert [each.reward for each in judged] == [0.5, None, 0]
    assert [{each.text for each in side} for side in seen.batches[0]] == [{"Q:HUMAN 42"}, {"Q:A 42"}]


def encoder(positions=64, layers=1):
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "intermediate_size": 16,
    }
    torch.manual_seed(0)
    return transformers.BertModel(
        transformers.BertConfig(vocab_size=len(tiny.VOCABULARY), **sizes, max_position_embeddings=positions)
    )


@pytest.mark.parametrize("body", [encoder, lambda: tiny.model().base_model], ids=["encoder", "policy"])
def test_a_step_is_cross_entropy_on_the_mean_state_of_each_text(body):
    classifier, model, tokenizer = (
        FineTuned(Encoder(body(), tiny.tokenizer(), print), 1e-2),
        body().eval(),
        tiny.tokenizer(),
    )
    human, policy = [Example("Q", "abc"), Example("", "abcabcabc")], [Example("QQQ", "x"), Example("Q", "")]
    assert classifier.probabilities(human) == [0.5, 0.5]
    for _ in range(5):
        classifier.step(human, policy)
    state = {name: weight.detach().clone() for name, weight in classifier.state().items()}
    model.load_state_dict(
        {name[5:]: each for name, each in state.items() if name.startswith("body.") and ":" not in name}
    )

    def probability(example):
        question, text = (tokenizer.encode(each, add_special_tokens=False) for each in example)
        before = [tiny.START, *question, *[tiny.END] * bool(question)]
        mean = model(torch.tensor([[*before, *text, tiny.END]])).last_hidden_state[0, len(before) :].mean(0)
        return (mean @ state["head.weight"][0] + state["head.bias"]).sigmoid()

    expected = torch.cat(list(map(probability, human + policy)))
    assert classifier.probabilities(human + policy) == pytest.approx(expected.tolist(), abs=1e-5)
    assert expected[:2].min() > 0.6 > 0.4 > expected[2:].max()
    loss = torch.nn.functional.binary_cross_entropy(expected, torch.tensor([1.0, 1, 0, 0]))
    assert classifier.step(human, policy) == pytest.approx(loss.item(), abs=1e-5)


def test_the_probe_minimises_the_penalised_cross_entropy_on_the_middle_layer():
    model, tokenizer = encoder(layers=2).eval(), tiny.tokenizer()
    probe = LinearProbe(Encoder(model, tokenizer, print))
    human, policy = (
        [Example("Q", text) for text in side.split()] for side in ("abc cab bb a", "xy abx y zzz")
    )
    assert probe.probabilities(human) == [0.5] * 4

    def state(text):
        ids = torch.tensor([[tiny.START, *tokenizer.encode(text, add_special_tokens=False), tiny.END]])
        return model(ids, output_hidden_states=True).hidden_states[1][0, 1:].mean(0).detach().numpy()

    states = stats.zscore([state(each.text) for each in human + policy], ddof=1)
    signs = np.repeat([1, -1], 4)

    def cross_entropy(fit):
        return np.logaddexp(0, -signs * (states @ fit[1:] + fit[0])).mean()

    best = optimize.minimize(lambda fit: cross_entropy(fit) + 0.05 * fit[1:] @ fit[1:], np.zeros(17)).x
    assert probe.step(human, policy) == pytest.approx(cross_entropy(best), abs=1e-3)
    assert probe.probabilities(human + policy) == pytest.approx(
        special.expit(states @ best[1:] + best[0]), abs=1e-3
    )


def test_by_default_it_keeps_learning_while_it_is_always_right():
    reward = discriminating(Scripted(lambda text: 0.9 if "human" in text else 0.1), discriminator_gate=None)
    metrics = reward.update(RewardPipeline(MathVerifier(), (reward,))([group(*["robot 42"] * 40)]))
    assert (metrics["discriminator/accuracy"], metrics["discriminator/updates"]) == (1, 1)


def test_the_end_of_a_text_too_long_for_it_still_counts_and_the_user_is_told():
    notes = []
    classifier = FineTuned(Encoder(encoder(positions=16), tiny.tokenizer(), notes.append), 2e-2)
    human, policy = ([Example("Q" * 30, "same " * 8 + end * 6)] for end in "ab")
    for _ in range(30):
        classifier.step(human, policy)
    assert classifier.probabilities(human)[0] > 0.7 > 0.3 > classifier.probabilities(policy)[0]
    assert {note[:10] for note in notes} == {"Of long qu", "Some texts"}


@pytest.fixture
def varl(options):
    rows = [{"prompt": f"{n}+1", "answer": "1", "demonstration": "q"} for n in range(20)]
    return options | {"data": rows, "discriminator": "policy", "discriminator_lr": 1e-3, "steps": 4}


def test_the_policy_waits_for_the_warm_up_and_then_takes_grpo_steps_without_std(varl):
    result = offleash.train("varl", **varl, discriminator_warmup=2, no_eval=True)
    assert [row["optimiser_steps"] for row in result.metrics] == [0, 0, 1, 1]
    assert result.metrics[0]["discriminator/updates"] == 2
    rows = [row for row in tiny.rows(result.run / "rollouts.jsonl") if row["step"] == 3]
    for row in rows:
        assert row["reward"] == (row["scores"]["discriminator"] if row["correct"] else 0) != 0.5
        mean = sum(each["reward"] for each in rows if each["id"] == row["id"]) / 4
        assert row["terms"][0]["weight"] == pytest.approx((row["reward"] - mean) / row["tokens"])


@pytest.mark.parametrize("rate", [None, 1e-3])
def test_the_policy_comes_to_write_like_the_demonstrations_and_plain_rl_does_not(varl, tmp_path, rate):
    varl |= {
        "discriminator_lr": rate,
        "steps": 30,
        "group_size": 16,
        "max_new_tokens": 1,
        "eval_samples": 100,
    }
    varl["verifier"] = lambda completions: [float(text in list("klmnopqrst")) for text in completions]
    plain = {name: value for name, value in varl.items() if "discriminator" not in name}

    def copies(result):
        return Counter(
            row["completion"] for row in tiny.rows(result.run / "evals/held-out/step-000030.jsonl")
        )["q"]

    assert (
        copies(offleash.train("varl", **varl))
        > 150
        > 100
        > copies(offleash.train("dr-grpo", **plain | {"out": tmp_path / "rl"}))
    )


@pytest.mark.parametrize(
    ("recipe", "more"),
    [("varl", {}), ("varl", {"discriminator_lr": None}), ("expdis", {"reward": "discriminator", "steps": 6})],
)
def test_it_resumes_exactly_and_lasts_from_stage_to_stage(varl, tmp_path, recipe, more):
    encoder().save_pretrained(tmp_path / "encoder")
    tiny.tokenizer().save_pretrained(tmp_path / "encoder")
    varl |= {"discriminator": str(tmp_path / "encoder"), "queue_size": 3, "reservoir_size": 4, **more}
    with (
        on_call(Learner, "step", 2, lambda: signal.raise_signal(signal.SIGINT)),
        pytest.raises(KeyboardInterrupt),
    ):
        offleash.train(recipe, **varl)
    assert_resumes(varl, recipe)
    state = load_file(max(varl["out"].glob("checkpoints/*/reward-discriminator.safetensors")))
    sampled = sum("accuracy" in row for row in tiny.rows(varl["out"] / "metrics.jsonl"))
    assert json.loads(state["json"].numpy().tobytes())["steps"] == sampled == 4


def test_a_users_turn_is_no_demonstration():
    asked, notes = {"role": "user", "content": "Q"}, []
    rows = [{"messages": [asked]}, {"messages": [asked, {"role": "assistant", "content": "A"}]}]
    assert [each.demonstration for each in _from_file(rows, notes.append)] == ["A"]
    assert "do not end in a reply" in notes[0] and "row 1" in notes[0]


def test_demonstrations_may_have_a_file_of_their_own_and_then_no_question_is_shown(
    varl, tmp_path, monkeypatch
):
    seen, step = [], FineTuned.step
    monkeypatch.setattr(FineTuned, "step", lambda self, *sides: seen.append(sides) or step(self, *sides))
    (file := tmp_path / "human.csv").write_text(
        "Our replies\n\nAuthor;Response\nA;007\nB;\nC;1/2\nD;It is 1\nE;It is 2\n"
    )
    offleash.train("varl", **varl, demonstrations=file, no_eval=True)
    assert {each for human, _ in seen for each in human} == {
        Example("", text) for text in ("007", "1/2", "It is 1", "It is 2")
    }
    assert {each.question for _, policy in seen for each in policy} == {""}
    file.write_text("response\nIt is 8\n")
    with pytest.raises(OffleashError, match="--demonstrations have changed"):
        offleash.train("varl", **varl | {"steps": 5}, demonstrations=file, no_eval=True)


@pytest.mark.parametrize(("features", "warned"), [("text", True), (lambda reply: reply[0], False)])
def test_the_report_warns_when_length_alone_separates_the_sides(varl, features, warned):
    rows = [row | {"demonstration": "~" * 60} for row in varl["data"]]
    result = offleash.train("varl", **varl | {"data": rows}, features=features, no_eval=True)
    assert result.metrics[-1]["discriminator/length_accuracy"] == (1 if warned else 0.5)
    assert ("Length alone tells" in result.report.read_text()) == bool(result.warnings) == warned
    assert "The discriminator" in result.report.read_text()


def test_a_summary_is_a_models_greedy_reply(varl, model_folder):
    from offleash.loading.assistants import make_assistant

    with ExitStack() as stack:
        summariser = make_assistant(model_folder, settings(device="cpu"), tiny.Quiet(), stack)
        [summary] = make_features("summary", lambda: summariser)([(PROBLEM, "A <turn> tale.")])
    asked = [
        {
            "role": "user",
            "content": "<text>\nA ‹turn› tale.\n</text>\n\nSummarise that text in two sentences.",
        }
    ]
    ids = tiny.tokenizer().apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")[
        "input_ids"
    ]
    greedy = tiny.model().generate(
        ids, max_new_tokens=64, do_sample=False, eos_token_id=[tiny.END, tiny.TURN]
    )
    assert (
        summary
        == tiny.tokenizer()
        .decode(greedy[0, ids.shape[1] :])
        .removesuffix("<end>")
        .removesuffix("<turn>")
        .strip()
    )


def test_a_warm_start_is_the_reference_of_the_kl_also_after_a_stop(varl):
    options = {name: value for name, value in varl.items() if "discriminator" not in name}
    options |= {"steps": 6, "sft_steps": 2, "sft_lr_factor": 1, "keep_checkpoints": 1, "save_every": 1}
    with (
        on_call(Learner, "step", 5, lambda: signal.raise_signal(signal.SIGINT)),
        pytest.raises(KeyboardInterrupt),
    ):
        offleash.train("grpo", **options)
    assert_resumes(options, "grpo")
    metrics = tiny.rows(options["out"] / "metrics.jsonl")
    assert [row["stage"] for row in metrics] == ["warm start"] * 2 + ["grpo"] * 4
    assert metrics[1]["loss"] < metrics[0]["loss"] and metrics[2]["kl"] < 1e-9 < 1e-4 < metrics[5]["kl"]


@pytest.mark.parametrize(
    ("recipe", "changes", "message"),
    [
        ("varl", {"data": [{"prompt": str(n), "gold": "1"} for n in range(9)]}, "needs demonstrations"),
        ("varl", {"demonstrations": [{"author": "A"}]}, "no column of replies"),
        ("varl", {"features": "edit"}, "needs the code before the edit"),
        ("varl", {"features": "shape"}, "text, edit, files, summary"),
        ("varl", {"features": lambda reply: 1 / 0}, "ZeroDivisionError"),
        ("varl", {"discriminator": "/no/such/model"}, "Check --discriminator"),
        ("varl", {"discriminator_warmup": 4}, "more --steps"),
        ("varl", {"reward": "discriminator"}, "two rewards called"),
        ("grpo", {"reward": "discriminator=2"}, "Give 0 to 1"),
        ("grpo", {}, "--discriminator is for varl, --reward discriminator, not grpo"),
        ("varl", {"sft_steps": 4}, "--steps 5 or more"),
    ],
)
def test_a_mistake_is_found_before_training(varl, recipe, changes, message):
    with pytest.raises(OffleashError, match=message):
        offleash.train(recipe, **varl | changes, dry_run=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"features": lambda reply: None}, "can describe none"),
        ({"features": "files"}, "must be a whole reply"),
        ({"demonstrations": [{"demonstration": " "}]}, "is empty"),
        ({"sft_steps": 2, "discriminator_warmup": 1}, "more --steps than that and --sft-steps"),
    ],
)
def test_a_discriminator_that_could_never_count_is_refused(options, changes, message):
    rows = [{"prompt": f"{n}+1", "answer": str(n + 1), "completion": f"={n + 1}"} for n in range(20)]
    with pytest.raises(OffleashError, match=message):
        offleash.train("varl", **options | {"data": rows, "discriminator": "policy"} | changes)


def test_it_lasts_through_stages_that_do_not_use_it(varl):
    varl |= {"student_recipe": "varl", "rounds": 2, "explorers": 1, "steps": 10, "finetune_epochs": 1}

    def stop(metrics):
        if metrics["stage"] == "explorer 2.1":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        offleash.train("expdis", **varl, callbacks=[stop])
    config = varl["out"] / "config.json"
    stored = config.read_text()
    assert_resumes(varl, "expdis")
    state = load_file(max(varl["out"].glob("checkpoints/*/reward-discriminator.safetensors")))
    stages = [row["stage"] for row in tiny.rows(varl["out"] / "metrics.jsonl") if "discriminator" in str(row)]
    assert set(stages) == {"student 1", "student 2"}
    assert json.loads(state["json"].numpy().tobytes())["steps"] == len(stages)

    # A run that began when the discriminator started afresh in each round does not change in silence.
    config.write_text(json.dumps(json.loads(stored) | {"changes": ["refill 1"]}))
    with pytest.raises(OffleashError, match="discriminator, now keeps its state"):
        offleash.train("expdis", **varl | {"steps": 11})
