"""Count what a GPU would run for a model of Qwen3-1.7B's shape, on meta tensors, which need no GPU.

It counts a decode step's kernels, and the bytes that the update reads and writes outside matrix products and the
attention kernel. An eager operation is one kernel. Compiled code has those that are left after torch's fusions for
Triton. "Stock" is the model's own layer with our attention.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from rivals import print_table
from torch import Tensor
from torch._dynamo.device_interface import CpuInterface, register_interface_for_device
from torch._inductor.codegen.common import register_backend_for_device
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.compile_fx import compile_fx, record_original_output_strides
from torch._inductor.debug import DebugContext
from torch._inductor.fx_passes.post_grad import post_grad_passes
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from offleash.engine.distributed.placement import Replicas
from offleash.engine.kernels import compiling
from offleash.engine.kernels.attention import IMPLEMENTATION
from offleash.engine.kernels.layer import eagerly
from offleash.engine.packing import Continuation
from offleash.engine.passes import scoring_passes
from offleash.engine.policy import FastPolicy
from offleash.engine.sampling.decoders import Decoder, compiled_when_decoding
from offleash.engine.sampling.kv_cache import KVCache
from offleash.engine.sampling.layouts import RowState
from offleash.engine.swapping import swapped

SHAPE = {"hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16, "num_key_value_heads": 8}
META = torch.device("meta")
PRODUCTS = {
    "mm",
    "addmm",
    "addmm_",
    "bmm",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_backward",
}
NO_KERNEL = {"empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view"}
counted: Counter[str] = Counter()


class Counting(TorchDispatchMode):
    is_paused = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), function.overloadpacket.__name__
        if not (Counting.is_paused or function.is_view or name in NO_KERNEL):
            counted["kernels"] += 1
            tensors = [each for each in tree_leaves((args, result)) if isinstance(each, Tensor)]
            counted["bytes"] += 0 if name in PRODUCTS else sum(each.nbytes for each in tensors)
        return result


def counting_backend(graph: Any, inputs: Any) -> Any:
    """Have torch's compiler fuse the graph. Then run it as it is, and count the fused kernels in its place."""

    def fused(part: Any, examples: Any, **_: Any) -> Callable[..., Any]:
        fake_mode = torch._guards.detect_fake_mode(examples)
        record_original_output_strides(part)
        with V.set_fake_mode(fake_mode):
            post_grad_passes(part, not torch.is_grad_enabled())
        lowered = GraphLowering(part, examples, shape_env=fake_mode.shape_env)
        with V.set_fake_mode(fake_mode), V.set_graph_handler(lowered), DebugContext():
            lowered.run(*examples)
            lowered.init_wrapper_code()
            lowered._update_scheduler()
            nodes = [
                each for each in lowered.scheduler.nodes if type(each).__name__ != "NopKernelSchedulerNode"
            ]
            moved = sum(each.get_read_write_buffers_sizes() for each in nodes if not each.is_extern())

        def run(given: list[Any]) -> Any:
            counted.update(kernels=len(nodes), bytes=moved)
            with patch.object(Counting, "is_paused", True):
                return part(*given)

        run._boxed_call = True
        return run

    return compile_fx(graph, inputs, inner_compile=fused)


def flash_attention(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
    return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value)[0]


def count(work: Callable[[], object]) -> Counter[str]:
    with compiling.compiling():
        work()
    counted.clear()
    with Counting():
        work()
    return counted.copy()


def decode_step(policy: FastPolicy, compiles: bool) -> int:
    prompts, own = KVCache(META), KVCache(META)
    prompts.resize(16, 256)
    own.resize(128, 1024)
    decoder, tokens = Decoder(policy, prompts, own), torch.zeros(128, dtype=torch.long, device=META)
    decoder.begin([RowState(row // 8, 255, 500) for row in range(128)], 16)
    with torch.no_grad(), swapped(policy.layer_forwards(compiled_when_decoding if compiles else eagerly)):
        return count(lambda: decoder.step(tokens))["kernels"]


def update(policy: FastPolicy, compiles: bool) -> int:
    policy.compiles_update, placement = compiles, Replicas(policy, precision=torch.bfloat16)
    replies = [Continuation.whole(tuple(range(192)), (1000 + row,) * 2000) for row in range(4)]

    def one_pass() -> None:
        for scores in scoring_passes(placement, replies, 1.0, 8192):
            torch.cat(list(scores.values())).sum().backward()

    return count(one_pass)["bytes"]


if __name__ == "__main__":
    register_backend_for_device("meta", TritonScheduling, PythonWrapperCodegen)
    register_interface_for_device("meta", CpuInterface)
    # The compiler would leave all work on meta tensors unfused, or else fold it away.
    torch._inductor.lowering.unsupported_input_tensor = lambda *_, **__: False
    torch._inductor.config.load_config({"joint_graph_constant_folding": False, "fx_graph_cache": False})
    compiling._compiled = lambda function, **_: torch.compile(
        function, dynamic=False, backend=counting_backend
    )
    torch._dynamo.mark_dynamic = lambda *_, **__: None  # The bytes are those of these very sizes.
    torch.nn.functional.scaled_dot_product_attention = flash_attention
    config = AutoConfig.for_model("qwen3", **SHAPE, num_hidden_layers=28, tie_word_embeddings=True)
    rows = []
    for name, compiles in (("Stock", False), ("Ours, compiled", True)):
        with META:
            model = AutoModelForCausalLM.from_config(
                config, dtype=torch.bfloat16, attn_implementation=IMPLEMENTATION
            )
        policy = FastPolicy(model, fuses=compiles)
        rows.append((name, decode_step(policy, compiles), update(policy, compiles)))
    print_table(
        ("Layer", "Kernels in a decode step", "Elementwise GB in a pass of 8,192 tokens"),
        [
            (
                name,
                f"{kernels:,} ({kernels / rows[0][1]:.0%})",
                f"{moved / 1e9:.0f} ({moved / rows[0][2]:.0%})",
            )
            for name, kernels, moved in rows
        ],
    )
