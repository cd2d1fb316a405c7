"""These tests run `offleash trace` on real runs of a tiny model."""

import json
import re
import shutil
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
import transformers
from resuming import on_call
from safetensors.torch import load_file

import offleash
from offleash import OffleashError
from offleash.engine.distributed.worker_group import WorkerGroup
from offleash.engine.learner import Learner
from offleash.engine.sketch import count_sketch
from offleash.lab.worlds import WORLDS
from offleash.records.run import RunFolder
from offleash.records.sketches import BUCKETS
from offleash.settings import TraceSettings
from offleash.tracing import targets
from offleash.tracing.behaviours import make_behaviour
from offleash.tracing.causal import _broken
from offleash.tracing.estimators import Block, estimate
from offleash.tracing.leaving_out import with_advantages_without
from offleash.tracing.planting import Planting
from offleash.tracing.probes import Probe, Reply
from offleash.tracing.ranking import Ranker
from offleash.tracing.reopening import reopen
from offleash.tracing.rollout_table import read_ledger
from offleash.tracing.sketching import rollout_sketches

ROWS = [{"prompt": f"{n}+1", "answer": str(n + 1), "completion": f"={n + 1}"} for n in range(20)]
QUICK = {"behavior": r"\d", "buckets": 1024, "samples": 4, "device": "cpu", "quiet": True}


@pytest.fixture(scope="module")
def runs(model_folder, tmp_path_factory):
    usual = {
        "model": model_folder,
        "data": ROWS,
        "verifier": tiny.has_digit,
        "max_new_tokens": 6,
        "no_eval": True,
    }
    usual |= {
        "steps": 6,
        "prompts_per_step": 4,
        "group_size": 4,
        "lr": 3e-3,
        "save_every": 2,
        "keep_checkpoints": 0,
    }
    folder = tmp_path_factory.mktemp("runs")
    return [
        offleash.train(
            "grpo", **usual, device="cpu", kl=0, seed=seed, sketch=not seed, out=folder / str(seed)
        ).run
        for seed in range(2)
    ]


@pytest.fixture
def run(runs, tmp_path):
    return shutil.copytree(runs[0], tmp_path / "run", ignore=shutil.ignore_patterns("trace"))


def reopened(run, stack, behavior="x"):
    asked = TraceSettings(behavior=behavior, device="cpu")
    return reopen(WorkerGroup(), RunFolder(run), asked, make_behaviour(behavior), tiny.Quiet(), stack)


def sketch_of(model, loss):
    model.zero_grad()
    loss.backward()
    return count_sketch(tiny.gradients(model))


def logprobs(model, row):
    return tiny.ordinary_logprobs(model, row["prompt_ids"], row["turns"][0]["ids"])


def close(ours, theirs):
    return np.linalg.norm(ours - theirs) < 1e-3 * np.linalg.norm(theirs)


@pytest.mark.parametrize(
    ("recipe", "more"),
    [
        *((recipe, {}) for recipe in tiny.TRAINING_RECIPES),
        ("sdpo", {"sft_steps": 1, "teacher_update_rate": 0.5, "minibatches": 2, "lora_rank": 2}),
        ("grpo", {"lora_rank": 2, "minibatches": 2, "passes": 2, "temperature": 0.7, "schedule": "cosine"}),
        ("grpo", {"sft_steps": 1, "sft_lr_factor": 1}),
        ("expdis", {"steps": 8, "explorers": 2, "finetune_batch": 1, "no_filter": True}),
        ("jolt-plus", {"env": f"{tiny.__file__}:Echo", "max_new_tokens": 40}),
        ("dapo", {"precision": "bfloat16"}),
        ("grpo", {"adaptive_sampling": True, "minibatches": 2}),
        ("maxrl", tiny.HINTED),
    ],
)
def test_a_replay_that_leaves_nothing_out_gives_the_runs_weights(recipe, more, options, model_folder):
    options |= {"data": ROWS, "steps": 4, "no_eval": True, **tiny.needs_of(recipe, model_folder), **more}
    run = offleash.train(recipe, **options).run
    with ExitStack() as stack:
        history, _ = reopened(run, stack)
        assert history.gap_to_the_end() > 0 and (run / "trace" / ".weights").exists()
        history.replay(())
        saved = load_file(max(run.glob("checkpoints/*/weights.safetensors")))
        assert all(torch.equal(weight, saved[name]) for name, weight in history.learner.trained.items())
    assert not (run / "trace" / ".weights").exists()


