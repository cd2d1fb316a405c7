"""The built-in tasks generate their problems from a seed.

A hash of what a problem asks assigns it to the train or test split, so the two are disjoint for any seeds.
"""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from random import Random
from typing import Any

from offleash.data.generators.bugs import bugs, purpose_of
from offleash.data.generators.countdown import countdown, puzzles
from offleash.data.generators.gym import reasoning_gym
from offleash.data.generators.sums import sums
from offleash.data.generators.terminal_tasks import chores
from offleash.data.generators.word_problems import WORD_PROBLEM_DEFAULTS, word_problems
from offleash.data.problems import problem_id
from offleash.errors import OffleashError
from offleash.lab.worlds import world_named
from offleash.records.problem import Problem, ProblemSet
from offleash.records.seeds import digest

Rows = Iterator[dict[str, Any]]

_TEST_SHARE = 8  # One problem in this many belongs to the test split.
_PATIENCE = 2000  # A task counts as exhausted after this many rows in a row give no new problem.


def arithmetic(seed: int, digits: int = 2, terms: int = 2, operators: str = "+-") -> Rows:
    if not (1 <= digits <= 30 and 2 <= terms <= 30 and operators and set(operators) <= set("+-*")):
        raise ValueError("digits is 1 to 30, terms 2 to 30, and operators some of +-*")
    random = Random(seed)
    while True:
        numbers = [random.randrange(10 ** (digits - 1), 10**digits) for _ in range(terms)]
        text, summands = str(numbers[0]), [numbers[0]]
        for number in numbers[1:]:
            sign = random.choice(operators)
            text += f" {sign} {number}"
            summands.append(summands.pop() * number if sign == "*" else int(f"{sign}{number}"))
        yield {"question": f"What is {text}?", "answer": str(sum(summands))}


def _gym_rows(task: str, seed: int, **options: Any) -> Rows:
    # reasoning-gym seeds problem i with seed + i, so near seeds would share most of their problems.
    start = Random(seed).randrange(2**31)
    dataset = reasoning_gym(task).create_dataset(task, seed=start, size=2**30, **options)
    return (dataset[index] for index in itertools.count())


@dataclass(frozen=True)
class _Task:
    rows: Callable[..., Rows]
    verifier: str
    instruction: str | None
    demonstration: str
    splits_itself: bool = False
    """`rows` then takes the split as its first argument."""
    environment: str | None = None
    asks: Callable[[dict[str, Any]], str] | None = None
    """Returns a row's instruction, where rows with different ids can share an instruction and its solution."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Settings that apply where the user gives none. Under "recipes" are those of single recipes, by name."""


_TAGGED = "Give the final {} between <answer> and </answer>."
_SUMS_DEFAULTS = {
    "raw_prompts": True,
    "stop_token": ["\n"],
    "max_new_tokens": 8,
    "precision": "float32",  # Exact probabilities need it.
    "group_size": 32,
    "lr": 5e-6,
    "warmup_steps": 3,
}
_TASKS = {
    "sums": _Task(sums, "verbatim", None, "{answer}", splits_itself=True, defaults=_SUMS_DEFAULTS),
    "arithmetic": _Task(arithmetic, "math", None, "The answer is {answer}."),
    "word-problems": _Task(word_problems, "math", None, "{solution}", True, defaults=WORD_PROBLEM_DEFAULTS),
    "terminal": _Task(chores, "terminal", None, "", environment="terminal", asks=itemgetter("question")),
    "bugfix": _Task(bugs, "code", None, "", environment="bugfix", asks=purpose_of),
    "countdown-code": _Task(puzzles, "countdown", None, "{solution}", environment="countdown-code"),
    "countdown": _Task(countdown, "countdown", _TAGGED.format("expression"), "<answer>{solution}</answer>"),
}


def generate_problems(
    name: str, *, split: str, size: int, seed: int = 0, options: Mapping[str, Any]
) -> ProblemSet:
    """Up to `size` distinct problems, of the "train" or "test" split."""
    task = _task(name)
    rows = partial(task.rows, split) if task.splits_itself else task.rows
    problems: dict[str, Problem] = {}
    repeats = 0
    try:
        for row in rows(seed, **options):
            key = problem_id(row["question"], row["answer"])
            key = digest(key, row["files"]) if "files" in row else key
            split_key = digest(task.asks(row)) if task.asks else key
            belongs = task.splits_itself or (int(split_key, 16) % _TEST_SHARE == 0) == (split == "test")
            if key in problems or not belongs:
                repeats += 1
            else:
                demonstration = None if row["answer"] is None else task.demonstration.format_map(row)
                origin = f"{name}, problem {len(problems) + 1}"
                problems[key] = Problem(key, row["question"], row["answer"], demonstration, row, origin)
                repeats = 0
            if len(problems) == size or repeats == _PATIENCE:
                break
    except (TypeError, ValueError, AssertionError) as error:
        known = [option for option in inspect.signature(rows).parameters if option not in ("seed", "options")]
        listing = f" Its options are {', '.join(known)}." if known else ""
        raise OffleashError(
            f"--task-option {dict(options)} does not suit {name}: {error}.{listing}"
        ) from None
    if not problems:
        raise OffleashError(f"With these options {name} has no {split} problems. Widen --task-option.")
    notes = (f"{name} has only {len(problems):,} distinct {split} problems.",) if len(problems) < size else ()
    return ProblemSet(name, tuple(problems.values()), task.verifier, task.instruction, notes)


def environment_of(name: str) -> str | None:
    return _task(name).environment


def defaults_of(name: str, model: object) -> Mapping[str, Any]:
    """A world's defaults suit only its own model, with its size and its tokens."""
    if world := world_named(name):
        return world.defaults if world_named(model) is world else {}
    return _task(name).defaults


def _task(name: str) -> _Task:
    if world := world_named(name):
        return _Task(world.rows, world.name, None, "{solution}", splits_itself=True)
    if name.startswith("gym:"):
        rows = partial(_gym_rows, name.removeprefix("gym:"))
        return _Task(rows, name, _TAGGED.format("answer"), "<answer>{answer}</answer>")
    if name.lower() not in _TASKS:
        raise OffleashError(
            f"There is no task {name!r}. Give --task {', '.join(_TASKS)}, gym:NAME or lab:NAME."
        )
    return _TASKS[name.lower()]
