"""Ids and seeds that depend on content alone, so they are the same in every process and run."""

import hashlib
import json


def digest(*parts: object) -> str:
    """Sixteen hexadecimal digits."""
    encoded = json.dumps(parts, sort_keys=True, default=str).encode()
    return hashlib.sha256(encoded).hexdigest()[:16]


def derive_seed(*parts: object) -> int:
    """Return a 63-bit seed for the random stream that the parts identify."""
    return int(digest(*parts), 16) >> 1
