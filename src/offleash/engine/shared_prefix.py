"""A shared prefix lets a group that is too large for one micro-batch compute its prompt only once.

The prompt's keys and values are kept, and each micro-batch adds its gradients to them. One backward pass then
carries the sum through the prompt.
"""

import torch
from torch import Tensor

from offleash.engine.kernels.attention import KeysAndValues, Layer, PackedLayout, Segment


class SharedPrefix:
    """The layout of the prompt's forward pass, which records that pass's keys and values."""

    def __init__(self, tokens: int, device: torch.device) -> None:
        self._own = PackedLayout([Segment(range(0), range(tokens))], device)
        self._computed: KeysAndValues = {}
        self.leaves: KeysAndValues = {}
        """The micro-batches attend to these, and add their gradients to them."""

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if layer.index not in self._computed:  # Activation checkpointing calls this a second time.
            self._computed[layer.index] = key, value
            self.leaves[layer.index] = _leaf(key), _leaf(value)
        return self._own.attend(layer, query, key, value)

    def backward(self) -> None:
        """Backpropagate the accumulated gradients through the prompt, and free its keys and values."""
        pairs = [
            (computed, leaf.grad)
            for index, leaves in self.leaves.items()
            for computed, leaf in zip(self._computed[index], leaves, strict=True)
            if leaf.grad is not None
        ]
        if pairs:
            torch.autograd.backward([computed for computed, _ in pairs], [gradient for _, gradient in pairs])
        self._computed.clear()
        self.leaves.clear()


def _leaf(states: Tensor) -> Tensor:
    leaf = states.detach().requires_grad_(states.requires_grad)
    if (
        leaf.requires_grad
    ):  # Otherwise it would be a view of a whole micro-batch's gradient, and keep that alive.
        leaf.grad = torch.zeros_like(leaf)
    return leaf
