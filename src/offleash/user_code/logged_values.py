"""Converting what users' functions log into values that JSON can hold."""

import math
import numbers
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

_MAX_DEPTH = 20


def plain(value: Any, depth: int = 0) -> Any:
    """Return a copy with Python's own numbers, None for those that are not finite, and text for other objects."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, numbers.Real | Decimal):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, Mapping) and depth < _MAX_DEPTH:
        return {str(key): plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple) and depth < _MAX_DEPTH:
        return [plain(item, depth + 1) for item in value]
    return str(value)


def other_fields(fields: Mapping[str, Any], *read: str) -> dict[str, Any]:
    return {str(name): plain(value) for name, value in fields.items() if name not in read}
