"""Finding the user's own verifier, environment and tools again, when a run's model is evaluated.

A `config.json` may come from anyone, so it never chooses code to run. When a run begins, the places of its Python
files are noted in the user's own cache, and only those are loaded without being named again.
"""

import json
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from offleash.errors import OffleashError
from offleash.grading.verifiers.builtin import NAMES
from offleash.plan.sources import sources_of
from offleash.records.files import write_json
from offleash.records.run import RunFolder
from offleash.records.seeds import digest
from offleash.settings import TrainSettings, as_json, flag
from offleash.user_code.calling import is_function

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
        for choice in as_list(getattr(source.settings, name)):
            if callable(choice):
                # Two lambdas have one name, and then neither is known by it.
                is_unique = objects.setdefault(as_json(choice), choice) is choice
                objects[as_json(choice)] = choice if is_unique else None
            elif isinstance(choice, str) and is_function(choice):
                file, _, function = choice.rpartition(":")
                places[choice] = f"{Path(file).expanduser().resolve()}:{function}"
            elif isinstance(choice, str) and choice.lower() not in (*built_in, "none"):
                places[choice] = choice
    _objects[run.config().id] = objects
    if places:
        try:
            _places_file(run).parent.mkdir(parents=True, exist_ok=True)
            write_json(_places_file(run), places)
        except OSError:
            pass  # With a read-only cache, `eval` asks for them.


def located_code(run: RunFolder, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that name code, with the places that were noted when this user began the run."""
    try:
        places = json.loads(_places_file(run).read_bytes())
    except (OSError, ValueError):
        places = {}
    places |= _objects.get(run.config().id, {})
    located: dict[str, Any] = {}
    for name, built_in in _BUILT_IN.items():
        choices = [str(choice) for choice in as_list(defaults.get(name))]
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
    return Path(constants.HF_ASSETS_CACHE, "offleash", "run-code", f"{digest(run.config().id)}.json")


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
