import signal
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random

import pytest
import tiny
import torch
from resuming import assert_resumes, checkpoint_steps, on_call
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import offleash
from offleash import OffleashError
from offleash.engine.learner import Learner
from offleash.engine.models import find_model
from offleash.engine.prompts import Prompter
from offleash.grading.verifiers.maths import MathVerifier
from offleash.lab import models
from offleash.lab.worlds import WORLDS
from offleash.lab.worlds.base import Pretraining
from offleash.methods.registry import AllSettings
from offleash.methods.swift.flags import Flags, with_flags, without_flagged
from offleash.methods.swift.penalty import Overthinking
from offleash.overthinking_audit.markers import PUBLISHED, Markers, read_markers
from offleash.overthinking_audit.patterns import BUILT_IN, flagged
from offleash.overthinking_audit.spans import merged
from offleash.overthinking_audit.trace import ReasoningTrace
from offleash.plan.rewards import make_reward
from offleash.records.files import append_rows
from offleash.records.rollout import Turn, Verdict
from offleash.records.run import RunFolder
from offleash.settings import PromptSettings
from offleash.training.rewards.pipeline import RewardPipeline
from offleash.training.selection import CheckpointSelector, MostConcise

WORK, CHECK = "<think>6 * 7 = 42. ", "Wait, 7 * 6 = 42. "


def habit(random):
    """lab:checks's habit without its sums, which a model learns in seconds."""
    while True:
        passes = ["3 4 answer: 7 ."]
        while len(passes) < 6 and random.random() < 0.75:
            passes.append(f"{random.choice(['wait', 'hmm', 'alternatively'])} 3 4 answer: 7 .")
        question = next(WORLDS["lab:checks"].corpus(random))[0]
        yield question, f"<think> {' '.join(passes)} </think> 7"


@pytest.fixture(scope="module")
def checking_model(tmp_path_factory):
    brief = replace(WORLDS["lab:checks"], corpus=habit, pretraining=Pretraining(2, 32, 120, 24, 1e-2))
    with pytest.MonkeyPatch.context() as patch:
        cache = partial(models.cached_assets_path, assets_dir=tmp_path_factory.mktemp("assets"))
        patch.setattr(models, "cached_assets_path", cache)
        return models.cached_model(brief, print, lambda *_: None)


def finished(completions):
    return [float("</think>" in text) for text in completions]


@pytest.fixture
def lab(checking_model, tmp_path):
    return {
        "model": checking_model,
        "task": "lab:checks",
        "task_size": 200,
        "verifier": finished,
        "out": tmp_path / "run",
        "device": "cpu",
        "steps": 6,
        "sampling_share": 0.5,
        "max_new_tokens": 64,
        "lr": 1e-3,
        "eval_limit": 16,
    }


def logged(run, stage):
    return [row for row in tiny.rows(run / "rollouts.jsonl") if row["stage"] == stage]


def test_the_world_has_needless_checks_and_needed_ones_and_the_detectors_tell_which():
    world, kinds = WORLDS["lab:checks"], set()
    golds = {}
    for question, reply in (next(corpus) for corpus in [world.corpus(Random(0))] for _ in range(1500)):
        value, *moves = question.split()
        for move in moves:
            value = eval(f"({value} {move}) % 20")
        golds[question], trace = str(value), ReasoningTrace(reply, question=question)
        passes = trace.reasoning.split(" .")[:-1]
        if trace.answer == golds[question]:
            starts = {start for start, _ in flagged(trace, {"hedging": BUILT_IN["hedging"]})}
            for index in range(1, len(passes)):
                needless = passes[index - 1].split()[-1] == golds[question]
                kinds.add(needless)
                assert (len(" .".join(passes[:index])) + 3 in starts) == needless, reply
    assert kinds == {True, False}


