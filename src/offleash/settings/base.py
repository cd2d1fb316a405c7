"""The base class of every group of settings, and `about`, which declares their fields."""

import inspect
import os
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
)

_LIKE_AN_ADDRESS = re.compile(r":/|\?|^[^/]*(?:@|:\d+/)|^[\w-]+(?:\.[\w-]+)+/.+/")


def listed(value: Any) -> Any:
    return value if isinstance(value, list) else list(value) if isinstance(value, tuple) else [value]


OnChange = Literal["refuse", "allow", "rounding", "sampling", "content"]
"""What it means for a resumed run that a setting has changed.

refuse    The run would become another one, so it is not resumed.
allow     The weights do not depend on the setting.
rounding  Sums are grouped differently, so the weights differ by rounding. The run says so.
sampling  A seed draws other tokens, while the method stays the same. The run says so.
content   The setting names a model or a file that may move, and its content is compared instead.
"""


def about(
    description: str,
    default: Any = None,
    *,
    on_change: OnChange = "refuse",
    keep_stored: bool = False,
    common: bool = False,
    metavar: str | None = None,
    takes_rows: bool = False,
    hides_columns: bool = False,
    warn_if_unused: bool = False,
    **limits: Any,
) -> Any:
    """Declare a setting, with the limits that pydantic's `Field` takes.

    `offleash train --help` lists the `common` settings, and `metavar` stands for the value there. A setting that
    `takes_rows` may hold a whole data set, which is not stored with the run. One that `hides_columns` holds
    templates, and the columns that they name are kept out of the prompts. A setting that nothing in the run uses is
    refused, unless it is declared `warn_if_unused`.

    A resumed run keeps the defaults that it began with, as `plan/defaults.py` describes. A `keep_stored` setting is
    kept from the moment that it has a value, even one that was given.
    """
    traits: dict[str, Any] = {
        "on_change": on_change,
        "keep_stored": keep_stored,
        "common": common,
        "metavar": metavar,
        "takes_rows": takes_rows,
        "hides_columns": hides_columns,
        "warn_if_unused": warn_if_unused,
    }
    return Field(default, description=description, json_schema_extra=traits, **limits)


def plain_name(name: Any) -> Any:
    """Return a typed name as the tables spell it: in lower case, and with hyphens."""
    return name.lower().replace("_", "-") if isinstance(name, str) else name


Several = BeforeValidator(listed)
Name = BeforeValidator(plain_name)
_NAME_OR_FILE = BeforeValidator(
    lambda name: name if isinstance(name, str) and ".py:" in name else plain_name(name)
)
RecipeChoice = Annotated[str | Callable[..., Any], _NAME_OR_FILE]
Precision = BeforeValidator(
    lambda name: {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}.get(str(name).lower(), name)
)


GIVEN, TASK, RECIPE, DEFAULT = "given", "the task", "the recipe", "the plain default"


class Resolved(NamedTuple):
    value: Any
    origin: str
    """`GIVEN` by the user, or else where the value comes from."""


Layer = Mapping[str, Resolved]
SomeSettings = TypeVar("SomeSettings", bound="Settings")


class Settings(BaseModel):
    """A group of settings is immutable, and refuses names that it does not know."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True, defer_build=True
    )
    heading: ClassVar[str | None] = None
    """The help lists the group's flags under this heading, or else under the names of the methods that use them."""
    _origins: dict[str, str] = PrivateAttr({})

    def layer(self) -> Layer:
        """Return the settings that have been decided, to resolve further. The rest have their fields' defaults."""
        decided = (name for name in type(self).model_fields if name in self.model_fields_set)
        return {name: Resolved(getattr(self, name), self._origins.get(name, GIVEN)) for name in decided}

    def given(self) -> Layer:
        return {name: choice for name, choice in self.layer().items() if choice.origin == GIVEN}

    def only(self, group: type[SomeSettings]) -> SomeSettings:
        """Return the settings of that group alone, so that a part cannot read what it has not declared."""
        return group.model_construct(**{name: getattr(self, name) for name in group.model_fields})

    def hiding_templates(self) -> list[str]:
        """Return the templates whose columns must stay out of the prompts."""
        return [template for name, value in self if self.trait(name, "hides_columns") for template in value]

    @classmethod
    def owners(cls) -> dict[str, type["Settings"]]:
        """Return the class that declares each setting, which is this one or one that it extends."""
        classes = [each for each in reversed(cls.__mro__) if issubclass(each, Settings)]
        return {
            name: each
            for each in classes
            for name in inspect.get_annotations(each)
            if name in cls.model_fields
        }

    @classmethod
    def trait(cls, name: str, trait: str) -> Any:
        """Return one of the keyword arguments with which `about` declared a setting."""
        traits = cls.model_fields[name].json_schema_extra
        return traits.get(trait) if isinstance(traits, dict) else None


def is_address(value: Any) -> bool:
    return isinstance(value, str) and value.lower().startswith(("http://", "https://"))


def _endpoint(value: Any) -> Any:
    # A mistyped address would be taken for a model's name, and quoted with its key.
    if not isinstance(value, str) or not _LIKE_AN_ADDRESS.search(value) or os.path.lexists(value):
        return value
    url = value.strip()
    try:
        parts = urlsplit(url)
        usable = (
            is_address(url) and parts.hostname and parts.port != 0 and url.isprintable() and " " not in url
        )
    except ValueError:
        usable = False
    if not usable:
        raise ValueError(
            "An endpoint's address looks like http://HOST:8080/v1. Correct that of --judge or --summariser."
        )
    if "@" in parts.netloc or parts.query:
        raise ValueError(
            "An endpoint's address may hold no key as a password or a query. Put that in OFFLEASH_API_KEY."
        )
    return (
        f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/chat/completions') or '/v1'}"
    )


ModelOrEndpoint = BeforeValidator(_endpoint)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def with_underscores(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key.lower().replace("-", "_"): value for key, value in table.items()}
