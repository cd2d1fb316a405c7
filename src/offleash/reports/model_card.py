"""A model card says how an exported model was trained, and what the audit found. It is meant to be published."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from offleash.audits.caveats import Caveat, details, led_by
from offleash.audits.comparison import Audit
from offleash.audits.rewards_only import RewardAudit
from offleash.records.config import RunConfig
from offleash.reports import figures
from offleash.reports.markdown import escaped
from offleash.reports.terminal import percent

_SETTINGS = (
    "prompts_per_step",
    "group_size",
    "max_new_tokens",
    "temperature",
    "lr",
    "kl",
    "lora_rank",
    "seed",
)
_LIBRARIES = {"hf": "transformers", "peft": "peft", "gguf": "gguf"}


def model_card(
    name: str,
    format: str,
    config: RunConfig | None = None,
    step: int | None = None,
    audit: Audit | RewardAudit | None = None,
    caveats: Sequence[Caveat] = (),
) -> str:
    """Return the card of a run's model at that step, or without a `config`, that of a model from no known run.

    The `caveats` are for weights that have no audit.
    """
    metadata = {"library_name": _LIBRARIES[format], "pipeline_tag": "text-generation", "tags": ["offleash"]}
    if config is None:
        parts = ["Offleash exported this model, and has no record of how it was trained."]
    else:
        metadata |= {"base_model": config.model.name} if config.model.revision else {}
        parts = [*_training(config, step), "## Audit", *(_audit(audit) if audit else _no_audit(caveats))]
    header = "".join(f"{key}: {json.dumps(value)}\n" for key, value in metadata.items())  # JSON is YAML too.
    return f"---\n{header}---\n\n" + "\n\n".join([f"# {_code(name)}", *parts]) + "\n"


def _figure(value: float | str) -> str:
    return _code(value) if isinstance(value, str) else f"{value:.15g}"


def _training(config: RunConfig, step: int | None) -> list[str]:
    """Describe the run by names alone, since paths and prompts may be private."""
    settings, model = config.settings, config.model
    problems = config.training.problems
    data = list(config.training.sources) or [settings["task"] or Path(settings["data"]).name]
    facts = {
        "Starting model": _code(model.name if model.revision else Path(model.name).name)
        + ", as changed in memory" * config.changed_in_memory
        + ", loaded in 4 bits (NF4)" * settings["load_in_4bit"],
        "Recipe": _code(config.recipe_name),
        "Data": f"{problems:,} problems of {', '.join(map(_code, data))}",
        "Verifier": _code(config.verifier or "none"),
        "Steps": "unknown" if step is None else f"{step:,}",
        **{_code(key): _figure(settings[key]) for key in _SETTINGS if settings.get(key) is not None},
    }
    return [
        f"Trained with verifiable rewards by Offleash {config.versions['offleash']}.",
        "## Training",
        "\n".join(f"- {label}: {value}" for label, value in facts.items()),
    ]


def _no_audit(caveats: Sequence[Caveat]) -> list[str]:
    return [led_by(caveats, "The run has no audit of these weights."), *map(escaped, details(caveats))]


def _audit(audit: Audit | RewardAudit) -> list[str]:
    return [
        f"**{audit.verdict.headline if isinstance(audit, Audit) else escaped(audit.verdict.headline)}**",
        *map(escaped, details(audit.verdict.caveats)),
        *([_pass_at_k(audit)] if isinstance(audit, Audit) else ()),
        "\n".join(f"- {each.question}: {each.answer}. {each.reason}" for each in figures.findings(audit)),
        "These are the run's figures, from before any rounding or merging for this export.",
    ]


def _pass_at_k(audit: Audit) -> str:
    ends = {k: (audit.pass_at_k["base"][k], audit.pass_at_k["trained"][k]) for k in audit.pass_at_k["base"]}
    if audit.exact:
        ends = {k: (each.before, each.after) for k, each in audit.exact.pass_at_k.items()}
    rows = (f"| pass@{k} | {percent(ends[k][0])} | {percent(ends[k][1])} |" for k in sorted({1, max(ends)}))
    how = "exactly" if audit.exact else f"by {audit.k:,} samples each"
    return "\n".join([f"| {audit.problems:,} problems, {how} | Before | After |", "|---|--:|--:|", *rows])


def _code(name: str) -> str:
    """Return a user's name as a code span, in which Markdown and HTML are plain text."""
    return "`" + re.sub(r"[`\s]+", " ", name) + "`"
