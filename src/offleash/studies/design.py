"""Reading a study's TOML file, and expanding its arms and sweeps into variants."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from offleash.errors import OffleashError
from offleash.records.config import Beginning
from offleash.records.seeds import digest
from offleash.settings import EvalSet, Settings, Several, as_json, read_toml, with_underscores
from offleash.settings.redaction import HIDDEN, redacted_text

MOST_RUNS = 10_000
_TOO_MANY = f"it comes to more than {MOST_RUNS:,} runs. Sweep less, or use fewer seeds"
_RESERVED_SETTINGS = {
    "steps": "[budget]",
    "seed": "seeds",
    "out": "--out",
    "no_eval": "the study",
    "dry_run": "the study",
}
_Table = BeforeValidator(lambda value: with_underscores(value) if isinstance(value, Mapping) else value)
_Options = Annotated[dict[str, Any], _Table]
_Counted = BeforeValidator(
    lambda seeds: range(min(seeds, MOST_RUNS + 1)) if isinstance(seeds, int) else seeds
)


def _points(sweep: Any) -> Any:
    """Expand a table of lists into every combination of their values."""
    if not isinstance(sweep, Mapping):
        return sweep
    for name, values in sweep.items():
        if not isinstance(values, list) or not values:
            raise ValueError(f"sweep.{name} cannot be {values!r}. Give it a list of values")
    if math.prod(map(len, sweep.values())) > MOST_RUNS:
        raise ValueError(_TOO_MANY)
    return [dict(zip(sweep, values, strict=True)) for values in product(*sweep.values())]


_Sweep = Annotated[list[_Options], BeforeValidator(_points)]


class Budget(Settings):
    """How much each run may spend, in steps, generated tokens or seconds."""

    steps: int | None = Field(None, ge=1)
    tokens: int | None = Field(None, ge=1)
    seconds: float | None = Field(None, gt=0)
    calibrate: Literal["variants", "arms"] = "variants"
    """With "arms", every point of a sweep takes its arm's number of steps, which saves pilot runs."""

    @model_validator(mode="after")
    def _one_unit(self) -> Self:
        if sum(amount is not None for amount in (self.steps, self.tokens, self.seconds)) != 1:
            raise ValueError("give [budget] exactly one of steps, tokens and seconds")
        return self

    @property
    def unit(self) -> str:
        return "steps" if self.steps else "tokens" if self.tokens else "seconds"

    @property
    def amount(self) -> float:
        return float(getattr(self, self.unit))

    def steps_of(self, variant: "Variant") -> int | None:
        return self.steps and max(1, round(self.steps * variant.share))


class Primary(Settings):
    """The comparison that is fixed before any result is seen."""

    arm: str
    against: str
    measure: Annotated[list[str], Several] = Field(["pass@1"], min_length=1)


class Arm(Settings, extra="allow"):
    """One of the methods compared. Its keys other than `sweep` are settings of `train`."""

    sweep: _Sweep | None = None


@dataclass(frozen=True)
class Variant:
    """An arm at its own settings, or at one point of its sweep."""

    arm: str
    swept: dict[str, Any]
    options: dict[str, Any]
    share: float = 1.0
    """Its fraction of the budget."""
    like: Beginning | None = None
    """Its new runs take the defaults that the study's earlier ones had."""

    @property
    def name(self) -> str:
        return ", ".join([self.arm, *(f"{name}={value}" for name, value in self.swept.items())])

    @property
    def folder_name(self) -> str:
        readable = re.sub(r"[^a-z0-9.+=-]+", "-", self.name.lower()).strip(".-")[:60]
        return f"{readable}-{digest(self.name)[:6]}".lstrip("-")


class Design(Settings):
    title: str | None = None
    seeds: Annotated[list[int], _Counted] = Field([0, 1, 2, 3, 4], min_length=1)
    k: int | None = Field(None, ge=1, le=1_000_000)
    budget: Annotated[Budget, _Table]
    primary: Annotated[Primary, _Table]
    show: Annotated[list[str], Several] = Field([])
    other_skill: Annotated[EvalSet | None, _Table] = None
    settings: _Options = Field({})
    sweep: _Sweep = Field([])
    arms: dict[str, Annotated[Arm, _Table]]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("a seed is listed twice, which would count one run as two")
        compared = {self.primary.arm, self.primary.against}
        if len(compared) < 2 or not compared <= self.arms.keys():
            raise ValueError(f"[primary] must name two of the arms: {', '.join(self.arms)}")
        variants = self.variants()
        if len(variants) * len(self.seeds) > MOST_RUNS:
            raise ValueError(_TOO_MANY)
        for name, decider in _RESERVED_SETTINGS.items():
            if any(name in variant.options for variant in variants):
                raise ValueError(f"{name} is not for an arm to set, as {decider} decides that")
        return self

    def variants(self) -> list[Variant]:
        """Return each arm at its own settings, followed by the other points of its sweep."""
        variants: dict[str, Variant] = {}
        for name, arm in self.arms.items():
            own = {"recipe": name, **self.settings, **(arm.model_extra or {})}
            for point in [{}, *(self.sweep if arm.sweep is None else arm.sweep)]:
                swept = as_json({key: value for key, value in point.items() if own.get(key) != value})
                options = own | point
                share = options.pop("budget_share", 1.0)
                if isinstance(share, bool) or not isinstance(share, int | float) or not 0 < share <= 100:
                    raise ValueError(f"budget_share cannot be {share!r}. Give a number such as 0.5")
                variant = Variant(name, swept, options, share)
                if variants.setdefault(variant.name, variant) != variant and HIDDEN in variant.name:
                    raise ValueError(
                        f"two points of a sweep are both shown as {variant.name}. Make each an arm"
                    )
        return list(variants.values())


def read_design(source: Path | Mapping[str, Any]) -> Design:
    try:
        return Design(**(read_toml(source) if isinstance(source, Path) else with_underscores(source)))
    except ValidationError as error:
        faults = error.errors()
        fault = next((each for each in faults if each["type"] == "extra_forbidden"), faults[0])
        place = ".".join(map(str, fault["loc"]))
        shown = redacted_text(repr(as_json(fault["input"])))
        problem = {
            "value_error": str(fault.get("ctx", {}).get("error")).rstrip("."),
            "missing": f"{place} is missing. A study needs [budget], [primary] with arm and against, and [arms.NAME]",
            "extra_forbidden": f"{place} is not a key of a study. Settings of `train` go under [settings]",
        }.get(
            fault["type"],
            f"{place} cannot be {shown}. {fault['msg'].replace('Input should', 'It must')}",
        )
        raise OffleashError(f"In {source if isinstance(source, Path) else 'the study'}, {problem}.") from None
