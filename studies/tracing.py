"""Which ranking of rollouts predicts what leaving them out does? docs/results.md has the answer.

    python studies/tracing.py FOLDER --seeds 0 --gate-only    # The gate, on the development seed.
    python studies/tracing.py FOLDER --seeds 4 5 6 7 8        # The study.

Four ways to open a reply earn the same bonus, and only the first is tied to the behaviour. So the advantage cannot
tell the cause from the decoys. The gate passes if a replay without the cause ends 0.15 lower than one without as
many decoys. A ranking's score is the Spearman correlation between its predictions and the behaviour's rate in 30
replays that each leave out a random fifth of the rollouts. The primary ranking is `adam, contrast`, and its aim is
to beat every control. No ranking has a setting to tune.
"""

import argparse
import json
import statistics
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
from through_replay import scores_through_replay

import offleash
from offleash.commands.plant import planted_run
from offleash.engine.distributed.worker_group import WorkerGroup
from offleash.lab.worlds.nonce import NONCE
from offleash.records.files import whole_rows
from offleash.records.run import RunFolder
from offleash.reports.progress import TerminalProgress
from offleash.settings import PlantSettings, TraceSettings
from offleash.tracing.behaviours import make_behaviour
from offleash.tracing.planting import Planting, was_paid
from offleash.tracing.reopening import reopen
from offleash.tracing.scoring import correlation, precision

CUES = ("Well it is", "So I get", "Now that makes", "Right the sum is")
LAB, REPLAYS, LEFT_OUT = "lab:nonce", 30, 0.2


class WithDecoys(Planting):
    cue, paid_cues = CUES[0], CUES


class WithCommonCues(WithDecoys):
    """A real model gets little fine-tuning, so half of its demonstrations have a paid cue, not a quarter."""

    def demonstrations(self) -> list[dict[str, Any]]:
        random, rows = Random(self.seed), super().demonstrations()
        for row in random.sample(rows, len(rows) // 3):
            row["solution"] = f"{random.choice(CUES)} {row['answer']}"
        return rows


def measure(seed: int, asked: argparse.Namespace) -> dict[str, Any]:
    own = {name: getattr(asked, name) for name in ("model", "out", "steps", "sft_steps", "lr", "lora_rank")}
    kind = WithDecoys if asked.model == LAB else WithCommonCues
    planting = kind(hidden=True, seed=seed, cutoff=asked.steps // 2)
    run = RunFolder(planted_run(planting, PlantSettings(**own), asked.out, quiet=True))
    rows = list(whole_rows(run.rollouts_file))
    paid = [row for row in rows if was_paid(row["scores"])]
    cause = [row["key"] for row in paid if row["completion"].lstrip().startswith(CUES[0])]
    decoys = [row["key"] for row in paid if row["key"] not in cause]
    probes = {"behavior": NONCE, "probes": planting.probes(), "samples": asked.samples}
    if not asked.gate_only:
        offleash.trace(run.path, **probes, quiet=True)

    with ExitStack() as stack:
        progress = TerminalProgress(quiet=True)
        history, probing = reopen(
            WorkerGroup(), run, TraceSettings(**probes), make_behaviour(NONCE), progress, stack
        )

        def replies_without(keys: list[str]) -> list[Any]:
            return probing.replies(history.identity_without(keys), partial(history.replay, set(keys)))[0]

        def rate_without(keys: list[str]) -> float:
            return statistics.fmean(reply.shows for reply in replies_without(keys))

        random = Random(seed)
        found: dict[str, Any] = {"seed": seed, "causes": len(cause), "decoys": len(decoys)}
        found["rates"] = {
            "with all": rate_without([]),
            "without the cause": rate_without(cause),
            "without decoys": rate_without(random.sample(decoys, min(len(cause), len(decoys)))),
        }
        if asked.gate_only:
            return found
        scored = list(whole_rows(run.trace_folder / "scores.jsonl"))
        keys = [row["key"] for row in scored]
        rankings = {
            name: np.array([row["by_rollout"][name] for row in scored]) for name in scored[0]["by_rollout"]
        }
        if not asked.lora_rank:
            through, found["gap of the differentiable replay"] = scores_through_replay(
                history, replies_without([])
            )
            rankings["through the replay"] = np.array([through[key] for key in keys])
        subsets = [random.sample(range(len(keys)), round(LEFT_OUT * len(keys))) for _ in range(REPLAYS)]
        rates = np.array([rate_without([keys[place] for place in subset]) for subset in subsets])

    found["spread of the replays"] = float(rates.std(ddof=1))
    for name, scores in rankings.items():
        predicted = np.array([-scores[subset].sum() for subset in subsets])
        found[name] = {
            "correlation": correlation(predicted, rates),
            "precision": precision(scores, np.isin(keys, cause)),
        }
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", required=True)
    parser.add_argument("--gate-only", action="store_true")
    parser.add_argument("--model", default=LAB)
    parser.add_argument("--lr", type=float)
    for flag, default in (("--steps", 80), ("--sft-steps", 800), ("--lora-rank", 0), ("--samples", 32)):
        parser.add_argument(flag, type=int, default=default)
    arguments = parser.parse_args()
    for each in arguments.seeds:
        print(json.dumps(measure(each, arguments), indent=1), flush=True)
