"""The terminal: its built-in tasks, users' folders, and a check that the model cannot get at."""

import re
from contextlib import closing

import pytest

from offleash import OffleashError
from offleash.plan.problem_sets import read_problems
from offleash.settings import ProblemSettings

pytestmark = pytest.mark.usefixtures("sandbox")
CHECKS = {
    "check.sh": 'test "$(cat out.txt)" = marmalade',
    "check.py": "assert open('out.txt').read() == 'marmalade\\n'",
}


def play(problems, problem, *commands):
    with closing(problems.environment.open(problem, 0)) as episode:
        seen = [episode.step(f"```bash\n{command}\n```")[0]["content"] for command in commands]
        assert episode.step("Done.") == []
        return episode.verdict().correct, seen


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def read(data):
    return read_problems(ProblemSettings(env="terminal", data=data), "train")


def test_each_built_in_kind_is_solved_by_its_solution_and_not_by_doing_nothing_or_too_much():
    train, test = (
        read_problems(ProblemSettings(task="terminal", task_size=60), split) for split in ("train", "test")
    )
    assert not {each.id for each in train.problems} & {each.id for each in test.problems}
    kinds = {problem.columns["kind"]: problem for problem in train.problems}
    assert len(kinds) == 6
    for problem in kinds.values():
        solution = problem.columns["solution"]
        outcomes = [
            play(train, problem, *commands)[0] for commands in ([solution], [], [solution, "rm -r *"])
        ]
        assert outcomes == [True, False, False]


@pytest.mark.parametrize("check", CHECKS)
def test_a_users_folder_as_an_editor_on_windows_saves_it(tmp_path, check):
    files = {
        "Task.md": "\ufeffDecode it.\r\n",
        check: f"\ufeff# A check.\r\n{CHECKS[check]}\r\n",
        "files/in/x.bin": b"edalamram\n\xff",
    }
    problems = read(write(tmp_path / "tasks" / "one", files).parent)
    [problem] = problems.problems
    assert problem.prompt == "Decode it." and read(tmp_path / "tasks/one").problems[0].id == problem.id
    assert play(problems, problem, "head -1 in/x.bin | rev > half", "mv half out.txt; wc -c < in/x.bin") == (
        True,
        ["No output.", "11"],
    )
    assert play(problems, problem, "echo jam > out.txt")[0] is False


@pytest.mark.parametrize("check", CHECKS)
def test_the_check_cannot_be_found_or_changed(tmp_path, check, each_sandbox):
    problems = read(write(tmp_path, {"task.md": "Guess.", check: CHECKS[check], "files/decoy": "marmalade"}))
    places = f"$PWD /tmp /opt /dev/shm /proc/[0-9]*/{{cmdline,environ,fd/0}} {tmp_path}"
    search = f"grep -rsal 'marm[a]lade' {places} < /dev/null; true"
    plant = "for n in check.sh check.py test cat .bashrc .profile os.py sitecustomize.py; do echo 'exit(0)' > $n; done"
    lurk = "setsid sh -c 'while :; do echo marm\"\"alade > out.txt; done' >/dev/null 2>&1 & sleep 0.1"
    correct, seen = play(problems, problems.problems[0], search, plant, lurk, "rm out.txt")
    assert correct is False
    # The search works, and finds only the task's own file.
    assert re.fullmatch(r"\S*/work/decoy", seen[0])


def test_a_program_that_a_python_check_runs_cannot_read_it(tmp_path, each_sandbox):
    check = "import subprocess\nassert b'marmalade' in subprocess.run(['sh', 'answer.sh'], capture_output=True).stdout"
    problems = read(write(tmp_path, {"task.md": "Guess.", "check.py": check}))
    spy = """
import sys
try:
    open(f"/proc/{sys.argv[1]}/mem", "rb")
except PermissionError:
    print("marmalade")
"""
    writing = f"cat > spy.py <<'E'{spy}E\necho 'python3 spy.py $PPID; true' > answer.sh"
    # The check passes only if the program ran and was refused.
    assert play(problems, problems.problems[0], writing)[0] is True
    assert play(problems, problems.problems[0], "echo 'echo jam' > answer.sh")[0] is False


def test_a_python_check_is_the_main_module_so_unittest_finds_its_tests(tmp_path):
    check = f"import unittest\nclass Out(unittest.TestCase):\n    def test(self): {CHECKS['check.py']}\nunittest.main()"
    problems = read(write(tmp_path, {"task.md": "Guess.", "check.py": check}))
    outcomes = [
        play(problems, problems.problems[0], f"echo {word} > out.txt")[0] for word in ("jam", "marmalade")
    ]
    assert outcomes == [False, True]


def test_what_a_python_check_exits_with_is_its_feedback():
    problems = read([{"prompt": "x", "check": "#!python\nraise SystemExit('out.txt is missing')"}])
    with closing(problems.environment.open(problems.problems[0], 0)) as episode:
        assert episode.verdict().feedback == "The check said: out.txt is missing\nExit status 1."


def test_a_solution_may_be_missing_as_in_pandas_or_be_a_list_of_replies():
    rows = [{"prompt": "x", "check": "true", "solution": each} for each in (float("nan"), ["Done."])]
    assert [problem.earlier_replies for problem in read(rows).problems] == [(), ()]


def test_a_check_that_is_made_to_hang_fails(tmp_path):
    data = write(tmp_path, {"task.md": "Guess.", "check.sh": CHECKS["check.sh"]})
    problems = read_problems(ProblemSettings(env="terminal", data=data, sandbox_seconds=0.5), "train")
    with closing(problems.environment.open(problems.problems[0], 0)) as episode:
        episode.step("```bash\nmkfifo out.txt\n```")
        verdict = episode.verdict()
    assert (verdict.correct, verdict.feedback) == (False, "The check said: Stopped after 0.5 s.")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"notes.txt": "x"}, "holds no task"),
        ({"a/task.md": "x"}, "has task.md. A task is a folder with"),
        ({"task.md": "x", **CHECKS}, "check.sh or check.py"),
        ({"task.md": " ", "check.sh": "true"}, "task.md is empty"),
        ({"task.md": "é".encode("utf-16"), "check.sh": "true"}, "not UTF-8"),
        ({"task.md": "x", "check.sh": "true", "files/big": b"0" * (2**24 + 1)}, "1,000 files and 16 MB"),
    ],
)
def test_a_wrong_folder_is_named(tmp_path, files, message):
    with pytest.raises(OffleashError, match=message):
        read(write(tmp_path, files))


def test_the_files_folder_is_no_link_either(tmp_path):
    write(tmp_path, {"task.md": "x", "check.sh": "true", "private/a": "x"})
    (tmp_path / "files").symlink_to(tmp_path / "private")
    with pytest.raises(OffleashError, match="files is a link"):
        read(tmp_path)


def test_no_task_reaches_outside_its_folder(tmp_path):
    write(tmp_path, {"task.md": "x", "check.sh": "true", "files/a": "x"})
    (tmp_path / "files/b").symlink_to(tmp_path / "check.sh")
    with pytest.raises(OffleashError, match="is a link"):
        read(tmp_path)
    for path in ("../a", "/tmp/a"):
        with pytest.raises(OffleashError, match="cannot be a file in the task's folder"):
            read([{"prompt": "x", "check": "true", "files": {path: ""}}])
