"""Listing all the sequences of tokens with which a model can write one text."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any


class Tokenizations:
    """Finds every sequence of ids that a tokenizer decodes to a short ASCII text."""

    def __init__(self, tokenizer: Any, excluded: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._by_text: defaultdict[str, list[int]] = defaultdict(list)
        for token in range(len(tokenizer)):
            if token not in excluded:
                self._by_text[self._decode((token,))].append(token)
        self._longest = max(map(len, self._by_text))

    def of(self, text: str, most_tokens: int, start: tuple[int, ...] = ()) -> Iterator[tuple[int, ...]]:
        """Yield the sequences of up to so many tokens that begin with `start`."""
        written = self._decode(start)
        if not text.startswith(written):
            return
        if written == text:
            yield start
        rest = text[len(written) :]
        if len(start) == most_tokens or len(rest) > (most_tokens - len(start)) * (self._longest + 1):
            return
        # Decoded alone, a token may lose the space that it begins with.
        pieces = {
            each[:length] for each in (rest, rest.removeprefix(" ")) for length in range(self._longest + 1)
        }
        for piece in sorted(pieces):
            for token in self._by_text.get(piece, ()):
                yield from self.of(text, most_tokens, (*start, token))

    def _decode(self, ids: tuple[int, ...]) -> str:
        return str(
            self._tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)
        )
