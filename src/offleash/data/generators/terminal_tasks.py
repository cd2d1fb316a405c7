"""Generating the built-in terminal tasks, which are small file operations, from a seed."""

from collections.abc import Callable, Iterator, Mapping
from random import Random
from typing import Any, NamedTuple

_WORDS = (
    *("amber", "birch", "cedar", "delta", "ember", "flint", "grove", "heron", "ivory", "jade"),
    *("kelp", "lotus", "maple", "nectar", "olive", "pearl", "quartz", "reed", "slate", "thyme"),
)
_CHECK = """#!python
import os
for path, wanted in {expected!r}.items():
    if wanted is None:
        assert not os.path.lexists(path), f"{{path}} should not exist"
    else:
        assert os.path.isfile(path), f"{{path}} is missing"
        assert open(path).read().strip() == wanted.strip(), f"{{path}} has the wrong content"
"""


class _Chore(NamedTuple):
    question: str
    files: Mapping[str, str]
    changes: Mapping[str, str | None]
    """Each changed path's new text, or None if it must be gone. Other files must not change."""
    solution: str


def _lines(values: Any) -> str:
    return "".join(f"{value}\n" for value in values)


def _create(random: Random) -> _Chore:
    name, word = random.sample(_WORDS, 2)
    return _Chore(
        f"Create the file {name}.txt with the word {word} in it.",
        {},
        {f"{name}.txt": word},
        f"echo {word} > {name}.txt",
    )


def _move(random: Random) -> _Chore:
    name, folder, word = random.sample(_WORDS, 3)
    question = f"Move {name}.txt into a new folder called {folder}."
    changes = {f"{name}.txt": None, f"{folder}/{name}.txt": word}
    return _Chore(question, {f"{name}.txt": word}, changes, f"mkdir {folder} && mv {name}.txt {folder}")


def _delete(random: Random) -> _Chore:
    doomed, kept = random.sample(("log", "tmp", "bak", "txt", "csv"), 2)
    files = {
        f"{name}.{(doomed, kept)[index % 2]}": name for index, name in enumerate(random.sample(_WORDS, 5))
    }
    changes = dict.fromkeys(path for path in files if path.endswith(doomed))
    return _Chore(f"Delete every .{doomed} file here, and nothing else.", files, changes, f"rm *.{doomed}")


def _count(random: Random) -> _Chore:
    name, word, *others = random.sample(_WORDS, 5)
    lines = [word, *random.choices((word, *others), k=random.randint(10, 60))]
    question = f"Write the number of lines of {name}.txt that hold the word {word} into count.txt."
    changes = {"count.txt": str(lines.count(word))}
    return _Chore(question, {f"{name}.txt": _lines(lines)}, changes, f"grep -c {word} {name}.txt > count.txt")


def _sort(random: Random) -> _Chore:
    name, numbers = random.choice(_WORDS), random.choices(range(1, 120), k=25)
    question = f"Write the distinct numbers of {name}.txt into sorted.txt, smallest first and one to a line."
    changes = {"sorted.txt": _lines(sorted(set(numbers)))}
    return _Chore(question, {f"{name}.txt": _lines(numbers)}, changes, f"sort -nu {name}.txt > sorted.txt")


def _find(random: Random) -> _Chore:
    word, *names = random.sample(_WORDS, 7)
    files = {f"notes/{name}.txt": f"{name}\n" for name in names} | {f"notes/{names[0]}.txt": f"{word}\n"}
    question = (
        f"One file in notes holds the word {word}. Write its path, such as notes/x.txt, into found.txt."
    )
    changes = {"found.txt": f"notes/{names[0]}.txt"}
    return _Chore(question, dict(sorted(files.items())), changes, f"grep -rl {word} notes > found.txt")


_KINDS: dict[str, Callable[[Random], _Chore]] = {
    kind.__name__[1:]: kind for kind in (_create, _move, _delete, _count, _sort, _find)
}


def is_chore(row: Mapping[str, Any]) -> bool:
    """Return whether a row was generated here. Its instruction then decides its solution, whatever its files."""
    return row.get("kind") in tuple(_KINDS) and str(row["check"]).startswith(_CHECK.partition("{")[0])


def chores(seed: int, kinds: str = ",".join(_KINDS)) -> Iterator[dict[str, Any]]:
    chosen = [kind.strip().lower() for kind in str(kinds).split(",")]
    if not set(chosen) <= _KINDS.keys():
        raise ValueError(f"kinds is some of {','.join(_KINDS)}")
    random = Random(seed)
    while True:
        chore = _KINDS[kind := random.choice(chosen)](random)
        yield {
            "question": chore.question,
            "answer": None,
            "kind": kind,
            "files": dict(chore.files),
            "check": _CHECK.format(expected={**chore.files, **chore.changes}),
            "solution": chore.solution,
        }
