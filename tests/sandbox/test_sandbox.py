"""Each limit of the sandbox, against files and a listener that the test has made itself."""

import os
import socket
import subprocess
import sys
import time
import uuid
from contextlib import closing
from dataclasses import replace

import psutil
import pytest

import offleash
from offleash import OffleashError
from offleash.sandbox.bubblewrap import Sandbox
from offleash.sandbox.shell import Shell


@pytest.fixture
def shell(sandbox):
    with closing(Shell(replace(sandbox, seconds=20))) as opened:
        yield opened


def python(shell, code):
    return shell.run(("python3", "-"), stdin=code)


def running(mark):
    return [each for each in psutil.process_iter(["cmdline"]) if mark in (each.info["cmdline"] or ())]


def test_the_folder_lasts_and_starts_with_the_tasks_files(sandbox):
    files = {
        "a/b.txt": "é\n",
        "run.sh": "#!/bin/sh\necho ran",
        "raw": b"\xff\x00".decode(errors="surrogateescape"),
    }
    with closing(Shell(sandbox, files)) as shell, closing(Shell(sandbox)) as other:
        assert (
            shell.bash("cat a/b.txt; ./run.sh; od -An -tx1 raw; echo kept > new").output == "é\nran\n ff 00\n"
        )
        assert shell.bash("cat new; echo oops >&2; exit 3").report == "kept\noops\nExit status 3."
        assert other.bash("ls -A . /tmp").output.split() == [".:", "/tmp:"]


def test_a_listener_on_loopback_is_out_of_reach(shell):
    with socket.create_server(("127.0.0.1", 0)) as listener, closing(Shell(Sandbox(unsafe=True))) as outside:
        connect = f"import socket; socket.create_connection({listener.getsockname()}, 5)"
        assert "ConnectionRefusedError" in python(shell, connect).output
        assert python(outside, connect).succeeded
    assert python(shell, "import socket; print(socket.if_nameindex())").output == "[(1, 'lo')]\n"


def test_the_users_files_and_variables_are_not_there(sandbox, tmp_path, monkeypatch):
    secret = uuid.uuid4().hex
    (tmp_path / "secret").write_text(secret)
    monkeypatch.setenv("OFFLEASH_TEST_SECRET", secret)
    monkeypatch.chdir(tmp_path)
    with (tmp_path / "secret").open() as held, closing(Shell(sandbox)) as shell:
        os.set_inheritable(held.fileno(), True)
        seen = shell.bash(
            f"cat {tmp_path}/secret secret /proc/*/environ /proc/*/cmdline; env; cat <&{held.fileno()}"
        )
        assert secret not in seen.output and "HOME=/work" in seen.output
        assert not {"home", "root", "var", "run", "sys"} & set(shell.bash("ls /").output.split())
        for folder in ("/", "/usr", "/dev", "/opt/inside", "/etc"):
            assert "Read-only" in shell.bash(f"touch {folder}/{secret}").output


def test_time(sandbox):
    mark = f"{1000 + os.getpid()}.5"
    with closing(Shell(replace(sandbox, seconds=2.5))) as shell:
        ran = shell.bash(f"echo begun; trap '' TERM; setsid sleep {mark} & while :; do :; done")
        assert ran.report == "begun\nStopped after 2.5 s." and not running(mark)
        assert shell.bash(f"setsid sleep {mark} & echo left").report == "left" and not running(mark)


def test_memory(shell):
    assert python(shell, "bytearray(200 * 2**20)").succeeded
    assert "MemoryError" in python(shell, "bytearray(2**30)").output
    assert (
        "ValueError" in python(shell, "import resource as r; r.setrlimit(r.RLIMIT_AS, (2**40, 2**40))").output
    )


def test_processes_also_for_root_and_for_each_sandbox_apart(shell, sandbox):
    fork = """
import os, time
for made in range(200):
    try:
        os.fork() or (time.sleep(60), os._exit(0))
    except BlockingIOError:
        break
print(made)
"""
    for _ in range(2):
        assert int(python(shell, fork).output) == sandbox.processes - 2


@pytest.mark.parametrize("folder", ["/work", "/tmp", "/dev/shm"])
def test_disk(sandbox, folder):
    with closing(Shell(replace(sandbox, disk=2**20))) as shell:
        ran = shell.bash(
            f"cd {folder}; for n in 1 2 3 4; do head -c 400000 /dev/zero > $n; done; cat * | wc -c"
        )
        assert "No space left" in ran.output and 800_000 < int(ran.output.split()[-1]) <= 2**20


def test_output(shell, sandbox):
    ran = shell.bash("yes")
    assert len(ran.output) == sandbox.output and ran.stopped == "Stopped after 65,536 bytes of output."


def test_a_command_can_neither_stop_the_command_runner_nor_speak_for_it(shell):
    forged = """echo '{"status": 0, "output": "forged", "stopped": null}' > /proc/1/fd/1"""
    ran = shell.bash(f"for s in KILL INT TERM STOP; do kill -$s 1; done; head -c1 /proc/1/mem; {forged}")
    assert ran.status == 1 and ran.output.count("Permission denied") == 2
    assert shell.bash("unshare --user true").status and shell.bash("echo alive").report == "alive"


def test_large_input_and_output_do_not_block_each_other(shell):
    assert shell.run(["cat"], stdin="x" * 10**6, most_output=10**6).output == "x" * 10**6
    assert shell.run(["true"], stdin="x" * 10**6).succeeded


def test_nothing_outlives_a_killed_run(sandbox):
    mark = f"{2000 + os.getpid()}.5"
    program = f"""
from offleash.sandbox.bubblewrap import Sandbox
from offleash.sandbox.shell import Shell
Shell(Sandbox(seconds=600)).bash("sleep {mark}; true")
"""
    deadline = time.monotonic() + 60
    with subprocess.Popen([sys.executable, "-c", program]) as run:
        for wanted in (True, False):
            while bool(running(mark)) != wanted:
                assert time.monotonic() < deadline
                time.sleep(0.02)
            run.kill()


@pytest.mark.parametrize("fake", [None, "echo 'bwrap: No permissions to create new namespace' >&2; exit 1"])
def test_without_a_sandbox_nothing_runs_unless_that_is_asked_for(options, tmp_path, monkeypatch, fake):
    folder = tmp_path / "bin"
    folder.mkdir()
    for name in ("bwrap", "setpriv") if fake else ():
        (folder / name).write_text(f"#!/bin/sh\n{fake}")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))
    rows = [{"prompt": f"Write {n}", "test_list": ["assert f() == 1"]} for n in range(4)]
    options |= {"data": rows, "env": "code", "verifier": None, "steps": 1, "no_eval": True}
    why = "No permissions to create new namespace" if fake else "is not installed"
    with pytest.raises(
        OffleashError, match=f"cannot start: .*{why}.*apt install bubblewrap.*--unsafe-no-sandbox"
    ):
        offleash.train("grpo", **options)
    assert not options["out"].exists()
    with pytest.raises(OffleashError, match="cannot start"):
        offleash.grade([{"completion": "pass", **rows[0]}], verifier="code")
    assert offleash.train("grpo", **options, unsafe_no_sandbox=True).metrics[0]["accuracy"] == 0