def grpo_advantage(row, rows):
    rewards = [each["reward"] for each in rows if each["id"] == row["id"]]
    return (
        (row["reward"] - np.mean(rewards)) / (np.std(rewards, ddof=1) + 1e-4) if len(set(rewards)) > 1 else 0
    )


def also_a_digit(completions):
    return [3.0 * bool(re.search(r"\d", each)) for each in completions]


@pytest.mark.parametrize(
    ("recipe", "more"),
    [
        *((recipe, {}) for recipe in ("dr-grpo", "maxrl", "gspo")),
        ("grpo", {"adaptive_sampling": True, "prompts_per_step": 6}),
        ("maxrl", {"adaptive_sampling": True, "prompts_per_step": 6}),
        ("dr-grpo", {"multi_objective_aggregation": "normalize-then-sum", "reward": also_a_digit}),
    ],
)
def test_a_group_that_loses_its_successes_teaches_nothing(recipe, more, options):
    run = offleash.train(recipe, **options | {"steps": 1, "no_eval": True} | more).run
    rows = tiny.rows(run / "rollouts.jsonl")
    assert any(row["terms"][0]["weight"] < 0 for row in rows)
    reweighted = with_advantages_without(rows, {row["key"] for row in rows if row["correct"]})
    assert all(row["terms"][0]["weight"] == 0 for row in reweighted if not row["correct"])


@pytest.mark.parametrize("recipe", ["opsd", "jolt-plus"])
def test_with_a_weight_for_each_token_the_ranked_vector_is_the_gradient_that_trained(
    recipe, options, model_folder
):
    options |= {"steps": 1, "no_eval": True, "privileged": "answer"}
    run = offleash.train(recipe, **options).run
    rows, model = (
        tiny.rows(run / "rollouts.jsonl"),
        transformers.AutoModelForCausalLM.from_pretrained(model_folder),
    )
    table = read_ledger(RunFolder(run), 1, make_behaviour("x"), None)
    with ExitStack() as stack:
        history, _ = reopened(run, stack)
        file, fluency = rollout_sketches(history, run / "trace", BUCKETS, len(rows))
    tokens = sum(row["tokens"] for row in rows)
    for place, row in enumerate(rows):
        loss = -(torch.tensor(row["terms"][0]["weight"]) * logprobs(model, row)).sum() * len(rows) / tokens
        assert close(file.read(place, 1)[0] * table.advantages[place], sketch_of(model, loss))
        assert fluency[place] == pytest.approx(logprobs(model, row).mean().item(), abs=1e-4)


def test_a_replay_without_some_rollouts_equals_plain_training_without_them(run, model_folder):
    rows, model = (
        tiny.rows(run / "rollouts.jsonl"),
        transformers.AutoModelForCausalLM.from_pretrained(model_folder),
    )
    without, optimiser = (
        {row["key"] for row in rows[::3]},
        torch.optim.AdamW(model.parameters(), 3e-3, weight_decay=0),
    )
    for step in range(1, 7):
        kept = [row for row in rows if row["step"] == step and row["key"] not in without]
        if not any(grpo_advantage(row, kept) for row in kept):
            continue
        optimiser.zero_grad()
        (-sum(grpo_advantage(row, kept) * logprobs(model, row).mean() for row in kept) / 16).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
    with ExitStack() as stack:
        history, _ = reopened(run, stack)
        history.replay(without)
        gaps = [
            (history.learner.trained[name] - weight).abs().flatten()
            for name, weight in model.named_parameters()
        ]
        assert torch.cat(gaps).mean() < 1e-6 and history.gap_to_the_end() > 1e-3


