"""Checking, on a sample of the suites as problems load, that a solution that does nothing fails."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from offleash.errors import OffleashError
from offleash.grading.suites.reading import LAYOUTS, read_suite, suite_of
from offleash.grading.suites.running import run_suite
from offleash.grading.suites.types import Suite, UnusableTests
from offleash.records.problem import AnyProblemSet, Problem
from offleash.sandbox.process import Sandbox

SAMPLE_SIZE = 20
_MOST_SECONDS = 3
_IDLE_FUNCTION = "def {}(*arguments, **keywords): pass"
_IDLE_CLASS = """class {}:
    def __init__(self, *arguments, **keywords): pass
    def __getattr__(self, name): return lambda *arguments, **keywords: None"""


def with_tests(problems: AnyProblemSet) -> AnyProblemSet:
    kept, skipped, reason = [], [], ""
    for problem in problems.problems:
        try:
            suite = read_suite(problem.columns, problem.prompt)
        except UnusableTests as error:
            suite, reason = None, reason or f" {problem.origin}: {error}"
        if suite:
            kept.append(problem)
        else:
            skipped.append(problem)
    if not kept:
        raise OffleashError(
            f"No row of {problems.name} has tests that can run (its columns: {', '.join(skipped[0].columns)})."
            f"{reason} Give each row {LAYOUTS}."
        )
    if not skipped:
        return problems
    note = (
        f"Skipped {len(skipped):,} row{'s' * (len(skipped) > 1)} without tests (first: {skipped[0].origin})."
    )
    return replace(problems, problems=tuple(kept), notes=(*problems.notes, note + reason))


def check_empty_solution_fails(problems: AnyProblemSet, sandbox: Sandbox, workers: int) -> AnyProblemSet:
    """Note the sampled suites that pass an empty solution or cannot run. Raise an error if either is a majority."""
    count = min(SAMPLE_SIZE, len(problems.problems))
    sample = [problems.problems[index * len(problems.problems) // count] for index in range(count)]
    sandbox = replace(sandbox, seconds=min(sandbox.seconds, _MOST_SECONDS))

    def attempt(problem: Problem) -> tuple[bool | None, str]:
        suite = suite_of(problem.columns, problem.prompt)
        assert suite
        return run_suite(_idle_solution(suite), suite, sandbox)

    with ThreadPoolExecutor(workers) as threads:
        results = list(zip(sample, threads.map(attempt, sample), strict=True))
    weak = [problem for problem, (passed, _) in results if passed]
    broken = [(problem, why) for problem, (passed, why) in results if passed is None]
    findings = []
    tried = f"of {count} sampled test suites of {problems.name}"
    if weak:
        finding = f"A solution that does nothing passes {len(weak)} {tried}: {_origins(weak)}."
        findings.append((len(weak), f"{finding} Give them tests that check a result, or remove them."))
    if broken:
        finding = f"No grade comes from {len(broken)} {tried}: {_origins([each for each, _ in broken])}."
        remedy = "Install what they import for the system's python3, mend them or remove them."
        findings.append((len(broken), f"{finding} {broken[0][1].rstrip('.')}. {remedy}"))
    for affected, finding in findings:
        if 2 * affected > count:
            raise OffleashError(finding)
    notes = [finding for _, finding in findings if finding not in problems.notes]
    return replace(problems, notes=(*problems.notes, *notes))


def _idle_solution(suite: Suite) -> str:
    return "\n".join(
        (_IDLE_CLASS if name[0].isupper() else _IDLE_FUNCTION).format(name) for name in suite.names
    )


def _origins(problems: Sequence[Problem]) -> str:
    return "; ".join(problem.origin or problem.id for problem in problems)
