"""Between a model's tokens and text: how it spells markers, and where in its text each token lies."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

from tokenizers.decoders import DecodeStream

from offleash.errors import OffleashError

Spellings = tuple[tuple[int, ...], ...]

# Without a space before it, a shorter word in lower case is mostly part of another, as "or" is of "color".
_SHORTEST_UNSPACED = 4


def spellings_of(markers: Iterable[str], tokenizer: Any) -> Spellings:
    """Each in lower case, capitalised and in capitals, after a space and at the start of a line."""
    found: dict[tuple[int, ...], None] = {}
    for marker in markers:
        for cased in dict.fromkeys((marker, marker.capitalize(), marker.upper())):
            part_of_words = cased.islower() and len(cased) < _SHORTEST_UNSPACED
            for before, text in (("1", f" {cased}"), *(() if part_of_words else [("1\n", cased)])):
                # Encoded alone, a text may gain a leading space that it would not have after another.
                head, joined = (
                    tokenizer.encode(each, add_special_tokens=False) for each in (before, before + text)
                )
                ids = joined[len(head) :] if joined[: len(head)] == head else ()
                if ids and tokenizer.decode(ids, clean_up_tokenization_spaces=False).strip() == cased:
                    found[tuple(ids)] = None
    return tuple(sorted(found))


def token_spans(ids: Sequence[int], tokenizer: Any) -> list[tuple[int, int]]:
    """Where in the decoded text each token lies. A character of several tokens goes to the last of them."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        raise OffleashError(
            "This tokenizer cannot say where its tokens lie. Give a model with a tokenizer.json."
        )
    stream = DecodeStream(skip_special_tokens=False)
    return list(pairwise(accumulate((len(stream.step(backend, token) or "") for token in ids), initial=0)))
