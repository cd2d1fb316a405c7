"""Running a problem's tests. The solution runs in another process, and never sees them or the verdict."""

from __future__ import annotations

import json
import signal
import sys
from types import ModuleType

from .confinement import confine, give_verdict
from .remote import Solution
from .session import TestSession

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def main() -> None:
    seconds = confine()
    solution = Solution()  # It forks before the tests are read, so they are not in its memory.
    job = json.loads(sys.stdin.buffer.readline())
    sys.stdout = sys.stderr = solution.discarded_output
    session = TestSession(solution, seconds)
    signal.signal(signal.SIGALRM, lambda *_: give_verdict(False, f"It took more than {seconds:g} s."))
    session.restart_clock()
    try:
        names = _set_up(job, session)
        scripts = [compile(part.get("script", ""), "tests", "exec") for part in job["parts"]]
    except Exception as error:
        give_verdict(None, f"The tests cannot run: {type(error).__name__}: {error}")
    try:
        found = _load(job, solution)
        for session.part, part in enumerate(job["parts"]):
            if "script" in part:
                names.update({name: found[name] for name in part["names"]})
                session.run_script(scripts[session.part], names)
            else:
                from .calls import run_calls

                run_calls(part, session)
            session.restart_clock()
    except BaseException as error:
        session.fail(error)
    give_verdict(True)


def _set_up(job: dict[str, Any], session: TestSession) -> dict[str, Any]:
    """Return the namespace of the scripts, which run as `__main__`. Test frameworks load only if they are named."""
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module).update(__tests__=session, __file__="tests.py")
    sys.argv = ["tests.py"]
    source = "\n".join([job["setup"], *(part.get("script", "") for part in job["parts"])])
    if "pytest" in source:
        from . import pytest_api

        sys.modules["pytest"] = pytest_api
    if "unittest" in source:
        from .unittest_runner import report_failures

        report_failures(session)
    exec(job["setup"], vars(module))
    return vars(module)


def _load(job: dict[str, Any], solution: Solution) -> dict[str, Any]:
    """Run the solution's code, and return what the scripts take from it."""
    if job["leetcode_imports"] or job["preamble"]:
        wanted = [name for name in job["names"] if name not in job["node_classes"]]
        solution.ask("prepare", job["leetcode_imports"], job["preamble"], wanted)
    for source in filter(None, job["sources"]):
        solution.ask("run", source)
    has_script = any("script" in part for part in job["parts"])
    found = {name: solution.find(name) for name in job["names"]} if has_script else {}
    for name in job["modules"]:
        module = sys.modules[name] = ModuleType(name)
        vars(module).update(found)
    solution.node_classes = job["node_classes"]
    return found