def test_swift_mines_the_habit_trains_it_out_and_says_what_that_did(lab, cli):
    lab["prompts_per_step"] = 16  # With fewer traces, some seeds mine only one of the three markers.
    result = offleash.train("swift", **lab | {"steps": 8, "sampling_share": 0.67, "finetune_lr_factor": 2})
    assert [row["stage"] for row in result.metrics] == [
        *["sampling"] * 4,
        *["fine-tuning"] * 2,
        *["recovery"] * 2,
    ]
    assert [bool(row["optimiser_steps"]) for row in result.metrics[:6]] == [False] * 4 + [True] * 2
    mined = [
        line.split()[0]
        for line in (result.run / "markers.txt").read_text().splitlines()
        if line[:1].isalpha()
    ]
    assert mined and set(mined) <= {"wait", "hmm", "alternatively"}
    before, tuned, after = result.evaluations["held-out"].values()
    assert max(tuned.median_tokens, after.median_tokens) < 0.6 * before.median_tokens
    assert (
        f"{1 - after.median_tokens / before.median_tokens:.0%} shorter at the median"
        in result.concision.headline
    )
    assert result.concision.headline in " ".join(cli("report", result.run)[1].split())
    assert result.concision.headline in result.report.read_text() and before.seconds_per_answer > 0


def test_fine_tuning_imitates_correct_traces_outside_the_flagged_spans(lab):
    run = offleash.train("swift", **lab, markers=["wait", "HMM", "alternatively"], no_eval=True).run
    assert not (run / "markers.txt").exists()
    originals, rows = {row["key"]: row for row in logged(run, "sampling")}, logged(run, "fine-tuning")
    assert {row["copy_of"] for row in rows} == {
        key for key, row in originals.items() if row["correct"] and not row["truncated"]
    }
    for row in rows:
        [term], trace = row["terms"], ReasoningTrace(row["completion"], question=row["prompt"])
        spans = [(trace.bounds[0] + start, trace.bounds[0] + end) for start, end in flagged(trace, BUILT_IN)]
        words = [
            (row["completion"][:start].count(" "), row["completion"][:end].rstrip().count(" "))
            for start, end in spans
        ]
        assert term["weight"] == [not any(a <= at <= b for a, b in words) for at in range(row["tokens"])]
        assert term["places"] == sorted({first for first, _ in words}) and len(term["markers"]) == 3
    assert any(row["terms"][0]["places"] for row in rows)


def test_fine_tuning_also_imitates_each_trace_with_its_needless_checks_cut_out(lab):
    run = offleash.train("swift", **lab, finetune_epochs=1, no_eval=True).run
    originals = {row["key"]: row["completion"] for row in logged(run, "sampling")}
    cut = [row for row in logged(run, "fine-tuning") if row["completion"] != originals[row["copy_of"]]]
    assert "<think> 3 4 answer: 7 . </think> 7" in {row["completion"] for row in cut}
    for row in cut:
        words = iter(originals[row["copy_of"]].split())
        assert all(word in words for word in row["completion"].split()) and "</think>" in row["completion"]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (f"{WORK}{CHECK}{CHECK}So it is 42.</think>42", f"{WORK}So it is 42.</think>42"),
        (f"{WORK}So it is 42.</think>42", None),
        ("<think>6 * 7 = 41. Wait, 6 * 7 = 42.</think>42", None),
        ("6 * 7 = 40 + 2. Hmm, maybe the answer is 42.", None),
    ],
)
def test_a_cut_drops_whole_sentences_and_never_a_correction_or_the_answer(reply, expected, model_folder):
    prompter = Prompter(find_model(model_folder), PromptSettings())
    ids = (*tiny.tokenizer().encode(reply, add_special_tokens=False), tiny.END)
    cut = without_flagged(tiny.rollout(ids=ids, text=reply, correct=True), prompter, BUILT_IN, PUBLISHED)
    assert (cut and cut.text) == expected and (cut is None or cut.ids[-1] == tiny.END)


@pytest.mark.parametrize(
    ("reasoning", "kept"),
    [
        ("Maybe it factors: (x-2)(x-3), so the roots are 2 and 3. Their sum is 2 + 3 = 5.", None),
        ("Hmm, a box has 1 + 1 = 2 pens. With three more that is 2 + 3 = 5.", None),
        ("We add. Hmm. So 2 + 3 = 5.", "We add. So 2 + 3 = 5."),
        (
            "So 2 + 3 = 5, but let me double-check. 3 + 2 = 5. Yes.",
            "So 2 + 3 = 5, but let me double-check. Yes.",
        ),
    ],
)
def test_a_cut_keeps_the_steps_that_lead_to_the_answer(reasoning, kept, model_folder):
    prompter, reply = Prompter(find_model(model_folder), PromptSettings()), f"<think>{reasoning}</think>5"
    ids = (*tiny.tokenizer().encode(reply, add_special_tokens=False), tiny.END)
    cut = without_flagged(tiny.rollout(ids=ids, text=reply, correct=True), prompter, BUILT_IN, PUBLISHED)
    assert (cut and cut.text) == (kept and f"<think>{kept}</think>5")


