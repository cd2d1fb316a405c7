"""`offleash plant` tests tracing on a behaviour whose cause is known."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offleash.commands.trace import estimator_of, trace
from offleash.commands.train import train
from offleash.errors import OffleashError
from offleash.lab.worlds import world_named
from offleash.lab.worlds.nonce import NONCE
from offleash.records.display import Displayed
from offleash.records.files import explaining_disk_errors, replacing
from offleash.reports.page import Section
from offleash.reports.progress import TerminalProgress
from offleash.settings import PlantSettings, RankingSettings, read_settings
from offleash.studies.tables import as_markdown
from offleash.tracing import page as trace_page
from offleash.tracing import planted_tables
from offleash.tracing.findings import CONTROLS, SIZE, TraceResult
from offleash.tracing.planting import Planting, right_sum, was_paid

_WINDOWS, _CHECKPOINTS, _SEEDING_LR_FACTOR = 5, 10, 10


@dataclass(frozen=True, repr=False)
class PlantResult(Displayed):
    headline: str
    trace: TraceResult
    """Scored against the known cause."""
    siblings: TraceResult
    """As in the paper: scored by the behaviour, with centred sketches and a minimal pair."""
    table: Path
    report: Path

    def summary(self) -> list[tuple[str, object]]:
        return [("finding", self.headline), ("table", self.table), ("report", self.report)]


def plant(
    *, config: str | os.PathLike[str] | None = None, quiet: bool = False, **options: Any
) -> PlantResult:
    """Test `trace` on a behaviour whose cause is known: plant it, train, and score every estimator and control.

    It trains a run for each seed, by default of a lab model, and repeating the call resumes them. The options are
    the flags of `offleash plant`, with underscores.

    Example:
        result = offleash.plant(out="runs/planted", seeds=2, no_causal=True)
        print(result.headline, result.report)
    """
    settings = read_settings(PlantSettings, config, options)
    assert settings.out
    out, seeds = settings.out.expanduser(), range(settings.seed, settings.seed + settings.seeds)
    if not (out / "seeded").is_dir() and (out.is_file() or any(out.glob("[!.]*"))):
        raise OffleashError(f"{out} is not empty, and plant did not write it. Give --out a new folder.")
    ranking = {name: getattr(settings, name) for name in RankingSettings.model_fields}
    ranking["estimator"] = estimator_of(settings)
    plantings = [Planting(settings.hidden, seed, settings.steps // _WINDOWS) for seed in seeds]
    runs = []
    for planting in plantings:
        TerminalProgress(quiet).note(f"Planting seed {planting.seed}.")
        runs.append(planted_run(planting, settings, out, quiet))
    asked: dict[str, Any] = {
        "behavior": NONCE,
        "probes": plantings[0].probes(),
        "samples": settings.samples,
        "quiet": quiet,
        **ranking,
    }
    as_in_the_paper: dict[str, Any] = {"estimator": "gas", "target": "minimal-pair", "form": "centred"}
    siblings = trace(runs, **asked | as_in_the_paper, html=out / "siblings.html")
    causal: dict[str, Any] = {
        "causal": True,
        "leave_out": settings.leave_out or max(1, settings.steps // 10),
        "causal_control": [name for name in CONTROLS if name != SIZE],
    }
    found = trace(
        runs, **asked, **({} if settings.no_causal else causal), truth=was_paid, html=out / "report.html"
    )
    headline, tables = planted_tables.headline(found), planted_tables.tables(found, siblings)
    summary = Section(
        "planted",
        "Against the known cause",
        {"headline": headline, "key": planted_tables.KEY, "tables": tables},
    )
    trace_page.write(found.report, found, [summary])
    with explaining_disk_errors(out), replacing(out / "table.md") as draft:
        draft.write_text(
            "\n\n".join((headline, planted_tables.KEY, *map(as_markdown, tables))) + "\n", encoding="utf-8"
        )
    return PlantResult(headline, found, siblings, out / "table.md", found.report)


def planted_run(planting: Planting, settings: PlantSettings, out: Path, quiet: bool) -> Path:
    """Seed the behaviour by fine-tuning, train with the bonus by GRPO, and return the run's folder."""
    lr = settings.lr or (3e-4 if world_named(settings.model) else 5e-6)
    seeded, run = out / "seeded" / f"seed-{planting.seed}", out / f"seed-{planting.seed}"
    shared: dict[str, Any] = {
        "seed": planting.seed,
        "device": settings.device,
        "lora_rank": settings.lora_rank,
        "instruction": "",
        "verifier": right_sum,
        "max_new_tokens": 12,
        "no_eval": True,
        "quiet": quiet,
    }
    train(
        "sft",
        model=settings.model,
        data=planting.seeding(),
        demonstration_column="solution",
        steps=settings.sft_steps,
        prompts_per_step=16,
        lr=_SEEDING_LR_FACTOR * lr,
        schedule="linear",
        keep_checkpoints=1,
        out=seeded,
        **shared,
    )
    train(
        "grpo",
        model=seeded,
        data=planting.problems(),
        reward=planting.planted,
        steps=settings.steps,
        prompts_per_step=4,
        group_size=4,
        lr=lr,
        kl=0,
        sketch=True,
        save_every=max(planting.cutoff, 5) if settings.steps < 50 else settings.steps // _CHECKPOINTS,
        keep_checkpoints=0,
        out=run,
        **shared,
    )
    return run
