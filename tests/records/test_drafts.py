"""However a writer is stopped, the old content survives and no draft stays for good."""

import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from offleash.cli.main import main
from offleash.records.files import replacing, replacing_folder, restore_folder, write_json

WAITING = """
import select, sys

def wait(solution_str, ground_truth):
    print("waiting", flush=True)
    # Python would not handle a signal that came just before one endless read.
    while not select.select([sys.stdin], [], [], 0.05)[0]:
        pass
    return len(sys.stdin.readline())
"""
CRASHING = """
import os, sys
from pathlib import Path
from offleash.records.files import replacing_folder

target, rename = Path(sys.argv[1]), Path.rename
Path.rename = lambda path, to: os._exit(9) if to == target else rename(path, to)
with replacing_folder(target) as draft:
    (draft / "weights").write_text("new")
"""


@contextmanager
def grading(folder, *launcher):
    """Yield a `grade` command that has opened its draft, and waits for a line of input."""
    (folder / "s.jsonl").write_text('{"completion": "1", "answer": "1"}\n')
    (folder / "v.py").write_text(WAITING)
    command = [
        sys.executable,
        "-m",
        "offleash",
        "grade",
        "s.jsonl",
        "--out",
        "g.json",
        "--verifier",
        "v.py:wait",
    ]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*launcher, *command], cwd=folder, text=True, **pipes) as process:
        assert process.stderr.readline() == "waiting\n" and drafts(folder)
        yield process


def drafts(folder):
    return sorted(folder.glob(".*"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_no_draft(tmp_path, number):
    with grading(tmp_path) as process:
        process.send_signal(number)
        assert process.wait() == 128 + number
    assert not drafts(tmp_path) and not (tmp_path / "g.json").exists()


def test_under_nohup_it_goes_on(tmp_path):
    with grading(tmp_path, "nohup") as process:
        process.send_signal(signal.SIGHUP)
        process.communicate("\n")
    assert process.returncode == 0 and (tmp_path / "g.json").exists()


def test_the_next_write_removes_the_draft_of_a_dead_writer_only(tmp_path):
    with grading(tmp_path) as process:
        write_json(tmp_path / "g.json", 1)
        assert drafts(tmp_path)
        process.kill()
    with replacing(tmp_path / "g.json") as draft:
        assert drafts(tmp_path) == [draft]


def test_the_callers_signal_handlers_are_put_back(tmp_path):
    # The current handlers could be ones that an earlier test's command left behind.
    def callers_handler(number, frame):
        pass

    before = {number: signal.signal(number, callers_handler) for number in (signal.SIGTERM, signal.SIGHUP)}
    try:
        assert main(["report", str(tmp_path)]) == 2
        assert [signal.getsignal(number) for number in before] == [callers_handler] * 2
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model").mkdir(0o700)
    (tmp_path / "model/weights").write_text("old")
    return tmp_path / "model"


def test_a_crash_between_a_folders_two_renames_loses_nothing(model):
    assert subprocess.run([sys.executable, "-c", CRASHING, model]).returncode == 9
    restore_folder(model)
    assert (model / "weights").read_text() == "old"
    with replacing_folder(model) as draft:
        (draft / "weights").write_text("newer")
    assert (model / "weights").read_text() == "newer" and model.stat().st_mode & 0o777 == 0o700
    assert not drafts(model.parent)


def test_an_interrupt_between_them_puts_the_old_folder_back(model, monkeypatch):
    rename = Path.rename

    def interrupted(path, to):
        if path.suffix == ".partial":
            raise KeyboardInterrupt
        return rename(path, to)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt), replacing_folder(model):
        pass
    assert (model / "weights").read_text() == "old" and not drafts(model.parent)
