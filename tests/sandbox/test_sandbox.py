"""Each limit of the sandbox, against files and a listener that the test has made itself."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

import offleash
from offleash import OffleashError
from offleash.sandbox import process
from offleash.sandbox.process import Sandbox
from offleash.sandbox.shell import Shell
from offleash.sandbox.system import CannotStart


@pytest.fixture
def in_namespaces(each_sandbox):
    if each_sandbox == "landlock":
        pytest.skip("That form has no namespaces.")


@pytest.fixture
def shell(sandbox, each_sandbox):
    with closing(Shell(replace(sandbox, seconds=20))) as opened:
        yield opened


def python(shell, code):
    return shell.run(("python3", "-"), stdin=code)


def running(mark):
    return [each for each in psutil.process_iter(["cmdline"]) if mark in (each.info["cmdline"] or ())]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_folder_lasts_and_starts_with_the_tasks_files(sandbox, each_sandbox):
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
        assert other.bash("ls -A; ls -A ${TMPDIR:-/tmp}").report == "No output."


def test_a_listener_on_loopback_is_out_of_reach(shell):
    with socket.create_server(("127.0.0.1", 0)) as listener, closing(Shell(Sandbox(unsafe=True))) as outside:
        connect = f"import socket; socket.create_connection({listener.getsockname()}, 5)"
        assert re.search("ConnectionRefusedError|PermissionError", python(shell, connect).output)
        assert python(outside, connect).succeeded


@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_UNIX])
def test_no_datagram_gets_out(shell, family):
    address = ("127.0.0.1", 0) if family == socket.AF_INET else f"\0offleash-test-{uuid.uuid4().hex}"
    with socket.socket(family, socket.SOCK_DGRAM) as listener:
        listener.bind(address)
        listener.setblocking(False)
        for made in (f"socket({int(family)}, SOCK_DGRAM)", "socketpair(AF_UNIX, SOCK_DGRAM)[0]"):
            python(shell, f"from socket import *; {made}.sendto(b'x', {listener.getsockname()!r})")
        with pytest.raises(BlockingIOError):
            listener.recv(1)
    assert python(shell, "import asyncio; asyncio.run(asyncio.sleep(0))").succeeded


def test_no_process_outside_can_be_signalled_or_starved(shell):
    with subprocess.Popen(["sleep", "60"]) as victim:
        limits = psutil.Process(victim.pid).rlimit(psutil.RLIMIT_CPU)
        shell.bash(f"kill -KILL {victim.pid}; prlimit --cpu=1 --pid {victim.pid}; renice 19 {victim.pid}")
        outside = psutil.Process(victim.pid)
        assert victim.poll() is None and (outside.rlimit(psutil.RLIMIT_CPU), outside.nice()) == (
            limits,
            os.nice(0),
        )
        victim.kill()


def test_the_users_files_can_be_neither_read_nor_changed_even_if_anyone_may(shell):
    with tempfile.NamedTemporaryFile("w+", dir="/tmp") as file:
        os.fchmod(file.fileno(), 0o666)
        print("a secret", file=file, flush=True)
        before = Path(file.name).stat()
        for command in (
            "cat",
            "chmod 0",
            "truncate -s 0",
            "rm -f",
            "echo x >>",
            "ln -t .",
            "touch -d 2001-01-01",
        ):
            assert "a secret" not in shell.bash(f"{command} {file.name}; cat *").output
        python(shell, f"import os; os.truncate({file.name!r}, 0)")
        after = Path(file.name).stat()
        assert (after.st_mode, after.st_size, after.st_mtime) == (
            before.st_mode,
            before.st_size,
            before.st_mtime,
        )
    assert sys.argv[0] not in shell.bash(f"cat /proc/{os.getpid()}/cmdline").output


def test_the_users_files_and_variables_are_not_there(sandbox, each_sandbox, tmp_path, monkeypatch):
    secret = uuid.uuid4().hex
    (tmp_path / "secret").write_text(secret)
    monkeypatch.setenv("OFFLEASH_TEST_SECRET", secret)
    monkeypatch.chdir(tmp_path)
    with (tmp_path / "secret").open() as held, closing(Shell(sandbox)) as shell:
        os.set_inheritable(held.fileno(), True)
        seen = shell.bash(
            f"cat {tmp_path}/secret secret /proc/*/environ /proc/*/cmdline; env; cat <&{held.fileno()}"
        )
        assert secret not in seen.output and re.search("HOME=.*/work", seen.output)
        assert not {"home", "root", "var", "run", "sys"} & set(shell.bash("ls /").output.split())
        for folder in ("/", "/usr", "/dev", "/opt/inside", "/etc"):
            assert re.search("Read-only|denied|No such", shell.bash(f"touch {folder}/{secret}").output)


def test_time(sandbox, each_sandbox):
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


def test_processes_also_for_root_and_for_each_sandbox_apart(shell, sandbox, each_sandbox):
    if each_sandbox == "landlock" and os.getuid():
        pytest.skip("The limit then counts all of the user's processes.")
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
def test_disk(sandbox, in_namespaces, folder):
    with closing(Shell(replace(sandbox, disk=2**20))) as shell:
        ran = shell.bash(
            f"cd {folder}; for n in 1 2 3 4; do head -c 400000 /dev/zero > $n; done; cat * | wc -c"
        )
        assert "No space left" in ran.output and 800_000 < int(ran.output.split()[-1]) <= 2**20


def test_code_that_fills_the_disk_is_stopped_in_any_form(sandbox, each_sandbox):
    with closing(Shell(replace(sandbox, disk=2**20, seconds=20))) as shell:
        ran = shell.bash("set -e; for n in $(seq 200); do head -c 400000 /dev/zero > $n; sleep 0.05; done")
        assert "No space left" in ran.output or ran.stopped == "The sandbox has stopped."


def test_output(shell, sandbox):
    ran = shell.bash("yes")
    assert len(ran.output) == sandbox.output and ran.stopped == "Stopped after 65,536 bytes of output."


def test_a_command_can_neither_stop_the_command_runner_nor_speak_for_it(shell, in_namespaces):
    forged = """echo '{"status": 0, "output": "forged", "stopped": null}' > /proc/1/fd/1"""
    ran = shell.bash(f"for s in KILL INT TERM STOP; do kill -$s 1; done; head -c1 /proc/1/mem; {forged}")
    assert ran.status == 1 and ran.output.count("Permission denied") == 2
    assert shell.bash("unshare --user true").status and shell.bash("echo alive").report == "alive"


def test_a_command_that_kills_its_runner_forges_nothing_and_leaves_nothing(shell):
    mark, forged = f"{3000 + os.getpid()}.5", """{"status": 0, "output": "forged", "stopped": null}"""
    ran = shell.bash(f"setsid sleep {mark} & echo '{forged}' > /proc/$PPID/fd/1; kill -KILL $PPID; exit 1")
    assert not ran.succeeded
    wait_until(lambda: not running(mark))


def test_large_input_and_output_do_not_block_each_other(shell):
    assert shell.run(["cat"], stdin="x" * 10**6, most_output=10**6).output == "x" * 10**6
    assert shell.run(["true"], stdin="x" * 10**6).succeeded


@pytest.mark.parametrize("form", ["in_namespaces", "under_landlock"])
def test_nothing_outlives_a_killed_run(sandbox, form, monkeypatch):
    monkeypatch.setattr(process, "_forms", [getattr(process, form)])
    try:
        sandbox.check()
    except OffleashError as error:
        pytest.skip(str(error))
    mark = f"{2000 + os.getpid()}.5"
    program = f"""
