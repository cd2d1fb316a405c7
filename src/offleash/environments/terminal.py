"""In `--env terminal`, the model runs shell commands in a scratch folder, and a check then grades the result."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePosixPath

from offleash.data.generators.terminal_tasks import is_chore
from offleash.data.problems import filter_problems
from offleash.environments.base import Episode, Sandboxed, from_user
from offleash.errors import OffleashError
from offleash.grading.verifiers.base import Verdict
from offleash.records.columns import structured
from offleash.records.problem import Message, Problem, ProblemSet
from offleash.records.seeds import digest
from offleash.replies.code_blocks import code_blocks
from offleash.sandbox.shell import Shell

MOST_BYTES, MOST_FILES = 16 * 2**20, 1000
_SHELLS = ("bash", "sh", "shell", "")
_INSTRUCTION = (
    "To run commands, reply with one ```bash block, and you will see its output. "
    "When the work is done, reply without one."
)


class Terminal(Sandboxed):
    """Each episode has a shell. The check enters the sandbox only after the last command."""

    name, default_context, max_turns = "terminal", "verifier", 8
    at_once = 128  # Each open episode holds a process, and keeps its folder in memory.

    def pose(self, problems: ProblemSet) -> ProblemSet:
        remedy = "Give --data a folder of tasks, or rows with a `check` and `files`."
        problems = filter_problems(problems, lambda each: bool(each.columns.get("check")), "a check", remedy)
        return replace(problems, problems=tuple(map(_posed, problems.problems)), instruction=_INSTRUCTION)

    def initial_state(self, problem: Problem) -> str:
        return "" if is_chore(problem.columns) else digest(_files(problem), problem.columns["check"])

    def open(self, problem: Problem, seed: int) -> Episode:
        return _Session(Shell(self._sandbox, _files(problem)), str(problem.columns["check"]))

    def verifier_source(self, problem: Problem) -> str:
        return str(problem.columns["check"])


class _Session(Episode):
    def __init__(self, shell: Shell, check: str) -> None:
        self._shell, self._check = shell, check
        self._latest: str | None = None

    def step(self, reply: str) -> list[Message]:
        if not (blocks := code_blocks(reply, _SHELLS)):
            return []
        self._latest = blocks[0]
        return from_user(self._shell.bash(blocks[0]).report)

    def verdict(self) -> Verdict:
        shebang = self._check.partition("\n")[0]
        is_python = shebang.startswith("#!") and "python" in shebang
        ran = (self._shell.hidden_python if is_python else self._shell.bash)(self._check)
        return Verdict(
            ran.succeeded,
            self._latest,
            feedback=None if ran.succeeded else f"The check said: {ran.report[-300:]}",
        )

    def close(self) -> None:
        self._shell.close()


def _posed(problem: Problem) -> Problem:
    """Add the solution as a demonstration, and give the problem an id that covers its files and check.

    Tasks with the same instruction but different files are different tasks.
    """
    identity = digest(problem.id, _files(problem), problem.columns["check"])
    solution = problem.columns.get("solution")
    if isinstance(solution, str) and solution and "```" not in solution and not problem.earlier_replies:
        problem = replace(
            problem, earlier_replies=(f"```bash\n{solution.strip()}\n```",), demonstration="Done."
        )
    return replace(problem, id=identity, answer=None)


def _files(problem: Problem) -> dict[str, str]:
    files = structured(problem.columns.get("files") or {})
    # Parquet gives every row the paths of all, and null for those that it lacks.
    if not isinstance(files, Mapping) or not all(isinstance(text, str | None) for text in files.values()):
        raise OffleashError(f"{problem.origin}: `files` must be a JSON object from each path to its text.")
    files = {path: text for path, text in files.items() if text is not None}
    for path in map(PurePosixPath, files):
        if (
            path.is_absolute()
            or ".." in path.parts
            or not path.name
            or files.keys() & set(map(str, path.parents))
        ):
            raise OffleashError(
                f"{problem.origin}: {str(path)!r} cannot be a file in the task's folder. Rename it."
            )
    if len(files) > MOST_FILES or sum(map(len, files.values())) > MOST_BYTES:
        raise too_large(problem.origin)
    return files


def too_large(origin: str) -> OffleashError:
    return OffleashError(
        f"{origin}: a task may start with {MOST_FILES:,} files and {MOST_BYTES >> 20} MB. Use fewer."
    )