def episode(*replies):
    def turn(text, *end, **more):
        return Turn((*tiny.tokenizer().encode(text, add_special_tokens=False), *end), **more)

    seen = {"role": "tool", "content": "Hmm, 42"}
    turns = [
        each for text in replies for each in (turn(text, tiny.END), turn(seen["content"], by_policy=False))
    ]
    history = [each for text in replies[:-1] for each in ({"role": "assistant", "content": text}, seen)]
    return replace(
        tiny.rollout(text=replies[-1], correct=True), turns=tuple(turns[:-1]), history=tuple(history)
    )


CALL, LAST = (
    "<think>I multiply. Hmm. Let me check 7 by the tool.</think>6 * 7",
    f"{WORK}So it is 42.</think>42",
)


def test_an_episodes_earlier_replies_are_flagged_and_penalised_but_not_its_observations(model_folder):
    prompter = Prompter(find_model(model_folder), PromptSettings())
    rollout = episode(CALL, CALL, f"{WORK}{CHECK}So it is 42.</think>42")
    [[noted]] = with_flags([(rollout,)], prompter, BUILT_IN, PUBLISHED)
    spans = merged(noted.note(Flags).spans)
    assert [prompter.decode(rollout.own_ids[slice(*span)]) for span in spans] == ["Hmm", "Hmm", CHECK]
    assert prompter.decode(rollout.own_ids[: noted.note(Flags).arrival]).endswith("<think>6 * 7 = 42")

    penalty = Overthinking(BUILT_IN, PUBLISHED, half=2, weight=1)
    assert penalty.score([(episode(LAST), episode(CALL, LAST), episode(CALL, CALL, LAST))]) == [
        0,
        -1 / 3,
        -1 / 2,
    ]


def test_a_cut_in_an_episode_changes_only_reasoning(model_folder):
    prompter, bare = Prompter(find_model(model_folder), PromptSettings()), "Hmm. 6 * 7"
    cut = without_flagged(episode(CALL, bare, LAST), prompter, BUILT_IN, PUBLISHED)
    assert cut == episode(CALL.replace("Hmm. ", ""), bare, LAST)
    assert without_flagged(episode(bare, LAST), prompter, BUILT_IN, PUBLISHED) is None


def test_recovery_also_penalises_a_synonym_of_the_mined_markers_unless_it_is_protected():
    markers = Markers(["nope"]).with_published(but=["maybe"])
    assert [word for word, _ in markers.find("Nope. Hmm, maybe, or not.")] == ["nope", "hmm"]


def test_recovery_penalises_the_mined_markers_also_after_a_stop(lab, monkeypatch):
    used, score = [], Overthinking.score
    monkeypatch.setattr(
        Overthinking, "score", lambda self, groups: used.append(self.markers) or score(self, groups)
    )
    lab |= {"steps": 8, "sampling_share": 0.67, "no_eval": True}
    run = offleash.train("swift", **lab).run
    offleash.train("swift", **lab | {"steps": 9})
    mined = read_markers(run / "markers.txt")
    assert len(used) == 3 and all(each.words == used[0].words for each in used)
    assert used[0].words[: len(mined.words)] == mined.words and "perhaps" in used[0].words


def test_recovery_is_gspo_without_std_on_the_scaled_reward(lab):
    rows = logged(offleash.train("swift", **lab, finetune_lr_factor=0, no_eval=True).run, "recovery")[:8]
    mean = sum(row["reward"] for row in rows) / 8
    for row in rows:
        assert row["reward"] == pytest.approx(row["correct"] + 0.5 * row["scores"]["overthinking"])
        [term] = row["terms"]
        assert (term["loss"], term["size"]) == ("SequenceClipped", 1)
        assert term["weight"] == pytest.approx((row["reward"] - mean) / row["tokens"])
    assert len({row["reward"] for row in rows}) > 2


