"""A stop string ends a completion with the token that completes it, however the text is cut into tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenizers import Tokenizer


@dataclass(frozen=True)
class StopStrings:
    texts: tuple[str, ...]
    tokenizer: Tokenizer = field(compare=False, repr=False)

    def end(self, ids: Sequence[int]) -> bool:
        """Return whether the last tokens hold a stop string. Call this after every token."""
        # A token has a byte at least. One more is read, since a decoder may drop the first one's leading space.
        recent = ids[-1 - max(len(text.encode()) for text in self.texts) :]
        decoded = self.tokenizer.decode(list(recent), skip_special_tokens=False)
        return any(text in decoded for text in self.texts)

    def cut(self, completion: str) -> str:
        """Return what comes before the first stop string."""
        return completion[
            : min((completion.find(text) for text in self.texts if text in completion), default=None)
        ]
