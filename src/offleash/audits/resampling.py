"""Writing the `eval` commands that would give an audit enough samples, from the known settings."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from offleash.audits.samples import Side
from offleash.grading.verifiers.builtin import is_built_in
from offleash.records.graded_by import VERIFIER_OPTIONS, options_in
from offleash.records.run import RunFolder
from offleash.settings import as_flags

_SAMPLES = "32"
_EPISODE_SETTINGS = ("env", "tool", "max_turns", "instruction")


def eval_commands(base: Side, models: Sequence[Any], run: RunFolder | None) -> Iterator[str]:
    style = base.setting("prompt_style")
    settings: dict[str, Any] = {
        "data": _problems_file(base, run) or "PROBLEMS",
        **(style if isinstance(style, dict) else {}),
        **{name: base.setting(name) for name in ("max_new_tokens", "temperature", "top_p", "top_k")},
        "verifier": verifier if is_built_in(verifier := str(base.setting("verifier"))) else None,
        "labels": options_in(base.setting(VERIFIER_OPTIONS)).get("labels"),
    }
    # At temperature 0 every sample would be the same, and a top-k of 0 goes without saying.
    settings = {name: value for name, value in settings.items() if value}
    if "played_in" in base.settings:  # The samples do not hold all that the environment needs.
        known = run.config().settings if run else {"env": "ENVIRONMENT"}
        settings |= {"data": "PROBLEMS", **{name: known.get(name) for name in _EPISODE_SETTINGS}}
    for name, model in zip(("base", "trained"), models, strict=True):
        named = model if isinstance(model, str) else f"{name.upper()}_MODEL"
        output = {"samples": _SAMPLES, "out": f"{name}-{_SAMPLES}.jsonl"}
        yield f"offleash eval {as_flags({'model': named, **settings, **output})}"


def _problems_file(base: Side, run: RunFolder | None) -> str | None:
    """Return a path for --data, if there is one. A file that `eval` wrote also holds its problems."""
    files = [each[min(each)] for each in run.evaluations().values()] if run else [Path(base.name)]
    return (
        str(files[0]) if "prompt_style" in base.settings and len(files) == 1 and files[0].is_file() else None
    )
