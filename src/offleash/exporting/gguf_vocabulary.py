"""Writing a tokenizer into a GGUF file. llama.cpp supports only a fixed list of tokenizer kinds."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from gguf import GGUFWriter, TokenType

_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# This maps each pre-tokenizer for byte-level BPE to llama.cpp's name for it.
_PRE_TOKENIZERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_SPLIT.replace("DIGITS", r"\p{N}"),): "qwen2",
    (_SPLIT.replace("DIGITS", r"\p{N}{1,3}"),): "llama-bpe",
}
_SPACE, _BYTE = "▁", re.compile(r"<0x[0-9A-F]{2}>")
_NEVER_MERGED = -1e9


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        backend = getattr(tokenizer, "backend_tokenizer", None)
        self._parts: dict[str, Any] = json.loads(backend.to_str()) if backend else {"model": {}}
        self._model = self._parts["model"]
        self._pre = _PRE_TOKENIZERS.get(
            tuple(filter(None, map(_split_name, _steps(self._parts.get("pre_tokenizer")))))
        )

    @property
    def known(self) -> bool:
        """Return whether llama.cpp has an equivalent of this tokenizer."""
        return self._model.get("type") == "BPE" and bool(self._pre or self._model["byte_fallback"])

    def write(self, writer: GGUFWriter, size: int, stop_ids: Sequence[int]) -> None:
        """Write the tokenizer, padded to the embedding's `size`, which may have rows that no token uses."""
        tokenizer, added = self._tokenizer, {each["id"]: each for each in self._parts["added_tokens"]}
        texts = {index: text for text, index in self._model["vocab"].items()}
        texts |= {index: each["content"] for index, each in added.items()}

        def kind(index: int) -> TokenType:
            if index not in texts:
                return TokenType.UNUSED
            if not self._pre and texts[index] == self._model["unk_token"]:
                return TokenType.UNKNOWN
            if index in added:
                return TokenType.CONTROL if added[index]["special"] else TokenType.USER_DEFINED
            return TokenType.BYTE if not self._pre and _BYTE.fullmatch(texts[index]) else TokenType.NORMAL

        tokens = [texts.get(index, f"[UNUSED{index}]") for index in range(size)]
        writer.add_token_list(tokens)
        writer.add_token_types([kind(index) for index in range(size)])
        if self._pre:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self._pre)
            writer.add_token_merges([" ".join(pair) for pair in self._model["merges"]])
        else:
            # llama.cpp merges the pair whose result scores highest, so an earlier merge gets a higher score.
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(self._model["merges"])))}
            writer.add_tokenizer_model("llama")
            writer.add_token_scores(
                [-float(ranks[each]) if each in ranks else _NEVER_MERGED for each in tokens]
            )
            writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith(_SPACE))

        add_stops = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
        for add, token in (
            (writer.add_bos_token_id, tokenizer.bos_token_id),
            (writer.add_unk_token_id, tokenizer.unk_token_id),
            (writer.add_pad_token_id, tokenizer.pad_token_id),
            *zip(add_stops, stop_ids, strict=False),
        ):
            if token is not None:
                add(token)
        around = tokenizer.encode("a")
        writer.add_add_bos_token(around[0] == tokenizer.bos_token_id)
        writer.add_add_eos_token(around[-1] == tokenizer.eos_token_id)
        if isinstance(template := tokenizer.chat_template, Mapping):
            writer.add_chat_template([{"name": name, "template": each} for name, each in template.items()])
        elif template:
            writer.add_chat_template(template)


def _steps(pre_tokenizer: Mapping[str, Any] | None) -> Sequence[Mapping[str, Any]]:
    return pre_tokenizer.get("pretokenizers", [pre_tokenizer]) if pre_tokenizer else []


def _split_name(step: Mapping[str, Any]) -> str | None:
    """Return a name for how a pre-tokenizer step splits text, or None if it does not split.

    A variant that llama.cpp lacks gets a name that matches no known pre-tokenizer.
    """
    if step.get("add_prefix_space") or step.get("individual_digits") is False or step.get("invert"):
        return "another"
    if step["type"] == "Split":
        return str(step["pattern"].get("Regex"))
    return None if step["type"] == "ByteLevel" and not step["use_regex"] else str(step["type"])
