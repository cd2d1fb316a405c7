"""Finding the token sequences that spell a marker, and the span of each token in decoded text."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

from tokenizers.decoders import DecodeStream

from offleash.errors import OffleashError

Spellings = tuple[tuple[int, ...], ...]

# Without a space before it, a shorter lower-case word is mostly part of another, as "or" is of "color".
_SHORTEST_UNSPACED = 4


def spellings_of(markers: Iterable[str], tokenizer: Any) -> Spellings:
    """Return each marker's token ids in lower case, capitalised and in capitals, after a space or a newline."""
    found: dict[tuple[int, ...], None] = {}
    for marker in markers:
        for cased in dict.fromkeys((marker, marker.capitalize(), marker.upper())):
            contexts = [("1", f" {cased}")]
            if not cased.islower() or len(cased) >= _SHORTEST_UNSPACED:
                contexts.append(("1\n", cased))
            for before, text in contexts:
                # Encoded alone, a text may gain a leading space that it would not have after another.
                head, joined = (
                    tokenizer.encode(each, add_special_tokens=False) for each in (before, before + text)
                )
                ids = joined[len(head) :] if joined[: len(head)] == head else ()
                if ids and tokenizer.decode(ids, clean_up_tokenization_spaces=False).strip() == cased:
                    found[tuple(ids)] = None
    return tuple(sorted(found))


def token_spans(ids: Sequence[int], tokenizer: Any) -> list[tuple[int, int]]:
    """Return each token's span in the decoded text. A character of several tokens goes to the last of them."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        raise OffleashError(
            "This tokenizer cannot say where its tokens lie. Give a model with a tokenizer.json."
        )
    stream = DecodeStream(skip_special_tokens=False)
    return list(pairwise(accumulate((len(stream.step(backend, token) or "") for token in ids), initial=0)))
