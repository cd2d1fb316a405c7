import sys

import pytest

import offleash
from offleash import OffleashError
from offleash.environments.choices import make_environment
from offleash.records.problem import Problem
from offleash.settings import ProblemSettings
from offleash.user_code.calling import load


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_each_file_imports_from_its_own_folder_also_later(tmp_path):
    before = list(sys.path)
    for name in ("one", "two"):
        files = {
            "r.py": "import helper\ndef f():\n    from tools.late import WORD\n    return helper.WORD, WORD\n",
            "helper.py": "from words import WORD\n",
            "words.py": f"WORD = {name!r}\n",
            "tools/late.py": f"WORD = {name.upper()!r}\n",
        }
        write(tmp_path / name, files)
    one, two = (load(f"{tmp_path / name}/r.py:f") for name in ("one", "two"))
    assert (one(), two()) == (("one", "ONE"), ("two", "TWO"))
    assert sys.path == before and "helper" not in sys.modules


@pytest.mark.parametrize(
    "line", ["from ..shared import BONUS", "from . import BONUS", "from scoring.shared import BONUS"]
)
def test_a_file_in_a_package_imports_from_it(tmp_path, line):
    files = {
        "__init__.py": "",
        "shared.py": "BONUS = 3\n",
        "sums/__init__.py": "from ..shared import BONUS\nfrom .r import f\n",
        "sums/r.py": f"{line}\ndef f():\n    return BONUS\n",
    }
    write(tmp_path / "scoring", files)
    assert load(f"{tmp_path}/scoring/sums/r.py:f")() == 3


def test_a_neighbour_does_not_hide_an_installed_module(tmp_path):
    files = {
        "r.py": "import math, numpy\ndef f():\n    return math.floor(numpy.pi)\n",
        "math.py": "",
        "numpy.py": "",
    }
    write(tmp_path, files)
    assert load(f"{tmp_path}/r.py:f")() == 3


def test_a_failed_import_names_the_users_line(tmp_path):
    write(tmp_path, {"r.py": "\nimport nothing_of_this_name\n"})
    with pytest.raises(OffleashError, match=r"'nothing_of_this_name' \(r.py, line 2\)"):
        load(f"{tmp_path}/r.py:f")


@pytest.mark.parametrize("gold", [["Lima"], " Lima\n", "Work\n#### 4", 7, {"target": ["Lima"]}, ""])
def test_verls_functions_get_the_gold_as_the_file_has_it(gold):
    seen = []

    def single(data_source, solution_str, ground_truth, extra_info=None):
        seen.append(ground_truth)
        return 1

    def batch(data_sources, solution_strs, ground_truths, extra_infos):
        seen.extend(ground_truths)
        return [{"score": float(text == "yes")} for text in solution_strs]

    rows = [{"reward_model": {"ground_truth": gold}, "completion": text} for text in ("yes", "no")]
    assert (offleash.grade(rows, verifier=single).correct, offleash.grade(rows, verifier=batch).correct) == (
        2,
        1,
    )
    assert seen == [gold] * 4


def test_trls_functions_get_columns_as_the_file_has_them_and_text_for_text():
    seen = {}

    def spy(prompts, completions, answer, system, trainer_state, **others):
        seen.update(given=(prompts, completions, answer, system), epoch=trainer_state.epoch)
        return [1]

    offleash.grade([{"system": "S ", "prompt": "Q", "answer": ["Lima"], "completion": "A"}], verifier=spy)
    assert seen == {"given": (["Q"], ["A"], [["Lima"]], ["S "]), "epoch": 0}


def test_environments_and_tools_import_from_their_own_folders(tmp_path):
    program = (
        "import helper\n"
        "def {name}() -> str:\n    return helper.WORD\n"
        "class Game:\n    def step(self, reply):\n        return helper.WORD\n"
    )
    for name in ("one", "two"):
        write(tmp_path / name, {"r.py": program.format(name=name), "helper.py": f"WORD = {name!r}\n"})

    def observed(reply, **settings):
        episode = make_environment(ProblemSettings(**settings)).open(Problem("", "Q", None), 0)
        return episode.step(reply)[0]["content"]

    tools = [f"{tmp_path / name}/r.py:{name}" for name in ("one", "two")]
    for name in ("one", "two"):
        assert observed("", env=f"{tmp_path / name}/r.py:Game") == name
        assert observed(f'<tool_call>{{"name": "{name}", "arguments": {{}}}}</tool_call>', tool=tools) == name
