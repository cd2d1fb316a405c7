"""Plant bugs in MBPP's short functions, and write the problems of VARL's study on a real model.

    python studies/plant_bugs.py MBPP.jsonl FOLDER [--kind KIND]

FOLDER gets dev.jsonl, test.jsonl and train.jsonl, which share no function.
"""

import argparse
import json
import re
from pathlib import Path
from random import Random

import offleash

LONGEST, DEVELOPMENT, TEST = 130, 40, 60
SWAPS = {"+": "-", "-": "+", "*": "+", "==": "!=", "<": ">", ">": "<", "max": "min", "min": "max"}


def wrong_operator(code: str, random: Random) -> str | None:
    places = list(re.finditer(r"==|(?<![<>*])[-+*<>](?![=*<>])|\bmax\b|\bmin\b", code))
    if not places:
        return None
    place = random.choice(places)
    return code[: place.start()] + SWAPS[place[0]] + code[place.end() :]


def misspelt_name(code: str, random: Random) -> str | None:
    """Double the last letter of a name, somewhere after its first use."""
    names = list(re.finditer(r"\b[A-Za-z_]\w*\b", code))
    repeated = [
        each for each in names if each[0] in (other[0] for other in names if other.end() < each.start())
    ]
    if not repeated:
        return None
    place = random.choice(repeated)
    return code[: place.end()] + place[0][-1] + code[place.end() :]


def either(code: str, random: Random) -> str | None:
    """Plant a wrong operator in half of the functions that have an operator, and misspell a name in the rest."""
    if random.random() < 0.5 and (buggy := wrong_operator(code, random)):
        return buggy
    return misspelt_name(code, random)


KINDS = {"operator": wrong_operator, "name": misspelt_name, "either": either}


def write_problems(mbpp: Path, folder: Path, kind: str) -> None:
    """Plant one bug in each function, and keep those that their tests catch."""
    random = Random(0)
    functions = [json.loads(line) for line in mbpp.read_text(encoding="utf-8").splitlines()]
    rows = [
        row | {"buggy_code": buggy}
        for row in functions
        if len(row["code"]) <= LONGEST and (buggy := KINDS[kind](row["code"], random))
    ]
    unchanged = [row | {"completion": f"```python\n{row['buggy_code']}\n```"} for row in rows]
    graded = offleash.grade(unchanged, verifier="code").rows
    caught = [row for row, verdict in zip(rows, graded, strict=True) if verdict["correct"] is False]

    held_out = DEVELOPMENT + TEST
    splits = {"dev": caught[:DEVELOPMENT], "test": caught[DEVELOPMENT:held_out], "train": caught[held_out:]}
    folder.mkdir(parents=True, exist_ok=True)
    for name, split in splits.items():
        lines = (json.dumps(row) + "\n" for row in split)
        (folder / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("mbpp", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--kind", choices=KINDS, default="name")
    arguments = parser.parse_args()
    write_problems(arguments.mbpp, arguments.folder, arguments.kind)