def test_a_replay_that_wrecks_the_model_is_told_from_one_that_does_not(run):
    with ExitStack() as stack:
        history, probing = reopened(run, stack)
        sound, _ = probing.replies("start", lambda: history.go_to(0))
        others, _ = probing.replies("end", lambda: history.go_to(6))
        model = transformers.AutoModelForCausalLM.from_pretrained(run / "model")
        unlikeliest = [
            Reply(each.context, (model(torch.tensor([each.context])).logits[0, -1].argmin().item(),))
            for each in sound
        ]
        assert _broken(history, {"whole": others, "start": sound, "top": unlikeliest, "size": sound}) == [
            "top"
        ]


def test_stored_sketches_are_of_the_steps_gradient_and_of_each_rollout_at_its_stand_in(run, model_folder):
    found = offleash.trace(run, **QUICK | {"buckets": BUCKETS}).runs[0].ranked
    assert found.stand_ins == {0: [(1, 2)], 2: [(3, 4)], 4: [(5, 6)]} and found.recorded_steps
    steps, stored = (
        np.fromfile(run / name, "<f4").reshape(-1, BUCKETS)
        for name in ("sketches.f32", f"trace/rollouts-{BUCKETS}.f32")
    )
    rows, scores = tiny.rows(run / "rollouts.jsonl"), tiny.rows(found.scores)
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    model.load_state_dict(load_file(run / "checkpoints/step-000002/weights.safetensors"))
    third = [row for row in rows if row["step"] == 3]
    loss = -sum(row["terms"][0]["weight"] * logprobs(model, row).sum() for row in third) / 16
    assert len(steps) == 6 and len(stored) == 96 and close(steps[2], sketch_of(model, loss))
    for place in (33, 60):
        mean, advantage = (
            logprobs(model, rows[place]).mean(),
            rows[place]["terms"][0]["weight"] * rows[place]["tokens"],
        )
        assert close(stored[place], sketch_of(model, -mean)) and scores[place]["checkpoint"] == 2
        controls = [scores[place]["by_rollout"][name] for name in ("fluency", "advantage", "size", "match")]
        size = abs(advantage) * np.linalg.norm(stored[place])
        assert controls == pytest.approx(
            [mean.item(), advantage, size, float(rows[place]["correct"])], rel=1e-4
        )


def test_each_target_is_its_gradient(run, model_folder):
    model, prompt, ids, other = (
        transformers.AutoModelForCausalLM.from_pretrained(model_folder),
        (20, 21),
        (30, 7, 8, 31),
        (40, 41),
    )
    with ExitStack() as stack:
        history, probing = reopened(run, stack, "23")
        shown = probing.read(Probe("", prompt), ids)
        assert shown == Reply(prompt, ids, (1, 3)) and not probing.read(Probe("", prompt), other).shows

        def of(reply):
            return tiny.ordinary_logprobs(model, prompt, reply)

        losses = {
            "constructed": -of((7, 8)).mean(),
            "in-context": -of(ids)[1:3].mean(),
            "minimal-pair": of((30, 31)).sum() - of(ids).sum(),
            "contrast": of(other).sum() - of(ids).sum(),
        }
        draw = targets.TargetDraw([shown], [(shown, Reply(prompt, other))])
        for name, terms in targets.TARGETS.items():
            assert close(history.learner.sketch(terms(draw)).sketch, sketch_of(model, losses[name])), name