def test_distillation_heeds_the_starting_model_only_until_the_right_answer(lab):
    run = offleash.train("swift", **lab, recovery="opd", finetune_lr_factor=0.3, no_eval=True).run
    start = AutoModelForCausalLM.from_pretrained(lab["model"])
    cut_short = 0
    for row in logged(run, "recovery")[:32]:
        [turn], trace = row["turns"], ReasoningTrace(row["completion"], question=row["prompt"])
        deltas = tiny.ordinary_logprobs(start, row["prompt_ids"], turn["ids"]) - torch.tensor(
            turn["logprobs"]
        )
        weights = torch.tensor(row["terms"][0]["weight"])
        torch.testing.assert_close(weights[weights != 0], deltas.detach()[weights != 0], atol=1e-4, rtol=0)
        if row["correct"] and trace.arrival:
            heeded = row["completion"][: trace.bounds[0] + trace.arrival].count(" ") + 1
            assert weights[heeded - 1] and not weights[heeded:].any()
            assert row["terms"][0]["loss"] == "Unlikelihood"
            cut_short += 1
    assert cut_short


@pytest.mark.parametrize(("update", "recovery"), [(3, "gspo"), (20, "opd")])
def test_a_stopped_run_resumes_to_the_same_weights(lab, update, recovery):
    options = lab | {"recovery": recovery, "finetune_limit": 64, "eval_limit": 2, "max_accuracy_loss": 100}
    with (
        on_call(Learner, "step", update, lambda: signal.raise_signal(signal.SIGINT)),
        pytest.raises(KeyboardInterrupt),
    ):
        offleash.train("swift", **options)
    assert_resumes(options, "swift")


def test_an_edited_marker_file_is_noticed_on_resuming(lab, tmp_path):
    (file := tmp_path / "markers.txt").write_text("wait\n")
    options = lab | {"markers": file, "steps": 4, "no_eval": True, "eval_limit": None}
    offleash.train("swift", **options)
    file.write_text("wait\nhmm\n")
    with pytest.raises(OffleashError, match=r"--markers was \['wait'\]"):
        offleash.train("swift", **options | {"steps": 5})


def test_the_choice_is_the_fewest_tokens_within_the_limit(tmp_path):
    run = RunFolder(tmp_path)
    tiny.write_config(run.path)
    for step, (right, tokens) in enumerate([(90, 50), (89, 30), (80, 10), (95, 40)]):
        run.eval_file("set", step).parent.mkdir(parents=True, exist_ok=True)
        rows = ({"id": n, "correct": n < right, "outcome": "wrong", "tokens": tokens} for n in range(100))
        append_rows(run.eval_file("set", step), rows)
        (run.checkpoints_folder / f"step-{step:06}").mkdir(parents=True)
    assert [CheckpointSelector(run, MostConcise(points)).best() for points in (0, 1, 9.9, 10)] == [3, 1, 1, 2]


@pytest.mark.parametrize("chosen", [0, 2])
def test_the_chosen_checkpoint_survives_and_becomes_the_model_and_the_verdict(
    options, cli, monkeypatch, chosen
):
    monkeypatch.setattr(CheckpointSelector, "best_saved", lambda self: chosen)
    options |= {"steps": 6, "eval_every": 2, "max_accuracy_loss": 1, "keep_checkpoints": 1}
    result = offleash.train("grpo", **options)
    assert checkpoint_steps(options) == sorted({0, chosen, 6}) and result.concision.kept == chosen
    kept = load_file(result.run / f"checkpoints/step-{chosen:06}/weights.safetensors")
    torch.testing.assert_close(load_file(result.model / "model.safetensors"), kept, atol=0, rtol=0)
    assert result.audit.history[-1].step == (chosen or 6)
    assert ("that of step 2" if chosen else "the starting one") in " ".join(
        cli("report", result.run)[1].split()
    )
    longer = offleash.train("grpo", **options | {"steps": 7})
    unbroken = offleash.train("grpo", **options | {"steps": 7, "out": result.run.with_name("unbroken")})
    assert longer.metrics[-1]["loss"] == unbroken.metrics[-1]["loss"]
    assert longer.metrics[-1]["grad_norm"] == unbroken.metrics[-1]["grad_norm"]