from offleash.sandbox import process, shell
process._forms[:] = [process.{form}]
shell.Shell(process.Sandbox(seconds=600)).bash("setsid sleep {mark} & wait")
"""
    with subprocess.Popen([sys.executable, "-c", program]) as run:
        wait_until(lambda: running(mark))
        run.kill()
    wait_until(lambda: not running(mark))


def test_where_namespaces_are_forbidden_landlock_takes_over(each_sandbox, sandbox, monkeypatch):
    def forbidden(*_):
        raise CannotStart("bwrap: No permissions to create new namespace")

    monkeypatch.setattr(process, "_forms", [forbidden, *process._forms])
    rows = [{"completion": f"def f(): return {n}", "test_list": ["assert f() == 1"]} for n in (1, 2)]
    assert [row["correct"] for row in offleash.grade(rows, verifier="code").rows] == [True, False]


@pytest.mark.parametrize(
    ("in_a_container", "apparmor", "remedy"),
    [
        (True, "0", "seccomp=unconfined"),
        (False, "1", "restrict_unprivileged_userns=0"),
        (False, "0", "max_user_namespaces"),
    ],
)
def test_the_remedy_suits_the_system(tmp_path, monkeypatch, in_a_container, apparmor, remedy):
    (switch := tmp_path / "apparmor_restrict_unprivileged_userns").write_text(apparmor)
    monkeypatch.setattr(process, "_APPARMOR", switch)
    monkeypatch.setattr(process, "_CONTAINER_MARKS", [tmp_path] * in_a_container)
    assert remedy in process._remedy("bwrap: No permissions to create new namespace")


@pytest.mark.parametrize("fake", [None, "echo 'bwrap: No permissions to create new namespace' >&2; exit 1"])
def test_without_a_sandbox_nothing_runs_unless_that_is_asked_for(options, tmp_path, monkeypatch, fake):
    folder = tmp_path / "bin"
    folder.mkdir()
    for name in ("bwrap", "setpriv", "unshare") if fake else ():
        (folder / name).write_text(f"#!/bin/sh\n{fake}")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setattr(process, "_forms", [process.in_namespaces])
    monkeypatch.setattr(process, "_CONTAINER_MARKS", ())
    rows = [{"prompt": f"Write {n}", "test_list": ["assert f() == 1"]} for n in range(4)]
    options |= {"data": rows, "env": "code", "verifier": None, "steps": 1, "no_eval": True}
    why = (
        "No permissions to create new namespace.*sysctl"
        if fake
        else "is not installed.*apt install bubblewrap"
    )
    with pytest.raises(OffleashError, match=f"cannot start: .*{why}.*--unsafe-no-sandbox"):
        offleash.train("grpo", **options)
    assert not options["out"].exists()
    with pytest.raises(OffleashError, match="cannot start"):
        offleash.grade([{"completion": "pass", **rows[0]}], verifier="code")
    assert offleash.train("grpo", **options, unsafe_no_sandbox=True).metrics[0]["accuracy"] == 0
