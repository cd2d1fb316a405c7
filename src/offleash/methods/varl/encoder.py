"""Turning a text into one vector: the mean of a Hugging Face model's states, read one window at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from offleash.engine.packing import batch_by_tokens

_LONGEST_WINDOW, _TOKENS_IN_A_PASS = 4096, 2048


class Example(NamedTuple):
    question: str
    text: str


class _Window(NamedTuple):
    ids: list[int]
    context: int
    """How many of the window's tokens come before the text."""


class Encoder:
    def __init__(self, body: Any, tokenizer: Any, note: Callable[[str], None]) -> None:
        self.body, self._tokenizer, self._note = body.float().eval(), tokenizer, note
        config = body.config.get_text_config()
        self.hidden_size = config.hidden_size
        positions = getattr(config, "max_position_embeddings", None) or _LONGEST_WINDOW
        # RoBERTa's first two positions are not for tokens.
        self._width = min(positions - 2, tokenizer.model_max_length, _LONGEST_WINDOW)

    def passes(
        self, examples: Sequence[Example], *, middle_layer: bool = False
    ) -> Iterator[tuple[list[Example], Tensor]]:
        """Yield the examples in batches, with the mean state of each text's tokens."""
        windowed = [(example, self._windows(example)) for example in examples]
        for batch in batch_by_tokens(
            windowed, lambda pair: sum(len(each.ids) for each in pair[1]), _TOKENS_IN_A_PASS
        ):
            windows = [window for _, of_one in batch for window in of_one]
            rows = [torch.tensor(window.ids) for window in windows]
            ids = nn.utils.rnn.pad_sequence(rows, batch_first=True).to(self.body.device)
            places = torch.arange(ids.shape[1], device=ids.device)
            present = places < ids.new_tensor([len(window.ids) for window in windows])[:, None]
            of_text = present & (places >= ids.new_tensor([window.context for window in windows])[:, None])
            output = self.body(
                input_ids=ids, attention_mask=present.long(), output_hidden_states=middle_layer
            )
            layers = output.hidden_states
            states = layers[len(layers) // 2] if middle_layer else output.last_hidden_state
            sizes = [len(of_one) for _, of_one in batch]
            sums, counts = (states * of_text[..., None]).sum(1).split(sizes), of_text.sum(1).split(sizes)
            means = [total.sum(0) / count.sum() for total, count in zip(sums, counts, strict=True)]
            yield [example for example, _ in batch], torch.stack(means)

    def _windows(self, example: Example) -> list[_Window]:
        tokenizer = self._tokenizer
        question, text = (
            tokenizer.encode(each.encode(errors="replace").decode(), add_special_tokens=False, verbose=False)
            for each in example
        )
        first, gap = (
            [token for token in tokens if token is not None][:1]
            for tokens in (
                (tokenizer.cls_token_id, tokenizer.bos_token_id),
                (tokenizer.sep_token_id, tokenizer.eos_token_id, 0),
            )
        )
        if len(question) + len(text) + 3 > self._width and len(question) > self._width // 2:
            question = question[-(self._width // 2) :]
            self._note(f"Of long questions, the discriminator sees only the last {len(question):,} tokens.")
        context = first + (question + gap if question else [])
        room = self._width - len(context) - 1
        if len(text) > room:
            self._note(
                f"Some texts are over the discriminator's {self._width:,} tokens. It reads all of each, in windows."
            )
        return [
            _Window(context + text[at : at + room] + gap, len(context))
            for at in range(0, len(text) or 1, room)
        ]
