"""What every group of settings is made of."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
)


def listed(value: Any) -> Any:
    return value if isinstance(value, list) else list(value) if isinstance(value, tuple) else [value]


def about(description: str, default: Any = None, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


Several = BeforeValidator(listed)
Name = BeforeValidator(lambda name: name.lower().replace("_", "-") if isinstance(name, str) else name)
Precision = BeforeValidator(lambda name: {"fp32": "float32", "bf16": "bfloat16"}.get(str(name).lower(), name))


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


SomeSettings = TypeVar("SomeSettings", bound=Settings)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def with_underscores(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key.lower().replace("-", "_"): value for key, value in table.items()}
