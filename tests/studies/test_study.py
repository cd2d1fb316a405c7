import json
import random
import shutil
import statistics
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from resuming import on_call
from scipy import stats
from transformers import AutoModelForCausalLM, AutoTokenizer

import offleash
from offleash import OffleashError
from offleash.commands import study_jobs
from offleash.commands.study_jobs import steps_for
from offleash.data.generated import generate_problems
from offleash.data.generators.bugs import bugs
from offleash.engine.learner import Learner
from offleash.plan.recipes import stages_for
from offleash.records.files import append_rows
from offleash.settings import EnvironmentSettings
from offleash.studies.design import read_design
from offleash.studies.findings import difference, estimate
from offleash.training import evaluation


@pytest.fixture
def design(model_folder, problems_file):
    return {
        "seeds": 2,
        "budget": {"steps": 4},
        "primary": {"arm": "fast", "against": "dapo"},
        "settings": {
            "model": str(model_folder),
            "data": str(problems_file),
            "verifier": f"{tiny.__file__}:has_digit",
            "prompts_per_step": 2,
            "group_size": 4,
            "max_new_tokens": 4,
            "eval_limit": 8,
            "eval_samples": 3,
            "lr": 1e-3,
        },
        "arms": {"dapo": {}, "fast": {"recipe": "dr-grpo", "lr": 1e-2}},
    }


@pytest.fixture
def study(tmp_path):
    return lambda design, out="study": offleash.study(design, out=tmp_path / out, workers=1, quiet=True)


def test_differences_are_paired_t_intervals():
    ours, theirs = [0.31, 0.52, 0.43, 0.62, 0.25], [0.30, 0.50, 0.40, 0.61, 0.23]
    found = difference(estimate(ours), estimate(theirs))
    assert found.interval == pytest.approx(tuple(stats.ttest_rel(ours, theirs).confidence_interval()))
    assert (found.verdict, difference(estimate(theirs), estimate(ours)).verdict) == ("above", "below")
    assert difference(estimate(ours), estimate(ours)).verdict == "within noise"
    assert difference(estimate(ours[:1]), estimate(theirs[:1])).verdict is None


def test_equal_arms_are_told_apart_one_time_in_twenty():
    draws = np.random.default_rng(0).normal(size=(2000, 2, 5)).tolist()
    raised = [difference(estimate(a), estimate(b)).verdict != "within noise" for a, b in draws]
    assert 0.035 < np.mean(raised) < 0.065


@pytest.mark.parametrize(
    "cost",
    [lambda n: 0.2 * n, lambda n: 15 + 0.1 * n, lambda n: 0.5 * n**0.8, lambda n: 1e-4 * n**2 + 0.1 * n],
)
def test_calibration_finds_the_steps_of_a_budget_despite_noise(cost):
    noise = random.Random(0)
    for _ in range(20):
        assert cost(steps_for(60, lambda n: cost(n) * noise.uniform(0.97, 1.03), 4)) == pytest.approx(
            60, rel=0.08
        )


def test_a_sweep_adds_points_beside_each_arms_own(design):
    design |= {"sweep": {"LR": [1e-3, 0.5]}}
    design["arms"]["still"] = {"sweep": [{"lr": 1, "kl": 2}]}
    names = [variant.name for variant in read_design(design).variants()]
    assert names == [
        "dapo",
        "dapo, lr=0.5",
        "fast",
        "fast, lr=0.001",
        "fast, lr=0.5",
        "still",
        "still, lr=1, kl=2",
    ]


def untimed(arm):
    return {name: each for name, each in arm.measures.items() if name != "ms an answer"}


def test_arms_share_the_first_evaluation_only_where_they_would_draw_the_same(
    design, study, tmp_path, monkeypatch
):
    filled, fill_samples = [], evaluation.fill_samples
    monkeypatch.setattr(
        evaluation, "fill_samples", lambda path, *a, **k: filled.append(path) or fill_samples(path, *a, **k)
    )
    design["arms"]["told"] = {"recipe": "dapo", "instruction": "1 2"}
    result = study(design | {"seeds": 1})
    assert [path.parts[-5] for path in filled if path.stem == "step-000000"] == [
        next((result.out / "runs").glob(f"{arm}*")).name for arm in ("dapo", "told")
    ]
    alone = offleash.train("dr-grpo", **design["settings"], steps=1, out=tmp_path / "alone")
    first = "evals/held-out/step-000000.jsonl"
    assert (
        next(result.out.glob(f"runs/fast*/seed-0/{first}")).read_bytes() == (alone.run / first).read_bytes()
    )


