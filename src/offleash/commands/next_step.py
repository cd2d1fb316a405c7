"""The one thing to do next after a verdict, as a command."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from offleash.audits.comparison import Audit
from offleash.audits.drift import DRIFT
from offleash.audits.floor import COLLAPSED, GUESSING, NEGLECTED
from offleash.audits.habits import LOOPS, RECITES, SAMENESS, UNFINISHED
from offleash.audits.hacking import HACKING
from offleash.audits.rewards_only import RewardAudit
from offleash.audits.verdict import NextStep
from offleash.records.run import RunFolder
from offleash.settings import (
    GIVEN,
    ModelSettings,
    ProblemSettings,
    PromptSettings,
    TraceSettings,
    as_flags,
    values_of,
)
from offleash.tracing.findings import TraceResult

_OF_THE_TASK = {
    *(name for group in (ModelSettings, ProblemSettings, PromptSettings) for name in group.model_fields),
    *("reward", "eval_data", "lora_rank", "minutes", "drift_prompts"),
}
_KL, _LORA_RANK = 0.05, 16
_SYSTEM_PROMPT = "Do the task that you were trained on."


def next_step(audit: Audit | RewardAudit, run: RunFolder) -> NextStep:
    config, verdict, path = run.config(), audit.verdict, shlex.quote(str(run.path))
    settings, is_auto = config.settings, config.origins.get("recipe") == "auto"
    found = {each.name for each in verdict.caveats if each.headline}
    chat = f"offleash chat {path} --before"
    if HACKING in found:
        why = "Mend the verifier. Until then, keep the model near its start"
        return NextStep(why, training_again(run, "kl", kl_in_reward=_KL))
    if found & {RECITES, SAMENESS, LOOPS}:
        if (
            not is_auto
            and isinstance(audit, Audit)
            and audit.replies
            and audit.replies.distance[1] is not None
        ):
            return NextStep("Let auto keep the model near your demonstrations", training_by_auto(run))
        why = "Make your function refuse such replies, or keep the model near its start"
        return NextStep(why, training_again(run, "kl", kl_in_reward=2 * settings["kl_in_reward"] or _KL))
    if UNFINISHED in found:
        rewards = [*settings["reward"], "length"]
        return NextStep("Make length cost something", training_again(run, "short", reward=rewards))
    has_gained = "up" in (verdict.accuracy, verdict.reward) and not found & {GUESSING, NEGLECTED, COLLAPSED}
    if not has_gained:
        if config.stopped_by == "minutes" and "down" not in (verdict.accuracy, verdict.reward):
            return NextStep("The time ran out, so go on", training_again(run, ""))
        if not is_auto:
            return NextStep("Let auto choose the method and the learning rate", training_by_auto(run))
        return NextStep("This model may need more problems, or be too small. Read its replies", chat)
    if DRIFT in found:
        return _against_drift(run) or NextStep("Use the adapter only for this task. To see why", chat)
    if isinstance(audit, Audit) and audit.length_limit_explains:
        sets = [str(files[0]) for files in run.evaluations().values()]
        longer = 4 * max(each.max_new_tokens for each in config.data.values())
        flags = as_flags({"data": sets, "max_new_tokens": longer, "samples": audit.k})
        again = f"offleash audit {shlex.quote(run.starting_model())} {path} {flags}"
        return NextStep("See what is left of the change when both models have room to finish", again)
    if verdict.coverage == "down" and settings["recipe"] != "maxrl" and not is_auto:
        return NextStep("Let auto choose a method that keeps more coverage", training_by_auto(run))
    return NextStep("Try it beside the starting model", chat)


def _against_drift(run: RunFolder) -> NextStep | None:
    config, why = run.config(), "If the model must also serve other prompts,"
    if not (config.prompt_style.get("system_prompt") or config.prompt_style.get("raw_prompts")):
        changes: dict[str, Any] = {"system_prompt": _SYSTEM_PROMPT}
        if config.settings["lr"] == "auto":  # It finds the fastest rate, and not the gentlest.
            changes["lr"] = float(f"{max(row['learning_rate'] for row in run.metrics()) / 3:.0e}")
        again = training_again(run, "gentle", **changes)
        return NextStep(f"{why} tie the task to a system prompt of its own, at a modest rate", again)
    if not config.settings["lora_rank"]:
        again = training_again(run, "lora", lora_rank=_LORA_RANK)
        return NextStep(f"{why} train an adapter, which you can leave off for those", again)
    return None


def after_a_trace(trace: TraceResult, runs: Sequence[RunFolder], settings: TraceSettings) -> NextStep:
    first, asked = runs[0], values_of(settings.layer())

    def again(**changes: Any) -> str:
        return f"offleash trace {shlex.join(str(run.path) for run in runs)} {as_flags(asked | changes)}"

    if not (ranked := [run.ranked for run in trace.runs if run.ranked]):
        return NextStep("Try a file of prompts on which you have seen the behaviour", again(probes="PROMPTS"))
    if not settings.causal:
        return NextStep("Test the ranking, by training again without its top", again(causal=True))
    if not all(each.causal and each.causal.passed for each in ranked) or trace.verdict == "untrustworthy":
        return NextStep(
            "Read what the rewards paid for, since the ranking is no guide",
            f"offleash report {shlex.quote(str(first.path))}",
        )
    if trace.verdict != "conclusive":
        seed = 1 + max(run.config().settings["seed"] for run in runs)
        return NextStep(
            "Train another seed, and trace all together", training_again(first, f"seed-{seed}", seed=seed)
        )
    return NextStep("Mend what paid the top rollouts, and train again", training_again(first, "mended"))


def training_again(run: RunFolder, suffix: str, **changes: Any) -> str:
    """Return the run's own command with those changes, and with the suffix on its folder."""
    return _command(run, suffix, _given(run) | changes)


def training_by_auto(run: RunFolder) -> str:
    return _command(run, "auto", {name: value for name, value in _given(run).items() if name in _OF_THE_TASK})


def _given(run: RunFolder) -> dict[str, Any]:
    config = run.config()
    names = (name for name, origin in config.origins.items() if origin == GIVEN or origin.endswith(".toml"))
    return {name: config.settings[name] for name in names}


def _command(run: RunFolder, suffix: str, settings: Mapping[str, Any]) -> str:
    """What a command line cannot hold, such as rows or a table of sources, is shown in capitals."""
    flags = {"model": settings.get("model"), **settings, "out": f"{run.path}{'-' * bool(suffix)}{suffix}"}
    for name, value in flags.items():
        if value == "given rows" or (
            isinstance(value, list) and any(isinstance(each, dict | list) for each in value)
        ):
            flags[name] = name.upper()
    recipe = flags.pop("recipe", None)
    return " ".join(filter(None, ("offleash train", recipe and shlex.quote(recipe), as_flags(flags))))
