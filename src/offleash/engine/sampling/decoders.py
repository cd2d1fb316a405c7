"""A decoder runs the forward pass of a decode step, either eagerly or by replaying a CUDA graph.

A step launches some thousands of small kernels, so a GPU would wait on Python. A graph launches them all at once,
but needs tensors that keep their shapes and addresses, and a step in which the host reads nothing.
"""

import warnings
from collections.abc import Callable, Sequence
from itertools import chain

import torch
from torch import Tensor

from offleash.engine.kernels.attention import AttentionLayout, Layer
from offleash.engine.kernels.compiling import USUAL_ROWS, run_compiled
from offleash.engine.kernels.layer import LayerWeights, decoder_layer, eagerly
from offleash.engine.policy import FastPolicy
from offleash.engine.sampling.kv_cache import KVCache
from offleash.engine.sampling.layouts import DecodeLayout, DecodeShape, RowState

DecodeStep = Callable[[], Tensor]
Capture = Callable[[DecodeStep], DecodeStep]
"""Records a step's operations, and returns a function that replays them on the same tensors."""


class Decoder:
    """Runs each step eagerly, on tensors that are no larger than they need be."""

    def __init__(self, policy: FastPolicy, prompts: KVCache, own: KVCache) -> None:
        self.policy, self.prompts, self.own = policy, prompts, own
        self._layout: DecodeLayout

    def begin(self, rows: Sequence[RowState], steps: int) -> None:
        self._layout = DecodeLayout(
            self.prompts, self.own, rows, DecodeShape.of(rows, steps), self.policy.device
        )

    def step(self, tokens: Tensor) -> Tensor:
        """Feed each row its latest token, and return the logits of its next."""
        logits = self._forward(tokens)
        self._layout.advance()
        return logits

    def _forward(self, tokens: Tensor) -> Tensor:
        return self.policy.logits(self.policy.hidden_states(tokens, self._layout.begin_step(), self._layout))


class GraphDecoder(Decoder):
    """Pads the steps to a few shapes, and captures a graph whenever the shape changes."""

    def __init__(self, policy: FastPolicy, prompts: KVCache, own: KVCache, capture: Capture) -> None:
        super().__init__(policy, prompts, own)
        self._capture = capture
        self._tokens: Tensor
        self._replay: DecodeStep | None = None
        self._sizes: object = None

    def begin(self, rows: Sequence[RowState], steps: int) -> None:
        shape = DecodeShape.of(rows, steps).rounded_up(self.prompts, self.own)
        layout = DecodeLayout(self.prompts, self.own, rows, shape, self.policy.device)
        sizes = shape, *((cache.entries, cache.tokens) for cache in (self.prompts, self.own))
        if self._replay and sizes == self._sizes:
            self._layout.copy_(layout)
        else:
            self._layout, self._replay, self._sizes = layout, None, sizes
            self._tokens = torch.zeros(shape.rows, dtype=torch.long, device=self.policy.device)

    def step(self, tokens: Tensor) -> Tensor:
        self._tokens[: len(tokens)] = tokens
        if self._replay is None:
            # This first run allocates the cache and warms the kernels up. Running a step again does no harm.
            self._forward(self._tokens)
            self._replay = self._capture(lambda: self._forward(self._tokens))
        logits = self._replay()[: len(tokens)]
        self._layout.advance()
        return logits


def compiled_when_decoding(
    weights: LayerWeights, hidden: Tensor, cos: Tensor, sin: Tensor, layer: Layer, layout: AttentionLayout
) -> Tensor:
    """Run a decode step's layer as one compiled graph, attention included, and a prefill's eagerly."""
    if not isinstance(layout, DecodeLayout):
        return eagerly(weights, hidden, cos, sin, layer, layout)
    shapes = ((heads, cos.shape[2]) for heads in weights.heads)
    attention = layout.attention_of(layer, cos.dtype, *shapes)
    dynamic = chain(((each, {0: USUAL_ROWS}) for each in (hidden, cos, sin)), attention.dynamic_dimensions())
    return run_compiled(decoder_layer, weights, hidden, cos, sin, attention, dynamic=dynamic)


def cuda_graph(step: DecodeStep) -> DecodeStep:
    graph = torch.cuda.CUDAGraph()
    # NCCL's watchdog thread goes on calling CUDA, which would otherwise end the capture.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        logits = step()

    def replay() -> Tensor:
        graph.replay()
        return logits

    return replay


def screened_cuda_graph(step: DecodeStep) -> DecodeStep:
    """Capture a step only after a run in which a read by the host raises, since a failed capture can break CUDA."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        usual = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(usual)
    return cuda_graph(step)