def test_sampled_figures_are_those_of_train_and_audit(design, study, tmp_path):
    result = study(design)
    for seed in (0, 1):
        options = design["settings"] | {"lr": 1e-2, "steps": 4, "seed": seed, "out": tmp_path / str(seed)}
        alone = offleash.train("dr-grpo", **options)
        rows = tiny.rows(alone.run / "evals/held-out/step-000004.jsonl")
        expected = {
            **{f"pass@{k}": share for k, share in alone.audit.pass_at_k["trained"].items()},
            "nscr": alone.audit.support.nscr,
            "distinct solutions": len({(r["id"], *r["completion"].split()) for r in rows if r["correct"]})
            / 8,
            "mean tokens": statistics.fmean(row["tokens"] for row in rows),
            "median tokens": statistics.median(row["tokens"] for row in rows),
        }
        found = {name: each.values[seed] for name, each in untimed(result.arms["fast"]).items()}
        assert found == pytest.approx(expected)
    assert not result.exact
    assert result.primary.headline in result.table.read_text()


def test_it_resumes_and_grows_but_its_question_stays_fixed(design, study):
    def interrupt():
        raise KeyboardInterrupt

    with on_call(Learner, "step", 7, interrupt), pytest.raises(KeyboardInterrupt):
        study(design | {"seeds": 1})
    resumed, unbroken = study(design), study(design, "unbroken")
    assert list(map(untimed, resumed.arms.values())) == list(map(untimed, unbroken.arms.values()))
    shutil.rmtree(resumed.out / "runs")
    with on_call(Learner, "step", 1, lambda: pytest.fail("trained again")):
        assert study(design) == resumed
    for changes, message in [
        ({"primary": {"arm": "fast", "against": "dapo", "measure": "pass@3"}}, "primary/measure was"),
        ({"budget": {"steps": 5}}, "budget/steps was 4"),
        ({"arms": {"dapo": {}, "fast": {"recipe": "grpo"}}}, "fast/recipe was 'dr-grpo'"),
    ]:
        with pytest.raises(OffleashError, match=message):
            study(design | changes)


def test_a_budget_of_tokens_gives_each_arm_its_own_steps_once(design, study, monkeypatch):
    design |= {"budget": {"tokens": 1500}, "seeds": 1}
    design["primary"]["against"] = "cispo"
    design["arms"] = {"cispo": {}, "fast": {"recipe": "grpo", "group_size": 12}}
    result = study(design)
    assert result.arms["cispo"].spent["steps"] > 1.5 * result.arms["fast"].spent["steps"]
    for name, arm in result.arms.items():
        [log] = result.out.glob(f"runs/{name}-*/seed-0/rollouts.jsonl")
        assert (
            arm.spent["tokens"]
            == sum(row["tokens"] for row in tiny.rows(log))
            == pytest.approx(1500, rel=0.1)
        )
    assert result.primary.headline.endswith("One seed cannot tell fast from cispo.")
    monkeypatch.setattr(study_jobs, "calibrate", None)
    assert study(design | {"seeds": 2}).arms["cispo"].spent["steps"] == result.arms["cispo"].spent["steps"]


def test_an_arm_with_a_limit_on_lost_accuracy_can_be_calibrated(design, tmp_path):
    design["budget"], design["arms"]["fast"]["max_accuracy_loss"] = {"tokens": 100}, 1
    plan = read_design(design)
    assert study_jobs.calibrate(plan.variants()[-1], plan.budget, tmp_path / "pilot")[1] > 1