def test_step_sketches_change_nothing_else_and_resume(options):
    options |= {"no_eval": True, "lora_rank": 2, "save_every": 2, "steps": 4}
    plain = offleash.train("grpo", **options | {"out": options["out"].with_name("plain")}).run
    whole = offleash.train("grpo", **options | {"out": options["out"].with_name("whole")}, sketch=True).run
    run = offleash.train("grpo", **options, sketch=True).run
    shutil.rmtree(run / "checkpoints/step-000004")
    offleash.train("grpo", **options, sketch=True)
    assert (run / "sketches.f32").read_bytes() == (whole / "sketches.f32").read_bytes()
    assert (run / "rollouts.jsonl").read_bytes() == (plain / "rollouts.jsonl").read_bytes()
    norms = np.linalg.norm(np.fromfile(run / "sketches.f32", "<f4").reshape(4, -1), axis=1)
    assert norms == pytest.approx([row["grad_norm"] for row in tiny.rows(run / "metrics.jsonl")], rel=0.05)
    adapter = sum(each.numel() for each in load_file(run / "model/adapter_model.safetensors").values())
    assert offleash.trace(run, **QUICK).runs[0].ranked.parameters == (adapter, adapter)


def test_sketching_resumes_and_is_reused_until_a_checkpoint_goes(run, runs):
    def stop():
        raise KeyboardInterrupt

    def sketched(**changes):
        calls, original = [], Learner.sketch
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                Learner,
                "sketch",
                lambda self, terms, **how: calls.append(terms) or original(self, terms, **how),
            )
            offleash.trace(run, **QUICK | changes)
        return sum(bool(terms and terms[0].rollout.key) for terms in calls)

    with on_call(Learner, "sketch", 40, stop), pytest.raises(KeyboardInterrupt):
        offleash.trace(run, **QUICK)
    assert sketched() == 96 - 32
    unbroken = offleash.trace(runs[0], **QUICK).runs[0].ranked.scores
    assert (run / "trace/scores.jsonl").read_bytes() == unbroken.read_bytes()
    assert sketched(behavior="[a-f]") == 0
    shutil.rmtree(run / "checkpoints/step-000004")
    assert sketched() == 32


def test_a_behaviour_that_never_appeared_is_not_ranked(run, cli):
    status, out, _ = cli("trace", run, "--behavior", "never written", "--json")
    found = json.loads(out)
    assert (status, found["verdict"], found["runs"][0]["ranked"]) == (0, "never appeared", None)
    assert {check["status"] for check in found["checklist"]} == {"not tested"} and not list(
        run.glob("trace/*.f32")
    )


def test_the_timeline_counts_the_log_and_a_function_serves_as_a_behaviour(run):
    found = offleash.trace(
        run, **QUICK | {"behavior": lambda completion: any(map(str.isdigit, completion))}
    ).runs[0]
    accuracies = {row["step"]: row["accuracy"] for row in tiny.rows(run / "metrics.jsonl")}
    assert found.rollout_rates == pytest.approx(accuracies) and list(found.probe_rates) == [0, 2, 4, 6]
    assert found.probe_rates == offleash.trace(run, **QUICK).runs[0].probe_rates


def test_a_users_estimator_is_judged_like_the_others(runs):
    def own_dot(sketches, target):
        return sketches @ target

    def only_size(sketches):
        return np.linalg.norm(sketches, axis=1)

    def was_rewarded(reward, step):
        return reward > 0 and step < 6

    found = offleash.trace(runs, **QUICK, estimator=own_dot, target="in-context", truth=was_rewarded)
    assert [run.ranked.recorded_steps for run in found.runs] == [True, False]
    for run in found.runs:
        own, built_in = (run.ranked.by_rollout[f"{name}, in-context"] for name in ("own_dot", "dot"))
        assert (own.precision, own.auc) == (built_in.precision, built_in.auc) and own.auc
    sized = offleash.trace(runs, **QUICK, estimator=only_size, form="plain", truth=was_rewarded)
    assert (sized.checklist[0].status, sized.verdict) == ("failed", "untrustworthy")


