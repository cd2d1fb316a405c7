"""The sandbox leaves out the folder in which Docker images keep a project."""

from contextlib import closing
from pathlib import Path

from offleash.sandbox import system
from offleash.sandbox.shell import Shell


def test_the_projects_folder_under_usr_is_empty(sandbox, monkeypatch):
    # A test cannot write to /usr/src, so a folder that always has files stands in for it.
    monkeypatch.setattr(system, "HIDDEN", "/usr/share")
    assert any(Path("/usr/share").iterdir())
    with closing(Shell(sandbox)) as shell:
        listed = shell.run(("sh", "-c", "ls -A /usr/share && ! touch /usr/share/new 2>/dev/null"))
    assert (listed.status, listed.output) == (0, "")


def test_it_cannot_be_listed_in_any_form(sandbox, each_sandbox):
    with closing(Shell(sandbox)) as shell:
        listed = shell.bash("ls -A /usr/src")
        assert shell.bash("ls /usr/share").succeeded
    assert "denied" in listed.output if each_sandbox == "landlock" else listed.report == "No output."