@pytest.mark.parametrize("budget", [{"steps": 8}, {"tokens": 250}, {"tokens": 250, "calibrate": "arms"}])
def test_a_variant_may_have_a_share_of_the_budget(design, study, budget):
    design |= {"seeds": 1, "budget": budget}
    design["arms"]["fast"]["sweep"] = {"budget_share": [0.5]}
    result = study(design)
    assert [result.arms[name].spent["steps"] for name in ("fast", "fast, budget_share=0.5")] == [8, 4]
    assert not any("fast" in warning for warning in result.warnings)
    design["arms"]["dapo"]["budget_share"] = 2
    with pytest.raises(OffleashError, match="dapo/budget_share was None and is now 2"):
        study(design)


def test_a_study_that_lacks_later_settings_goes_on(design, study):
    design |= {"seeds": 1, "other_skill": {"task": "arithmetic", "limit": 2}}
    file = study(design).out / "study.json"
    record = json.loads(file.read_text())
    for name in EnvironmentSettings.model_fields:
        del record["fixed"]["other_skill"][name]
    file.write_text(json.dumps(record))
    assert study(design | {"seeds": 2}).seeds == [0, 1]


def test_from_python_it_takes_rows_and_functions_and_resumes_with_them(design, study):
    def given():
        rows = [{"prompt": f"{n}+1", "answer": n + 1} for n in range(20)]
        return design | {
            "settings": design["settings"]
            | {"data": rows, "verifier": lambda completions: tiny.has_digit(completions)}
        }

    first, again = given(), given()
    assert study(first) == study(again)


@pytest.fixture(scope="module")
def lab_study(lab_model, tmp_path_factory):
    """Through the command line, in two processes."""
    from offleash.cli.main import main

    folder = tmp_path_factory.mktemp("study")
    (folder / "study.toml").write_text(f"""
        title = "<script>alert(1)</script>"
        seeds = [3, 4]
        k = 64
        budget.steps = 6
        primary = {{ arm = "<b>|", against = "DAPO", measure = ["pass@1", "pass@64"] }}
        other-skill = {{ task = "lab:countdown", task_option.skill = "sorting", limit = 10 }}
        [settings]
        model = "{lab_model}"
        task = "lab:countdown"
        max-new-tokens = 10
        eval_samples = 1
        eval_limit = 100
        [arms.DAPO]
        sweep.lr = [1e-3]
        [arms."<b>|"]
        recipe = "expdis"
        """)
    assert main(["study", str(folder / "study.toml"), "--out", str(folder / "out"), "--workers", "2"]) == 0
    return folder / "out"


@pytest.mark.slow
def test_a_lab_study_is_exact(lab_study):
    results = json.loads((lab_study / "results.json").read_text())
    assert results["exact"]
    measures = {
        name: each["values"][0] for name, each in results["arms"]["DAPO, lr=0.001"]["measures"].items()
    }
    [run] = lab_study.glob("runs/dapo-lr*/seed-3")
    base, trained = (tiny.rows(file) for file in sorted(run.glob("evals/held-out/*")))

    def draw(rows):
        """How often each solution turns up in 64 samples, a thousand times over."""
        chances = ([*row["solution_probabilities"], 0] for row in rows)
        return [generator.multinomial(64, each, 1000)[:, :-1] for each in chances]

    generator = np.random.default_rng(0)
    drawn = draw(trained)
    before, after = (np.array([counts.any(1) for counts in side]) for side in (draw(base), drawn))
    assert measures["pass@64"] == pytest.approx(after.mean(), abs=0.005)
    assert measures["nscr"] == pytest.approx((after.sum() - before.sum()) / (after | before).sum(), abs=0.01)
    assert measures["distinct solutions"] == pytest.approx(np.mean([(c > 0).sum(1) for c in drawn]), abs=0.02)

    model, tokenizer = (kind.from_pretrained(run / "model") for kind in (AutoModelForCausalLM, AutoTokenizer))
    lists = generate_problems("lab:countdown", split="test", size=10, options={"skill": "sorting"}).problems
    logprobs = [
        tiny.ordinary_logprobs(
            model, tokenizer.encode(f"{each.prompt} <reply>"), tokenizer.encode(f"{each.answer} <end>")
        )
        for each in lists
    ]
    assert measures["other skill loss"] == pytest.approx(-torch.cat(logprobs).mean().item(), rel=1e-3)
    assert "| \\<b\\>\\| |" in (lab_study / "table.md").read_text()