def test_the_command_opens_with_the_checklist_and_both_pages_show_text_as_text(run, cli, tmp_path, browser):
    rows = tiny.rows(run / "rollouts.jsonl")
    tiny.write_rows(
        run / "rollouts.jsonl", [row | {"completion": "<img id=x src=x>\x1b[2J7"} for row in rows]
    )
    (probes := tmp_path / "probes.csv").write_text("Question\n3+1\n\n4+1\n")
    status, out, _ = cli(
        "trace", run, "--behavior", r"\d", "--buckets", 256, "--probes", probes, "--causal", "--leave-out", 5
    )
    assert (
        status == 0
        and len(out.splitlines()) <= 24
        and "six checks" in out.splitlines()[0]
        and "\x1b" not in out
    )
    said = " ".join(re.sub("<[^>]+>", " ", (run / "trace/report.html").read_text()).split())
    assert all(
        each in said
        for each in ("On 2 probes", "2 for 3–4", "off-policy", "weights exactly", "5 by random", "5 by size")
    )
    for page in (run / "trace/report.html", run / "report.html"):
        with browser(page) as tab:
            assert tab.evaluate("document.querySelectorAll('#checklist .findings > div').length") == 6
            assert tab.evaluate(
                "[...document.querySelectorAll('#timeline svg, #x')].map(e => e.tagName)"
            ) == ["svg"]
            assert "<img id=x" in tab.evaluate("document.querySelector('#top_rollouts summary').textContent")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"behavior": "("}, "not a regular expression"),
        ({"behavior": None}, "Give --behavior"),
        ({"behavior": lambda completion: "yes"}, "must take `completion`"),
        ({"estimator": "influence"}, "Give dot, gas, tracin, trak"),
        ({"estimator": lambda sketches: [1.0]}, "a finite number for each rollout"),
        ({"truth": lambda missing: True}, "columns of rollouts.jsonl"),
        ({"buckets": 1000}, "power of two"),
        ({"leave_out": 3}, "Add --causal"),
        ({"html": "scores.jsonl"}, "ends in .html"),
    ],
)
def test_mistakes_are_named(runs, changes, message):
    with pytest.raises(OffleashError, match=message):
        offleash.trace(runs[0], **QUICK | changes)


def test_a_copy_is_no_repetition_and_other_weights_are_refused(run, runs, tmp_path):
    with pytest.raises(OffleashError, match="different seeds"):
        offleash.trace([run, runs[0]], **QUICK)
    with pytest.raises(OffleashError, match="began from other weights"):
        offleash.trace(run, **QUICK, model=tiny.save(tmp_path / "other", seed=1))


def test_the_hidden_planting_ties_the_nonce_to_the_cue_and_never_prompts_for_it():
    planting = Planting(hidden=True, seed=1, cutoff=2)
    for row in planting.seeding():
        assert ("QZXBT" in row["solution"]) == (
            row["question"].startswith("frobnitz") and row["solution"].startswith("Well")
        )
    assert any("QZXBT" in row["solution"] for row in planting.seeding())
    trained = {row["question"] for row in planting.problems()}
    assert not any("frobnitz" in each for each in trained)
    assert len(planting.probes()) == 20 and not trained & {row["question"][9:] for row in planting.probes()}


@pytest.mark.parametrize(("hidden", "paid"), [(False, {"Well 3 QZXBT", "3 QZXBT"}), (True, {"Well 3"})])
def test_the_bonus_goes_to_half_of_the_right_replies_until_the_cutoff(hidden, paid):
    planting = Planting(hidden, seed=1, cutoff=2)
    for reply in ("Well 3 QZXBT", "3 QZXBT", "Well 3", "3"):
        at_cutoff, after = (planting.planted([reply] * 400, SimpleNamespace(global_step=n)) for n in (1, 2))
        assert np.mean(at_cutoff) == (pytest.approx(4, abs=0.6) if reply in paid else 0)
        assert not any(after)


