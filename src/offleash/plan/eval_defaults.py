"""Where each setting of `eval` comes from, if the user does not give it.

The layers are, in order: the samples file that is being extended, the task, the machine, and the run that made the
model. The run's come last since they depend on each source's problems, so the task leaves to a run on it what that has.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from offleash.engine.models import ModelSource
from offleash.errors import OffleashError
from offleash.plan.defaults import of_machine, offered_by_task
from offleash.plan.run_code import as_list, located_code
from offleash.plan.sources import COLUMNS, settings_of_like_source
from offleash.records.run import RunFolder
from offleash.settings import EvalSettings, ModelSettings, as_flags, as_json, flag, layer, resolve

_PROMPTS = (
    "system_prompt",
    "instruction",
    "template_option",
    "template_date",
    "raw_prompts",
    "stop",
    "stop_token",
    "max_new_tokens",
)
_EPISODES = ("env", "tool", "max_turns", "max_observation_tokens")
_GRADING = ("verifier", "labels", "json_schema", "verifier_threshold", "sandbox_seconds", "sandbox_gb")


def with_defaults(
    given: EvalSettings,
    model: ModelSource | None,
    run: RunFolder | None,
    first_rows: Mapping[str | None, Mapping[str, Any]],
) -> EvalSettings:
    """Resolve what all sources share. `first_rows` are those of the file to extend."""
    has_the_task = run and str(run.config().settings["task"]).lower() == str(given.task).lower()
    fields = (ModelSettings if has_the_task else EvalSettings).model_fields
    of_task = {name: each for name, each in offered_by_task(given, given.task).items() if name in fields}
    kept = {}
    if first := first_rows.get(None):
        stored = {**style_of(first), **first}
        kept = {name: stored[name] for name in (*of_task, "precision") if stored.get(name) is not None}
        dates = filter(None, (style_of(row).get("template_date") for row in first_rows.values()))
        kept["template_date"], of_task = next(dates, None), {}
    of_file = layer("the samples file", {name: value for name, value in kept.items() if value is not None})
    return resolve(EvalSettings, given.layer(), of_file, of_task, of_machine(given, model) if model else {})


def style_of(row: Mapping[str, Any]) -> Mapping[str, Any]:
    style = row.get("prompt_style")
    return style if isinstance(style, Mapping) else {}


def defaults_from(run: RunFolder, given: EvalSettings, name: str | None) -> list[dict[str, Any]]:
    """Return the run's settings that `given` leaves open, and then ever fewer, for problems that they do not fit."""
    stored = _settings_for(run, given, name)
    stored["max_new_tokens"] = stored.get("eval_max_new_tokens") or stored["max_new_tokens"]
    if stored.get("verifier") == "none":
        stored["verifier"] = None

    if stored.get("verifier") in (None, "label") and not stored.get("json_schema"):
        stored["labels"] = run.config().labels

    def replaced(name: str) -> bool:
        return name in given.model_fields_set and _names(getattr(given, name)) != _names(stored.get(name))

    names = [*_PROMPTS]
    same_task = str(given.task).lower() == str(stored.get("task")).lower()
    if given.task is not None and same_task:
        names.append("task_option")
    if given.task is None or same_task:
        if not replaced("env"):
            names += _GRADING if replaced("tool") and stored.get("env") else (*_EPISODES, *_GRADING)
        if given.task is None and not any(map(replaced, COLUMNS)):
            names += COLUMNS
        elif given.task is None and not replaced("answer_column"):
            names.append("answer_column")
    defaults = {
        name: stored[name]
        for name in names
        if name not in given.model_fields_set
        and stored.get(name) not in (None, EvalSettings.model_fields[name].default)
    }
    if replaced("verifier"):
        defaults = _without(defaults, ("verifier_threshold", "labels", "json_schema"))
    if not same_task and not (stored.get("env") or stored.get("tool")):
        defaults.pop("max_turns", None)  # It was for the task's own environment.
    if given.raw_prompts:
        defaults.pop("template_option", None)
    elif given.template_option and stored.get("template_option"):
        defaults["template_option"] = {**stored["template_option"], **given.template_option}

    located = located_code(run, defaults)
    choices = [
        _without(defaults | located, each) for each in ((), COLUMNS, ("labels",), (*COLUMNS, "labels"))
    ]
    if not located:  # A fault in the user's own code is to be shown, and not worked around.
        choices += [
            _without(defaults, (*_EPISODES, *_GRADING)),
            _without(defaults, (*_EPISODES, *_GRADING, *COLUMNS)),
        ]
    return [choice for index, choice in enumerate(choices) if choice not in choices[:index]]


def _settings_for(run: RunFolder, given: EvalSettings, name: str | None) -> dict[str, Any]:
    """Return the run's settings and, if it mixed sources, those of the one that the problems are like."""
    config = run.config()
    stored = dict(config.settings)
    if not (names := list(config.training.sources)):
        return stored
    remedy = "Give those that suit these problems, as flags or for each source, or give --no-run-settings"
    sources = dict(zip(names, stored["data"], strict=True))
    like = settings_of_like_source(sources, stored, name, given, remedy)
    is_a_source = given.task and any(
        str(each.get("task")).lower() == given.task.lower() for each in stored["data"]
    )
    return stored | like | ({"task": given.task} if is_a_source else {})


def described(
    run: RunFolder, used: Mapping[str, Any], wanted: Mapping[str, Any], faults: Sequence[OffleashError]
) -> list[str]:
    """Return notes on which of the run's settings apply."""
    notes = []
    if used:
        notes.append(
            f"As in the run {run.path.name}: {as_flags(used)}. "
            "Give the same flags to any model that you compare it with."
        )
    if unfit := [flag(name) for name in wanted if name not in used]:
        notes.append(f"Not used, unlike in the run: {', '.join(unfit)}. With them: {faults[-1]}")
    return notes


def _names(value: Any) -> list[str]:
    """A function has one name, whether it is given as an object or by any path to its file."""
    return [str(each).rpartition(".py:")[2] for each in as_list(as_json(value))]


def _without(settings: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in names}
