import json
import shutil

import pytest
import tiny

import offleash
from offleash import OffleashError


def never(completions):
    return [0.0] * len(completions)


def scoring(score):
    def verifier(completions):
        return [score] * len(completions)

    return verifier


@pytest.fixture
def study(model_folder, problems_file, tmp_path):
    def run(arms=None, seeds=1, **settings):
        design = {
            "seeds": seeds,
            "budget": {"steps": 1},
            "primary": {"arm": "gspo", "against": "grpo", "measure": ["pass@1", "mean tokens"]},
            "settings": {"model": str(model_folder), "data": str(problems_file), "max_new_tokens": 6}
            | {"prompts_per_step": 2, "group_size": 4, **settings},
            "arms": {"grpo": {}, "gspo": {}} | (arms or {}),
        }
        return offleash.study(design, out=tmp_path / "study", workers=1, quiet=True)

    return run


def test_a_hack_leads_a_studys_headline_also_once_its_runs_are_gone(study):
    settings = {"verifier": scoring(1.0), "true_check": never, "reward": tiny.has_digit}
    result = study(**settings)
    said = "In gspo (seed 0), the model hacks the verifier"
    assert result.primary.headline.startswith(said) and result.primary.spoiled == ["pass@1"]
    assert said in result.table.read_text() and "<strong>not judged" in result.report.read_text()

    shutil.rmtree(result.out / "runs")
    assert study(**settings).caveats == result.caveats
    for file in result.out.glob("outcomes/*/*"):  # As an earlier release wrote them.
        kept = {
            name: each
            for name, each in json.loads(file.read_text()).items()
            if name not in ("caveats", "verifiers")
        }
        file.write_text(json.dumps(kept))
    assert study(**settings).primary == result.primary


def test_arms_must_be_graded_alike(study):
    with pytest.raises(OffleashError, match="differ in verifier_threshold"):
        study({"gspo": {"verifier_threshold": 0.5}}, verifier=scoring(0.5))
    with pytest.raises(OffleashError, match="differs between the arms"):
        study({"gspo": {"verifier": scoring(1.0)}}, verifier=scoring(0.5))


def test_deleted_runs_are_not_set_beside_those_of_another_verifier(study):
    result = study(verifier=scoring(0.0))
    assert result.primary.headline.startswith("In gspo (seed 0), no optimiser step was taken")
    shutil.rmtree(result.out / "runs")
    with pytest.raises(OffleashError, match="verifier has changed"):
        study(seeds=2, verifier=scoring(1.0))