@pytest.mark.slow
def test_the_page_in_a_browser(lab_study, browser):
    with browser(lab_study / "report.html", 360, "dark") as page:
        assert page.evaluate("document.querySelector('h1').textContent") == "<script>alert(1)</script>"
        assert page.evaluate("document.querySelector('.headline').textContent").startswith("<b>| is ")
        # The base and three variants, and then three curves of seven points.
        assert page.evaluate(
            "[...document.querySelectorAll('svg')].map(s => s.querySelectorAll('.dot').length)"
        ) == [4, 21]
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert page.seen("Runtime.exceptionThrown", "Runtime.consoleAPICalled", "Log.entryAdded") == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"primary": None}, "primary is missing"),
        ({"primary": {"arm": "fast", "against": "slow"}}, "two of the arms: dapo, fast"),
        ({"primary": {"arm": "fast", "against": "dapo", "measure": "speed"}}, "no measure 'speed'"),
        ({"budget": {"steps": 2, "seconds": 3}}, "exactly one of"),
        ({"budget": {"minutes": 3}}, "budget.minutes is not a key"),
        ({"model": "m"}, r"go under \[settings\]"),
        ({"seeds": [1, 1]}, "listed twice"),
        ({"seeds": 10**12}, "more than 10,000 runs"),
        ({"sweep": {name: list(range(100)) for name in "abcde"}}, "more than 10,000 runs"),
        ({"sweep": {"lr": 0.1}}, "sweep.lr cannot be 0.1"),
        ({"sweep": {"steps": [1, 2]}}, r"\[budget\] decides"),
        ({"sweep": {"eval_limit": [4]}}, "differ in eval_limit"),
        ({"sweep": {"temperature": [0.5]}}, "Set eval_temperature once"),
        ({"sweep": {"learning_rate": [4]}}, "arm dapo, learning_rate=4: learning_rate is not a setting"),
        ({"sweep": {"recipe": ["ppo"]}}, "no recipe 'ppo'"),
        ({"k": 64}, "eval_samples = 64"),
    ],
)
def test_mistakes_are_named_before_anything_runs(design, study, tmp_path, changes, message):
    with pytest.raises(OffleashError, match=message):
        study({name: value for name, value in (design | changes).items() if value is not None})
    assert not (tmp_path / "study").exists()


def with_generated_bugs(options, folder):
    """Stand in for the files that a script makes from MBPP, and for the discriminator's download."""
    rows = list(islice(bugs(0), 12))
    own = {"data": str(folder / "train.jsonl"), "eval_data": str(folder / "held-out.jsonl")}
    append_rows(Path(own["data"]), rows[:8])
    append_rows(Path(own["eval_data"]), rows[8:])
    return options | own | ({"discriminator": "policy"} if "discriminator_steps" in options else {})


@pytest.mark.parametrize(
    "file", sorted((Path(__file__).parents[2] / "studies").glob("*.toml")), ids=lambda f: f.name
)
def test_the_committed_studies_can_run(file, tmp_path, tmp_path_factory, request):
    design = read_design(file)
    for variant in design.variants():
        settings = study_jobs.settings_of(variant)
        assert stages_for(settings)
        # Tuning and diagnosis must never see the problems that are reported.
        held_out = settings.task_option.get("held_out") or Path(variant.options.get("eval_data", "")).stem
        assert (held_out == "dev") == file.stem.endswith(("-tuning", "-diagnosis"))
        if variant.swept:
            continue
        options = variant.options | {"task_size": 200}
        if settings.env == "bugfix":
            request.getfixturevalue("sandbox")
            options = with_generated_bugs(variant.options, tmp_path_factory.mktemp("bugs"))
        if not settings.model.startswith("lab:"):  # The tests download nothing.
            options["model"] = tiny.save(tmp_path_factory.mktemp("model"), max_position_embeddings=2**15)
        study_jobs.check(replace(variant, options=options), None, 0, tmp_path)