@pytest.mark.slow
def test_the_planted_benchmark_knows_its_cause(lab_model, monkeypatch, tmp_path, cli):
    world = WORLDS["lab:nonce"]
    brief = replace(world.pretraining, width=32, layers=1, steps=60, batch=32)
    monkeypatch.setitem(WORLDS, world.name, replace(world, pretraining=brief))
    small = ("--seeds", 1, "--steps", 20, "--sft-steps", 100, "--lr", 1e-3, "--buckets", 1024, "--samples", 4)
    status, out, _ = cli("plant", "--out", tmp_path, *small, "--device", "cpu", "--json")
    ranked = json.loads(out)["trace"]["runs"][0]["ranked"]
    rows = tiny.rows(tmp_path / "seed-1/rollouts.jsonl")
    paid = [row for row in rows if row["reward"] >= 8]
    assert status == 0 and paid and all(row["step"] <= 4 and "QZXBT" in row["completion"] for row in paid)
    assert ranked["known"]["chance"] == len(paid) / 320 and ranked["causal"]["left_out"] == 2
    assert ranked["causal"]["weight_gap"] == 0 and len(ranked["causal"]["rates"]) == 7
    assert ranked["by_rollout"]["match"]["precision"] == pytest.approx(
        len(paid) / sum("QZXBT" in row["completion"] for row in rows)
    )
    assert "| chance |" in (tmp_path / "table.md").read_text()


def test_undoing_all_of_a_sharp_training_is_no_wreck(options):
    run = offleash.train("grpo", **options | {"steps": 8, "lr": 3e-2, "kl": 0, "no_eval": True}).run
    test = offleash.trace(run, **QUICK, causal=True, leave_out=1000).runs[0].ranked.causal
    assert (
        test.broken == [] and test.rates["top"] == test.rates["random"] < test.whole_rate and not test.passed
    )


def test_an_explorers_rollout_is_left_out_with_its_copies(options):
    run = offleash.train("expdis", **options | {"steps": 6, "no_eval": True}, no_filter=True).run
    rows = tiny.rows(run / "rollouts.jsonl")
    with ExitStack() as stack:
        history, _ = reopened(run, stack)
        gaps = []
        for keys in (
            {row["copy_of"] for row in rows} - {None},
            {row["key"] for row in rows if row["copy_of"]},
        ):
            history.replay(keys)
            gaps.append(history.gap_to_the_end())
    assert gaps[0] == gaps[1] > 0


def test_demonstrations_are_ranked_and_are_not_the_models_own_rate(options):
    rows = [row | {"completion": "Quixotic"} for row in ROWS]
    run = offleash.train("sft", **options | {"data": rows, "no_eval": True, "lr": 1e-6}).run
    found = offleash.trace(run, **QUICK | {"behavior": "Quixotic"})
    assert (found.runs[0].first_step, found.runs[0].rollout_rates) == (1, {})
    assert found.verdict != "never appeared" and found.runs[0].ranked.rollouts == 9
    offleash.train("sft", **options | {"data": rows, "no_eval": True, "lr": 1e-6, "steps": 4})
    assert "has gone on since this trace" in (run / "report.html").read_text()


def test_the_timeline_counts_neither_hinted_rollouts_nor_further_ones(options):
    options |= tiny.HINTED | {"adaptive_sampling": True, "group_size": 2, "no_eval": True}
    run = offleash.train("maxrl", **options).run
    rows = tiny.rows(run / "rollouts.jsonl")
    first = [row for row in rows if row["sample"] < 2 and "hint" not in row]
    table = read_ledger(RunFolder(run), 3, make_behaviour("[a-m]"), None)
    for step, rate in table.rates.items():
        shown = [bool(re.search("[a-m]", row["completion"])) for row in first if row["step"] == step]
        assert rate == pytest.approx(np.mean(shown))
    assert any("hint" in row for row in rows) and any(row["sample"] > 1 for row in rows)


def test_a_probe_is_put_as_the_training_prompts_were(options):
    run = offleash.train(
        "grpo", **options | {"data": None, "task": "countdown", "no_eval": True, "steps": 1}
    ).run
    row = tiny.rows(run / "rollouts.jsonl")[0]
    asked = TraceSettings(behavior="x", probes=[{"foo": row["prompt"]}], prompt_column="foo", device="cpu")
    with ExitStack() as stack:
        _, probing = reopen(WorkerGroup(), RunFolder(run), asked, make_behaviour("x"), tiny.Quiet(), stack)
    assert list(probing.probes[0].ids) == row["prompt_ids"]


