"""Users' code can neither hang a command nor end it with status 0."""

import asyncio
import multiprocessing
import signal
import subprocess
import sys
import threading
import time

import pytest

import offleash
from offleash import OffleashError
from offleash.environments.toolbox import Tool
from offleash.errors import Terminated
from offleash.grading.verifiers.base import Attempt
from offleash.grading.verifiers.functions import UserFunction
from offleash.overthinking_audit.trace import ReasoningTrace
from offleash.overthinking_audit.user_patterns import with_patterns
from offleash.records.problem import Problem
from offleash.training.executor import executor
from offleash.training.interrupts import Interrupts
from offleash.user_code.calling import load, running
from offleash.user_code.time_limit import time_limit

ROWS = [{"answer": "1", "completion": "1"}] * 2


def sleeps(completions):
    time.sleep(600)


def spins(completions):
    while True:
        pass


def gives_up(solution_str):
    try:
        time.sleep(600)
    except BaseException:
        return 0


async def waits(completions):
    await asyncio.sleep(600)


async def blocks(completions):
    time.sleep(600)


@pytest.mark.parametrize("function", [sleeps, spins, gives_up, waits, blocks])
def test_a_function_that_never_returns_is_named(function):
    async def sound(completions):
        return [1, 1]

    with (
        pytest.raises(OffleashError, match=f"{function.__name__} did not return within 0.05 seconds"),
        time_limit(0.05),
    ):
        UserFunction(function)([Attempt(Problem("", "Q", "1"), "1")])
    assert offleash.grade(ROWS, verifier=sound).correct == 2


def test_a_tool_on_another_thread_is_left_behind():
    released = threading.Event()

    def search() -> str:
        return str(released.wait())

    with time_limit(0.05), executor(2) as submit:
        with pytest.raises(OffleashError, match="The tool search did not return"):
            submit(lambda: Tool(search)({})).result()
        released.set()


def test_the_limit_holds_for_a_command_on_another_thread():
    def command():
        with time_limit(0.05), running("The function spins"):
            spins([])

    with executor(2) as submit, pytest.raises(OffleashError, match="spins did not return"):
        submit(command).result()


def test_an_expression_that_backtracks_without_end_is_named():
    detect = with_patterns("slow=(a+)+b")["slow"]
    with time_limit(0.05), pytest.raises(OffleashError, match="The pattern slow did not return"):
        detect(ReasoningTrace(f"<think>{'a' * 99}</think>"))


def test_a_signal_that_users_code_swallows_still_stops_the_run():
    with time_limit(0), Interrupts(print).listening(), pytest.raises(Terminated), running("The function"):
        try:  # noqa: SIM105
            signal.raise_signal(signal.SIGTERM)
        except BaseException:
            pass


def test_a_function_may_use_signals_and_terminate_its_forks():
    def ring(number, frame):
        raise TimeoutError

    with time_limit(0), Interrupts(print).listening(), running("The function"):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
        child.start()
        previous = signal.signal(signal.SIGALRM, ring)
        threading.Timer(0.2, child.terminate).start()
        signal.setitimer(signal.ITIMER_REAL, 1.6)  # The watchdog would have stepped in by then.
        with pytest.raises(TimeoutError):
            time.sleep(600)
        signal.signal(signal.SIGALRM, previous)
        child.kill()


def test_nothing_of_the_limit_stays_in_the_process():
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGVTALRM)]
        return handlers, signal.getitimer(signal.ITIMER_VIRTUAL)[0], set(threading.enumerate())

    before = state()
    with time_limit(5), running("The function"):
        pass
    after = state()
    assert after[:2] == before[:2] and after[2] <= before[2]


HANGING = """
import sys, threading
from offleash.user_code.time_limit import time_limit
from offleash.user_code.calling import running
from offleash.training.interrupts import Interrupts

def holds_the_gil():
    print("hanging", flush=True)
    sum(range(10**14))

def retries():
    print("hanging", flush=True)
    while True:
        try:
            threading.Event().wait()
        except:
            pass

with time_limit(float(sys.argv[2])), Interrupts(print).listening(lambda: print("saved", flush=True)):
    with running("The function f"):
        globals()[sys.argv[1]]()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "number", "ending"),
    [
        ("retries", None, (2, "saved\n")),
        ("retries", signal.SIGTERM, (143, "saved\n")),
        ("retries", signal.SIGINT, (130, "saved\n")),
        ("holds_the_gil", None, (1, "")),
    ],
)
def test_a_call_that_no_exception_can_end_is_named_and_ends_the_process(how, number, ending):
    command = [sys.executable, "-c", HANGING, how, "0" if number else "0.5"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "hanging\n"
        if number:
            time.sleep(0.3)
            process.send_signal(number)
        out, err = process.communicate()
    assert (process.returncode, out) == ending
    assert ("The function f" if out else "in holds_the_gil") in err


def exits(completions):
    sys.exit(0)


async def exits_later(solution_str):
    sys.exit(0)


@pytest.mark.parametrize("function", [exits, exits_later])
def test_sys_exit_in_a_function_is_an_error(function):
    with pytest.raises(OffleashError, match=rf"{function.__name__} tried to end.*test_time_limit.py, line"):
        offleash.grade(ROWS, verifier=function)


def test_sys_exit_in_a_tool_or_while_a_file_loads_is_an_error(tmp_path):
    def leave() -> str:
        sys.exit(0)

    with pytest.raises(OffleashError, match="The tool leave tried to end the program"):
        Tool(leave)({})
    (tmp_path / "r.py").write_text("raise SystemExit(0)\n")
    with pytest.raises(OffleashError, match=r"r.py tried to end the program.*line 1"):
        load(f"{tmp_path}/r.py:f")


def test_a_forked_child_can_exit_as_python_does():
    program = """
import os, sys
from offleash.user_code.time_limit import time_limit, timed
with time_limit(60), timed("f"):
    if not (child := os.fork()):
        sys.exit(0)
    sys.exit(os.waitpid(child, 0)[1])
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=30, check=False).returncode == 0
