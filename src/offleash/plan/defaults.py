"""Where each setting of `train` comes from, if the user does not give it.

`with_defaults` lists the layers in order. A few defaults need the problems, and `with_defaults_from_problems` adds
them. A setting that has a value is never changed.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from offleash.data.generated import defaults_of
from offleash.engine.devices import choose_device, compiling_pays
from offleash.engine.models import ModelSource
from offleash.errors import OffleashError
from offleash.grading.verifiers.base import Verifier
from offleash.loading.engines import precision_for
from offleash.methods.registry import RECIPES, AllSettings
from offleash.plan.checks import used_settings
from offleash.plan.recipes import find_recipes, has_own_recipe
from offleash.records.config import Beginning
from offleash.settings import (
    DEFAULT,
    GIVEN,
    RECIPE,
    TASK,
    EvalSettings,
    Layer,
    Resolved,
    Settings,
    TrainSettings,
    as_flags,
    as_json,
    flag,
    layer,
    plain_defaults,
    resolve,
    values_of,
)
from offleash.training.auto_lr import LORA_LR_FACTOR
from offleash.training.task import Task

_STEPS_THAT_TIME_ENDS, _USUAL_STEPS_IN_A_MINUTE = 100_000, 20
_QLORA_RANK = 16


def with_defaults(given: TrainSettings, model: ModelSource | None, begun: Beginning | None) -> TrainSettings:
    """Resolve a run's settings. Without a `model`, those that depend on it stay open."""
    of_task = _of_task(given)
    plain_lr = layer(
        DEFAULT, {"lr": plain_defaults(AllSettings)["lr"]}
    )  # As a layer, it is scaled for a LoRA too.
    defaults = [of_task, _of_nested_recipe(given), _of_recipe(given), plain_lr]
    if given.lora_rank or (model and (model.adapter or model.in_4bit)):
        defaults = list(map(_for_a_lora, defaults))
    return resolve(
        AllSettings,
        _of_adapter(given, model) if model else {},
        given.layer(),
        _of_minutes(given, of_task),
        _as_begun(given, begun, of_task) if begun else {},
        layer("4 bits", {"lora_rank": _QLORA_RANK} if model and model.in_4bit else {}),
        *defaults,
        of_machine(given, model) if model else {},
    )


def with_defaults_from_problems(
    settings: TrainSettings,
    model: ModelSource,
    task: Task,
    of_eval_sets: Sequence[Verifier | None],
    *,
    samples: bool,
) -> TrainSettings:
    derived: dict[str, Resolved] = {}
    steps = settings.steps
    if settings.epochs:
        steps = math.ceil(round(settings.epochs * len(task.problems) / settings.prompts_per_step, 6)) or 1
        derived["steps"] = Resolved(steps, "--epochs")
    if settings.early_stopping_patience and not settings.metric_for_best_model:
        measure = "pass@1" if all(of_eval_sets) else "reward"
        derived["metric_for_best_model"] = Resolved(measure, "--early-stopping-patience")
    if settings.minutes:
        steps = min(steps, math.ceil(settings.minutes * _USUAL_STEPS_IN_A_MINUTE))
    # Where nothing is sampled, only a GPU has something to compile: its update.
    group = settings.group_size if samples else int(choose_device(settings.device).type == "cuda")
    rollouts = steps * settings.prompts_per_step * group
    of_size = of_job_size(settings, model, rollouts * settings.max_new_tokens)
    return resolve(AllSettings, {**settings.layer(), **derived}, of_size)


def _of_minutes(given: TrainSettings, of_task: Layer) -> Layer:
    """Let the time end the run, unless its stages or its schedule are laid over a number of steps."""
    decided, recipe = values_of({**of_task, **given.layer()}), RECIPES.get(str(given.recipe))
    has_schedule = decided.get("schedule", "constant") != "constant" or decided.get("warmup_ratio")
    is_open = given.minutes and recipe and not (recipe.divides_steps or has_schedule)
    return layer("--minutes", {"steps": _STEPS_THAT_TIME_ENDS} if is_open else {})


def _of_adapter(given: TrainSettings, model: ModelSource) -> Layer:
    """An adapter trains on at its own shape, so a flag may only repeat that."""
    if not model.adapter:
        if given.lora_alpha and not (given.lora_rank or model.in_4bit):
            raise OffleashError("--lora-alpha is for an adapter. Add --lora-rank, or leave it out.")
        return {}
    shape = {
        "lora_rank": getattr(model.adapter, "r", 0),
        "lora_alpha": getattr(model.adapter, "lora_alpha", None),
    }
    for name, value in shape.items():
        if getattr(given, name) not in (None, 0, value):
            raise OffleashError(
                f"{model.name} is an adapter, and training goes on at its rank and alpha. Leave out {flag(name)}."
            )
    return layer("the adapter", shape)