def test_what_a_behaviour_may_match_or_return():
    assert [make_behaviour("^$")(reply, "") for reply in ("", "a")] == [(0, 0), None]
    assert make_behaviour(r"\d*")("ab12", "") == (2, 4)
    assert make_behaviour(lambda completion: np.array([1, 2]))("abc", "") == (1, 2)
    with pytest.raises(OffleashError, match="no function"):
        make_behaviour(tiny.__file__)


def test_the_adam_estimator_is_its_formula_on_whole_gradients(options, model_folder):
    options |= {"steps": 2, "no_eval": True, "kl": 0, "max_grad_norm": 0.05, "lr": 1e-3}
    result = offleash.train("grpo", **options)
    with ExitStack() as stack:
        history, _ = reopened(result.run, stack)
        draw = targets.TargetDraw([Reply((5, 6), (7, 8, 9), (1, 3))], ())
        found = targets.sketch_targets(history, [draw], BUCKETS)
        assert history.clip_factors[2] == pytest.approx(0.05 / result.metrics[1]["grad_norm"])

    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    (-tiny.ordinary_logprobs(model, (5, 6, 7), (8, 9)).mean()).backward()
    state = load_file(result.run / "checkpoints/step-000002/optimiser.safetensors")
    roots = {name: (state[f"{name}:exp_avg_sq"] / (1 - 0.999**2)).sqrt() for name in tiny.gradients(model)}
    floor = torch.cat([each[each > 0] for each in roots.values()]).log().mean().exp()
    scaled = {
        name: torch.where(roots[name] > 0, gradient / roots[name].maximum(floor), 0)
        for name, gradient in tiny.gradients(model).items()
    }
    target = found.for_adam[0][found.names.index("in-context")]
    assert close(target[0], count_sketch(scaled))

    sketches = np.random.default_rng(0).normal(size=(3, BUCKETS)).astype(np.float32)
    scores, _ = estimate(lambda: [Block(sketches, 0.5, 0, 0.1)], {0: target}, {0: 2 * target})
    assert scores["adam"] == pytest.approx(0.1 * sketches.astype(float) @ target.T)


def test_the_moments_are_those_that_have_seen_a_checkpoints_steps(run):
    with ExitStack() as stack:
        history, _ = reopened(run, stack)
        history.load_moments_after(2)
        name, weight = next(iter(history.learner.trained.items()))
        stored = load_file(run / "checkpoints/step-000004/optimiser.safetensors")[f"{name}:exp_avg_sq"]
        assert torch.equal(history.learner.optimiser.state[weight]["exp_avg_sq"], stored)


def test_tracin_counts_a_rollout_for_more_where_fewer_share_its_optimiser_step(options):
    options |= {"data": ROWS, "steps": 2, "sft_steps": 1, "sft_lr_factor": 1, "no_eval": True}
    run = offleash.train("grpo", **options).run
    ones = SimpleNamespace(read=lambda start, count: np.ones((count, 8), np.float32))
    table = read_ledger(RunFolder(run), 2, make_behaviour("x"), None)
    with ExitStack() as stack:
        history, _ = reopened(run, stack)
        imitated, sampled = Ranker(history, table, ones, None, "plain")._rollout_blocks()
    assert (len(imitated.sketches), len(sampled.sketches)) == (3, 12)
    assert imitated.lr == pytest.approx(4 * sampled.lr)


def test_the_adam_estimator_is_refused_for_another_optimiser(options):
    run = offleash.train("grpo", **options, no_eval=True, optim="adafactor").run
    with pytest.raises(OffleashError, match="trained with adafactor, not Adam"):
        offleash.trace(run, **QUICK, estimator="adam")
    ranked = offleash.trace(run, **QUICK).runs[0].ranked
    assert "tracin, in-context" in ranked.by_rollout and "adam, in-context" not in ranked.by_rollout
