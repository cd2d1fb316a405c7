"""Running a solution against a suite in the sandbox, up to the first test that it fails."""

from contextlib import closing
from typing import Any

from offleash.grading.suites.instrument import instrumented
from offleash.grading.suites.showing import HIDDEN, LONGEST_SHOWN, call_failure, script_failure
from offleash.grading.suites.starter import whole_program
from offleash.grading.suites.tolerance import FLOAT_NOISE, Tolerance, same_output
from offleash.grading.suites.types import Calls, Runs, Script, Suite
from offleash.sandbox.process import Sandbox, SandboxProcess
from offleash.sandbox.shell import Shell

_NEARLY_ZERO = 1e-12
_COMMAND = ("python3", "solution.py")


def run_suite(code: str, suite: Suite, sandbox: Sandbox) -> tuple[bool | None, str]:
    """Return whether the code passed, or None if the tests cannot tell, and the feedback."""
    return _run_program(code, suite, sandbox) if suite.uses_stdin else _run_functions(code, suite, sandbox)


def _run_functions(code: str, suite: Suite, sandbox: Sandbox) -> tuple[bool | None, str]:
    try:
        parts = [_job_of(part, suite) for part in suite.parts if not isinstance(part, Runs)]
    except RecursionError:
        return None, "The tests are nested too deeply."
    job = {
        "parts": parts,
        "setup": suite.setup,
        "preamble": suite.preamble,
        "sources": [suite.stub, whole_program(suite.stub, code)],
        "modules": suite.modules,
        "names": suite.names,
        "node_classes": suite.node_classes,
        "leetcode_imports": suite.leetcode_imports,
    }
    calls = sum(len(part.cases) for part in suite.parts if isinstance(part, Calls))
    with closing(SandboxProcess(sandbox, "test_runner")) as process:
        result = process.ask(job, time_limits=len(parts) + calls)
    if result is None:
        return False, "It took too long, or brought the sandbox down."
    if result["part"] is None:
        return result["passed"], result["why"]
    part = suite.parts[result["part"]]
    if isinstance(part, Calls):
        return False, call_failure(part, result["where"][0], result["why"])
    assert isinstance(part, Script)
    return False, script_failure(part, result["where"], result["why"])


def _job_of(part: Script | Calls, suite: Suite) -> dict[str, Any]:
    if isinstance(part, Script):
        return {"script": instrumented(part.text, suite.entry_point), "names": part.names}
    tolerance = suite.tolerance or Tolerance()
    return {
        "function": part.function,
        "cases": [(case.arguments, case.keywords, case.expected) for case in part.cases],
        "wrapped": part.wrapped,
        "absolute": max(float(tolerance.absolute), _NEARLY_ZERO),
        "relative": float(max(tolerance.relative, FLOAT_NOISE)),
    }


def _run_program(code: str, suite: Suite, sandbox: Sandbox) -> tuple[bool, str]:
    """Outputs are compared here, so the expected one never enters the sandbox."""
    with closing(Shell(sandbox, {"solution.py": code.encode(errors="replace").decode()})) as shell:
        for part in suite.parts:
            assert isinstance(part, Runs)
            for index, (given, wanted) in enumerate(part.cases):
                room = 8 * len(wanted.encode(errors="replace"))  # A decimal may be printed in full.
                ran = shell.run(_COMMAND, stdin=given, errors=False, most_output=room)
                if ran.succeeded and same_output(ran.output, wanted, suite.tolerance):
                    continue
                if not part.shows(index, len(part.cases)):
                    return False, HIDDEN
                if ran.status:
                    ran = shell.run(
                        _COMMAND, stdin=given
                    )  # The rerun captures standard error for the feedback.
                shown = (text[-LONGEST_SHOWN:] for text in (given, wanted, ran.report))
                return False, "On the input\n{}\nit should print\n{}\nbut gave\n{}".format(*shown)
    return True, ""
