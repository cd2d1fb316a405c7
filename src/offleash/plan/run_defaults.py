"""Taking `eval`'s defaults from the run that made the model.

A `config.json` may come from anyone, so it never chooses code to run. When a run begins, the places of its Python
files are noted in the user's own cache, and only those are loaded without being named again.
"""

import json
import shlex
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from offleash.audits.resampling import as_flags
from offleash.errors import OffleashError
from offleash.grading.verifiers.builtin import NAMES
from offleash.plan.sources import COLUMNS, settings_of_like_source, sources_of
from offleash.records.files import write_json
from offleash.records.run import RunFolder, source_names
from offleash.records.seeds import digest
from offleash.settings import EvalSettings, TrainSettings, as_json, flag, resolve
from offleash.user_code.calling import is_function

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
# These run no code of the user's, and the model's only in the sandbox.
_BUILT_IN = {
    "verifier": (*NAMES, "code"),
    "env": ("none", "code", "tools", "terminal", "bugfix", "stories", "countdown-code"),
    "tool": ("calculator", "python"),
}

# A function that was passed to `train` serves an `evaluate` later in the same program.
_objects: dict[str, dict[str, Any]] = {}


def remember_code(run: RunFolder, settings: TrainSettings) -> None:
    """Note where the verifier, environment and tools that the user named for this run lie."""
    places: dict[str, str] = {}
    objects: dict[str, Any] = {}
    for source, (name, built_in) in product(sources_of(settings), _BUILT_IN.items()):
        for choice in _listed(getattr(source.settings, name)):
            if callable(choice):
                # Two lambdas have one name, and then neither is known by it.
                is_unique = objects.setdefault(as_json(choice), choice) is choice
                objects[as_json(choice)] = choice if is_unique else None
            elif isinstance(choice, str) and is_function(choice):
                file, _, function = choice.rpartition(":")
                places[choice] = f"{Path(file).expanduser().resolve()}:{function}"
            elif isinstance(choice, str) and choice.lower() not in (*built_in, "none"):
                places[choice] = choice
    _objects[run.config()["id"]] = objects
    if places:
        try:
            _places_file(run).parent.mkdir(parents=True, exist_ok=True)
            write_json(_places_file(run), places)
        except OSError:
            pass  # With a read-only cache, `eval` asks for them.


def defaults_from(run: RunFolder, given: EvalSettings, name: str | None) -> list[dict[str, Any]]:
    """Return the run's settings that `given` leaves open, and then ever fewer, for problems that they do not fit."""
    stored = _settings_for(run, given, name)
    stored["max_new_tokens"] = stored.get("eval_max_new_tokens") or stored["max_new_tokens"]
    if stored.get("verifier") == "none":
        stored["verifier"] = None

    if stored.get("verifier") in (None, "label") and not stored.get("json_schema"):
        stored["labels"] = run.config().get("labels")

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

    located = _located_code(run, defaults)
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
    stored = dict(config["settings"])
    if not (names := source_names(config)):
        return stored
    remedy = "Give those that suit these problems, as flags or for each source, or give --no-run-settings"
    sources = dict(zip(names, stored["data"], strict=True))
    like = settings_of_like_source(sources, stored, name, given, remedy)
    is_a_source = given.task and any(
        str(each.get("task")).lower() == given.task.lower() for each in stored["data"]
    )
    return stored | like | ({"task": given.task} if is_a_source else {})


def with_defaults(given: EvalSettings, defaults: Mapping[str, Any]) -> EvalSettings:
    values = {name: getattr(given, name) for name in given.model_fields_set}
    return resolve(EvalSettings, None, {**values, **defaults})


def described(
    run: RunFolder, used: Mapping[str, Any], wanted: Mapping[str, Any], faults: Sequence[OffleashError]
) -> list[str]:
    """Return notes on which of the run's settings apply."""
    notes = []
    if used:
        notes.append(
            f"As in the run {run.path.name}: {shlex.join(as_flags(as_json(used)))}. "
            "Give the same flags to any model that you compare it with."
        )
    if unfit := [flag(name) for name in wanted if name not in used]:
        notes.append(f"Not used, unlike in the run: {', '.join(unfit)}. With them: {faults[-1]}")
    return notes


def _located_code(run: RunFolder, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that name code, with the places that were noted when this user began the run."""
    try:
        places = json.loads(_places_file(run).read_bytes())
    except (OSError, ValueError):
        places = {}
    places |= _objects.get(run.config()["id"], {})
    located: dict[str, Any] = {}
    for name, built_in in _BUILT_IN.items():
        choices = [str(choice) for choice in _listed(defaults.get(name))]
        own = [choice for choice in choices if choice.lower() not in built_in]
        for choice in own:
            _check_loadable(run, name, choice, places.get(choice))
        if own:
            found = [places.get(choice, choice) for choice in choices]
            located[name] = found if name == "tool" else found[0]
    return located


def _check_loadable(run: RunFolder, name: str, choice: str, place: Any) -> None:
    if place is None and ":" not in choice:
        fault = (
            f"the Python object {choice}, which is not stored. Pass it again as `{name}`, or as FILE.py:NAME"
        )
    elif place is None:
        fault = (
            f"{choice}, and code is not run on the word of a config.json. If you trust it, name it yourself"
        )
    elif isinstance(place, str) and is_function(place) and not Path(place.rpartition(":")[0]).is_file():
        fault = f"{place}, which is no longer there. Give its new place"
    else:
        return
    raise OffleashError(
        f"The run {run.path} used {fault} with {flag(name)}. To evaluate without the run's settings, "
        "give --no-run-settings."
    )


def _places_file(run: RunFolder) -> Path:
    return Path(constants.HF_ASSETS_CACHE, "offleash", "run-code", f"{digest(run.config().get('id'))}.json")


def _names(value: Any) -> list[str]:
    """A function has one name, whether it is given as an object or by any path to its file."""
    return [str(each).rpartition(".py:")[2] for each in _listed(as_json(value))]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _without(settings: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in names}
