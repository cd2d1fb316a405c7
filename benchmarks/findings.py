"""Count how often each finding about the replies is raised, over some runs and over models that did not change.

    python benchmarks/findings.py FOLDER [FOLDER ...]

Every run within the folders is audited, and listed if it has a finding, so that you can judge whether that is true.
For an unchanged model, one half of an evaluation's samples is compared with the other, both ways round.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rivals import print_table

import offleash
from offleash.audits.drift import DRIFT
from offleash.audits.floor import COLLAPSED, GUESSING, NEGLECTED
from offleash.audits.habits import LOOPS, RECITES, SAMENESS, UNFINISHED
from offleash.audits.reading import evaluated_steps
from offleash.records.files import whole_rows
from offleash.records.run import RunFolder

OF_ONE_MODEL = (GUESSING, NEGLECTED, COLLAPSED)
OF_A_CHANGE = (RECITES, LOOPS, SAMENESS, UNFINISHED, DRIFT)


def found_in(*sides: Any) -> set[str]:
    return {each.name for each in offleash.audit(*sides).verdict.caveats} & {*OF_ONE_MODEL, *OF_A_CHANGE}


def unchanged(run: RunFolder) -> Iterator[set[str]]:
    for files in run.evaluations().values():
        for file in files.values():
            halves = [[row for row in whole_rows(file) if row["sample"] % 2 == half] for half in (0, 1)]
            if all(halves):
                yield from (found_in(*halves), found_in(*halves[::-1]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    files = (file for folder in parser.parse_args().folders for file in sorted(folder.rglob("metrics.jsonl")))
    runs = [
        run for file in files if (run := RunFolder(file.parent)).is_run() and len(evaluated_steps(run)) > 1
    ]
    of_runs = {run.path: found_in(run.path) for run in runs}
    for path, names in of_runs.items():
        if names:
            print(f"{path}: {', '.join(sorted(names))}")
    of_halves = [names for run in runs if run.config().verifier for names in unchanged(run)]
    raised, by_luck = (
        Counter(name for names in each for name in names) for each in (of_runs.values(), of_halves)
    )
    print_table(
        ("Finding", f"Of {len(runs)} runs", f"Of {len(of_halves)} unchanged models"),
        [
            (name, raised[name], by_luck[name] if name in OF_A_CHANGE else "")
            for name in (*OF_ONE_MODEL, *OF_A_CHANGE)
        ],
    )