def _as_begun(given: TrainSettings, begun: Beginning, of_task: Layer) -> Layer:
    """Return the stored values that a run keeps. A flag that it does not keep must be given again."""
    plain, kept = plain_defaults(AllSettings), {}
    for name in begun.settings.keys() & plain.keys():
        value, origin = begun.settings[name], begun.origins.get(name, DEFAULT)
        if _is_kept(name, value, origin, of_task):
            is_no_default_today = origin == GIVEN or (origin == DEFAULT and value != plain[name])
            kept[name] = Resolved(value, "the stored run" if is_no_default_today else origin)
    # On another kind of device 16 bits may be slow or missing, so that device's default applies.
    moved = begun.device and torch.device(begun.device).type != choose_device(given.device).type
    if moved and begun.settings.get("precision") in ("bfloat16", "float16"):
        del kept["precision"]
    return kept


def _is_kept(name: str, value: Any, origin: str, of_task: Layer) -> bool:
    if AllSettings.trait(name, "keep_stored"):
        return value is not None
    if name in of_task:
        return True  # Even if it was given, since the oldest runs do not say, and began before tasks had defaults.
    # A config.json may come from anyone, so it supplies no text that could name code or an address.
    is_text = not isinstance(value, bool | int | float | None) and name not in ("stop_token", "schedule")
    return origin != GIVEN and AllSettings.trait(name, "on_change") == "refuse" and not is_text


def offered_by_task(given: TrainSettings | EvalSettings, task: str | None, recipe: Any = None) -> Layer:
    """Return all that a built-in task or a lab world suggests, with what it has for that recipe."""
    if task is None or given.no_task_defaults:
        return {}
    offered = dict(defaults_of(task, given.model))
    return layer(TASK, offered | offered.pop("recipes", {}).get(recipe, {}))


def _of_task(given: TrainSettings) -> Layer:
    offered = offered_by_task(given, given.task, given.recipe)
    # Finding a user's recipe would run its file, and it may read any setting.
    if not offered or has_own_recipe(given):
        return offered
    used = used_settings(given, find_recipes(given).values())
    return {name: choice for name, choice in offered.items() if name in used}


def _of_recipe(given: TrainSettings) -> Layer:
    defaults = RECIPES[str(given.recipe)].defaults if given.recipe in RECIPES else {}
    if _nested_recipes(given):
        # A clip or the KL has no plain default. It stays open, so that each of the recipes takes its own.
        plain = plain_defaults(AllSettings)
        defaults = {name: value for name, value in defaults.items() if plain[name] is not None}
    return layer(RECIPE, defaults)


def _of_nested_recipe(given: TrainSettings) -> Layer:
    """The recipe that trains the final model, such as ExpDis's --student-recipe, brings the learning rate."""
    for name in _nested_recipes(given):
        if name in RECIPES and (lr := RECIPES[name].defaults.get("lr")):
            return {"lr": Resolved(lr, f"the nested recipe {name}")}
    return {}


def _nested_recipes(given: TrainSettings) -> list[Any]:
    nested = RECIPES[str(given.recipe)].nested if given.recipe in RECIPES else ()
    return [choice for name in nested if (choice := getattr(given, name))]


def _for_a_lora(defaults: Layer) -> Layer:
    if "lr" not in defaults:
        return defaults
    lr, origin = defaults["lr"]
    return {**defaults, "lr": Resolved(lr * LORA_LR_FACTOR, f"{origin}, × {LORA_LR_FACTOR} for a LoRA")}


def of_machine(given: TrainSettings | EvalSettings, model: ModelSource) -> Layer:
    return layer("the model and machine", {"precision": precision_for(given, model)})


def of_job_size(settings: TrainSettings | EvalSettings, model: ModelSource, most_tokens: int) -> Layer:
    device = choose_device(settings.device)
    has_work = not settings.uses_servers or (device.type == "cuda" and isinstance(settings, TrainSettings))
    pays = has_work and not model.in_4bit and compiling_pays(device, model.config, most_tokens)
    return layer("the job's size", {"torch_compile": pays})


def defaults_by_origin(settings: Settings) -> dict[str, dict[str, Any]]:
    """Return the values that the user did not give. Of the plain defaults, those of the common flags stand for all."""
    plain, decided = plain_defaults(type(settings)), settings.layer()
    found: dict[str, dict[str, Any]] = {}
    for name, value in as_json(settings).items():
        origin = decided[name].origin if name in decided else DEFAULT
        if origin != GIVEN and (origin != DEFAULT or (settings.trait(name, "common") and plain[name])):
            found.setdefault(origin, {})[name] = value
    return dict(sorted(found.items(), key=lambda each: each[0] == DEFAULT))


def task_defaults_note(settings: TrainSettings | EvalSettings) -> str | None:
    """Return a sentence that names the task's defaults which differ from the plain ones, or None if none does."""
    plain = plain_defaults(type(settings))
    taken = {name: value for name, (value, origin) in settings.layer().items() if origin.startswith(TASK)}
    own = {name: value for name, value in taken.items() if value != plain[name]}
    return f"Defaults for {settings.task}: {as_flags(own)}." if own else None