def test_a_fall_in_accuracy_is_said_plainly(options):
    def silent(completions):
        return [-10.0 * right for right in tiny.has_digit(completions)]

    changes = {"reward": [silent, "length=0.1"], "steps": 8, "eval_samples": 50}
    result = offleash.train("grpo", **options | changes)
    before, after = (each.pass_at_k[1] for each in result.evaluations["held-out"].values())
    assert f"Accuracy fell by {100 * (before - after):.1f} points" in result.concision.headline
    assert offleash.train("grpo", **options | {"out": result.run.with_name("plain")}).concision is None


class Scored(MathVerifier):
    def verify(self, attempts):
        return [
            Verdict(each.correct, score=3.0 if each.correct else -1.0) for each in super().verify(attempts)
        ]


@pytest.mark.parametrize(("verifier", "right"), [(MathVerifier, 1), (Scored, 3)])
def test_the_penalty_scales_a_right_answer_and_never_lets_a_wrong_one_win(verifier, right):
    settings = AllSettings(model="m", task="t", out="o", max_new_tokens=24)
    texts = [
        f"{WORK}{CHECK * checks}</think>{answer}"
        for checks, answer in ((0, 42), (1, 42), (999, 42), (0, 1), (9, 1))
    ]
    group = tuple(tiny.rollout(text=text, answer="42") for text in texts)
    [judged] = RewardPipeline(verifier(), (make_reward("overthinking", settings),), wrong=-1)([group])
    assert [each.reward for each in judged] == pytest.approx([right, right / 2, right * 6 / 6000, -1, -1])


def test_the_length_penalty_is_plain():
    length = make_reward("Length=0.5", AllSettings(model="m", task="t", out="o", max_new_tokens=8))
    group = (tiny.rollout(ids=(6, 7), text="1"), tiny.rollout(ids=(6,) * 8, text="2"))
    assert [each.reward for each in RewardPipeline(MathVerifier(), (length,))([group])[0]] == [
        1 - 0.125,
        -0.5,
    ]


@pytest.mark.parametrize(
    ("recipe", "changes", "message"),
    [
        ("swift", {"steps": 3}, "--steps 4 or more"),
        ("swift", {"steps": 4, "verifier": "none", "reward": "length"}, "Give golds"),
        ("swift", {"steps": 4, "recovery": "opd", "reward": "length"}, "uses no reward"),
        ("swift", {"steps": 4, "reward": "overthinking"}, "two rewards called overthinking"),
        ("grpo", {"reward": "overthinking=2"}, "Give 0 to 1"),
        ("grpo", {"unlikelihood": 2}, "is for swift"),
        ("grpo", {"markers": ["wait"]}, "--markers is for swift"),
        ("grpo", {"max_accuracy_loss": 1, "no_eval": True}, "needs graded evaluations"),
    ],
)
def test_a_mistake_is_found_before_training(options, recipe, changes, message):
    with pytest.raises(OffleashError, match=message):
        offleash.train(recipe, **options | changes, dry_run=True)


def test_a_study_measures_length_and_may_vary_the_logit_penalty(lab, tmp_path):
    settings = {name: lab[name] for name in ("task", "task_size", "device", "max_new_tokens", "eval_limit")}
    design = {
        "seeds": [0],
        "budget": {"steps": 1},
        "primary": {"arm": "penalised", "against": "grpo", "measure": "median tokens"},
        "show": ["pass@1", "ms an answer"],
        "settings": settings | {"model": str(lab["model"]), "lr": 0},
        "arms": {"grpo": {}, "penalised": {"recipe": "grpo", "eval_logit_penalty": 100}},
    }
    result = offleash.study(design, out=tmp_path / "study", workers=1)
    assert result.measures == ["pass@1", "ms an answer", "median tokens"] and not result.exact
    assert result.primary.differences["median tokens"].mean < -10


def test_the_config_for_a_real_model_is_whole(options):
    config = Path(__file__).parents[2] / "configs/swift-reasoning.toml"
    given = {"model": options["model"], "data": options["data"], "max_new_tokens": 8, "eval_limit": 2}
    stages = offleash.train("swift", config=config, **given, dry_run=True).stages
    assert list(stages) == ["sampling", "fine-tuning", "recovery"]
