"""A key in a judge's address is never written down, and older files that hold one still go on."""

import json

import pytest
from judging import FABLES, endpoint, longer

import offleash
from offleash import OffleashError
from offleash.methods.registry import AllSettings
from offleash.settings import EvalSettings, as_json, read_settings
from offleash.studies.design import read_design
from offleash.studies.folder import StudyFolder

KEY = "sk-hush"


def holders(folder):
    return [file for file in folder.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]


def put_key_back(file):
    """Make it as earlier versions wrote it."""
    file.write_text(file.read_text().replace("/***", f"/{KEY}"))
    assert KEY in file.read_text()


def test_a_run_hides_it_and_resumes_with_the_same_or_a_rotated_one(options, tmp_path, capsys):
    options |= {"data": FABLES, "task": "stories", "verifier": None, "no_eval": True, "steps": 1}
    options.pop("eval_limit", None)
    with endpoint(longer) as (url, requests):
        run = offleash.train("grpo", **options, judge=f"{url}/{KEY}/v1").run
        assert not holders(tmp_path) and requests[-1][0] == f"/{KEY}/v1/chat/completions"
        for steps, key in ((2, KEY), (3, "rotated")):
            put_key_back(run / "config.json")
            assert KEY not in offleash.report(run).report.read_text()
            result = offleash.train("grpo", **options | {"steps": steps}, judge=f"{url}/{key}/v1")
            assert len(result.metrics) == steps and not holders(tmp_path)
        put_key_back(run / "config.json")
        with pytest.raises(OffleashError, match=r"--judge was 'http://[\d.:]+/\*\*\*/v1' and"):
            offleash.train("grpo", **options, judge=url)
    assert KEY not in "".join(capsys.readouterr())


def test_so_does_a_samples_file(model_folder, tmp_path):
    out = tmp_path / "samples.jsonl"
    asked = {"model": model_folder, "env": "stories", "data": FABLES[:2], "max_new_tokens": 4, "out": out}
    with endpoint(longer) as (url, _):
        offleash.evaluate(**asked, judge=f"{url}/{KEY}/v1")
        assert not holders(tmp_path)
        put_key_back(out)
        assert offleash.evaluate(**asked, judge=f"{url}/rotated/v1", samples=2).samples == 4


def test_so_does_a_study(tmp_path):
    def adopt(key):
        design = read_design(
            {
                "budget": {"steps": 1},
                "primary": {"arm": "grpo", "against": "dapo"},
                "settings": {"judge": f"http://host/{key}/v1", "server": f"host:8000/{key}"},
                "arms": {"grpo": {}, "dapo": {}},
            }
        )
        folder = StudyFolder(tmp_path)
        folder.adopt(design, 1, design.variants())
        folder.save()

    adopt(KEY)
    assert not holders(tmp_path)
    (tmp_path / "runs").mkdir()
    put_key_back(tmp_path / "study.json")
    adopt("rotated")
    assert not holders(tmp_path)


def test_servers_and_vllms_options_are_written_and_refused_without_keys():
    option = {"model_loader_extra_config": {"secret_key": KEY}}
    settings = AllSettings.model_construct(server=[f"http://host/{KEY}"], vllm_option=option)
    assert KEY not in json.dumps(as_json(settings))
    for wrong in ({"vllm_option": f"api_key={KEY}"}, {"vllm_option": [KEY]}, {"seed": f"http://host/{KEY}"}):
        with pytest.raises(OffleashError, match=r"cannot be .*\*\*\*"):
            read_settings(EvalSettings, None, wrong)
