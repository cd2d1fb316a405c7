"""The unit in which the length of a text is counted."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from offleash.errors import OffleashError
from offleash.overthinking_audit.spans import Span, words_of


class LengthCounter:
    """Splits texts into the tokens of a given tokenizer, or else into words."""

    def __init__(self, tokenizer: Any = None) -> None:
        """`tokenizer` is a hub name, a folder, a run, a tokenizer.json or a loaded tokenizer."""
        self.unit = "words" if tokenizer is None else "tokens"
        named = isinstance(tokenizer, str | os.PathLike)
        self.name: str | None = os.fspath(tokenizer) if named else getattr(tokenizer, "name_or_path", None)
        self._tokenizer = None if tokenizer is None else _load(tokenizer)

    def units(self, texts: Sequence[str]) -> list[list[Span]]:
        if self._tokenizer is None:
            return list(map(words_of, texts))
        # The tokenizer rejects lone surrogates. Each becomes one "?", which keeps the offsets.
        whole = [text.encode(errors="replace").decode() for text in texts]
        return [each.offsets for each in self._tokenizer.encode_batch(whole, add_special_tokens=False)]


def _load(given: Any) -> Any:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    try:
        if isinstance(given, str | os.PathLike):
            path = Path(given).expanduser()
            files = (
                each
                for each in (path, path / "tokenizer.json", path / "model/tokenizer.json")
                if each.is_file()
            )
            tokenizer = Tokenizer.from_file(
                str(next(files, None) or hf_hub_download(str(given), "tokenizer.json"))
            )
        else:
            tokenizer = Tokenizer.from_str(getattr(given, "backend_tokenizer", given).to_str())
    except Exception as error:  # tokenizers raises nothing narrower.
        raise OffleashError(
            f"Cannot load the tokenizer {str(given)[:200]}: {str(error).strip().splitlines()[0]} "
            "Give --tokenizer a hub name, or a folder with a tokenizer.json."
        ) from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
